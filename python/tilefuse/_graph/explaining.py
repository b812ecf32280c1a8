"""Running a function through the backend once, and noting what became of each operator."""

import ast
import re
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilefuse._explain import Explanation
from tilefuse._graph.backend import compile_aten, lower
from tilefuse._graph.drawing import Box, as_dot
from tilefuse._graph.programs import NativeCall
from tilefuse._graph.translation import worker_of
from tilefuse._torch import custom
from tilefuse._torch.library import needs_gradient

_WHOLE_KERNELS = ("input", "constant", "output", "linear", "attention", "norm", "conv")
_MEMBER = re.compile(r"""\._(?:modules|parameters|buffers)\[((['"])(?:\\.|(?!\2).)*\2)\]""")
_KINDS = {"placeholder": "input", "get_attr": "constant"}


def _plain(source: str) -> str:
    """From `L['self']._modules['norm']._parameters['weight']` to `norm.weight`."""
    source = _MEMBER.sub(lambda found: f".{ast.literal_eval(found[1])}", source)
    source = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)
    return re.sub(r"^(self|fn|args\[0\])\.", "", source)


def _source_of(placeholder: Node) -> str:
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", placeholder.name)
    return _plain(name() if callable(name) else name)


def _op_of(node: Node) -> str:
    target = worker_of(node).target
    return _KINDS.get(node.op) or str(getattr(target, "overloadpacket", target).__name__)


class _Graph:
    """One graph of ATen operators. A graph break starts another."""

    def __init__(self, module: GraphModule, inputs: list[str], number: int) -> None:
        self.compiled, self.translation = compile_aten(module)
        self.calls = [call for call in self.compiled.children() if isinstance(call, NativeCall)]
        self.nodes = {node.name: node for node in module.graph.nodes}
        self._inputs, self._number = inputs, number

    def name_of(self, native_name: str) -> str:
        node = self.nodes[native_name.partition(".")[0]]
        index = getattr(node.meta.get("desc"), "idx", None)
        if node.op == "placeholder" and index is not None:
            return self._inputs[int(index)]
        modules = [path for path, _ in worker_of(node).meta.get("nn_module_stack", {}).values()]
        name = f"{_plain(modules[-1])}: {node.name}" if modules else node.name
        return f"{name} (graph {self._number})" if self._number > 1 else f"{name}"

    def _key(self, name: str) -> Hashable:
        return self._number, self.translation.base_of(self.nodes[name]).name

    def _box(self, node: Node) -> Box:
        value = node.meta["val"]
        kind = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        operands = [self._key(operand.name) for operand in worker_of(node).all_input_nodes]
        lines = (_op_of(node), self.name_of(node.name), kind)
        return Box(
            [self._key(node.name)], operands, lines, "value" if node.op in _KINDS else "torch"
        )

    def _values(self) -> list[Node]:
        tensors = (n for n in self.nodes.values() if isinstance(n.meta.get("val"), torch.Tensor))
        return [node for node in tensors if not self.translation.is_view(node)]

    def before(self) -> list[Box]:
        return [*map(self._box, self._values())]

    def after(self) -> list[Box]:
        kept = self.translation.declined
        boxes = [self._box(node) for node in self._values() if node in kept or node.op in _KINDS]
        for call in self.calls:
            outputs = iter(call.description[2])
            made: list[Box] = []
            for name, op, kind, operands, patterns in call.program.steps():
                keys = [made[operand].keys[0] for operand in operands]
                if op == "output":
                    result = self._key(next(outputs))
                    for operand in operands:
                        made[operand].keys.append(result)
                lines = (op, *patterns, self.name_of(name), kind)
                key = self._key(name) if op == "input" else (id(call), len(made))
                made.append(Box([key], keys, lines, "fused" if patterns else "native"))
            boxes += (box for box in made if box.lines[0] not in ("input", "output"))
        return boxes

    def fused(self) -> dict[str, tuple[str, ...]]:
        steps = (step for call in self.calls for step in call.program.steps())
        return {
            self.name_of(name): tuple(patterns or [op])
            for name, op, *_, patterns in steps
            if patterns or op == "attention" or op in custom.DEFINED
        }

    def unfused(self) -> dict[str, str]:
        found = {
            self.name_of(node.name): f"{_op_of(node)} stays with PyTorch, as {reason}"
            for node, reason in self.translation.declined.items()
        }
        for call in self.calls:
            for name, op, *_, patterns in call.program.steps():
                if not patterns and op not in (*_WHOLE_KERNELS, *custom.DEFINED):
                    found[self.name_of(name)] = f"{op} runs by itself, as no pattern fits"
            for name, pattern, reason in call.program.refusals():
                why = re.sub(r"\.\d+'", "'", reason)
                found[self.name_of(name)] = f"not fused as '{pattern}', as {why}"
        return found


def explain(
    function: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> Explanation:
    graphs: list[_Graph] = []
    savings: list[int] = []
    records_gradients = False

    def weigh(call: NativeCall, arguments: tuple[Any, ...]) -> None:
        savings.append(call.memory_use(*arguments, fused=False)[2] - call.memory_use(*arguments)[2])

    def backend(module: GraphModule, examples: list[Any]) -> Any:
        nonlocal records_gradients
        records_gradients |= needs_gradient(*examples)
        names = [*map(_source_of, module.graph.find_nodes(op="placeholder"))]

        def compiler(aten: GraphModule) -> Any:
            graphs.append(_Graph(aten, names, len(graphs) + 1))
            for call in graphs[-1].calls:
                call.register_forward_pre_hook(weigh)
            return graphs[-1].compiled.forward

        return lower(module, examples, compiler)

    # What is compiled here would otherwise count towards the function's limit of recompilations.
    torch.compiler.reset()
    try:
        torch.compile(function, backend=backend)(*inputs, **keywords)
    finally:
        torch.compiler.reset()
    before, after = (
        [b for graph in graphs for b in side(graph)] for side in (_Graph.before, _Graph.after)
    )
    return Explanation(
        fused={name: found for graph in graphs for name, found in graph.fused().items()},
        unfused={name: reason for graph in graphs for name, reason in graph.unfused().items()},
        graphs=len(graphs),
        native_calls=len(savings),
        bytes_saved=sum(savings),
        records_gradients=records_gradients,
        dot=as_dot({"before": before, "after": after}),
    )
