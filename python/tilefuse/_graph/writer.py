"""What one of PyTorch's operators becomes: a few nodes of a native graph."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.node import map_arg

from tilefuse._graph.sizes import DeclinedError, Sizes, exact, example, shape_of

aten = torch.ops.aten

TYPES = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.int8: "int8",
    torch.bool: "bool",
}
_HEAVY = ("matmul", "conv", "attention", "softmax", "layer_norm", "rms_norm", "mean", "variance")
_MAX_LITERAL_DEPTH = 8


def _literal(node: Node, depth: int = 0) -> Any:
    """A tensor of one number that the code spells out, such as `torch.tensor(64.0).sqrt()`."""
    value = node.meta.get("val")
    if node.target is aten.lift_fresh_copy.default and value.ndim == 0:
        return getattr(node.graph.owning_module, node.args[0].target)
    if isinstance(value, torch.SymInt | torch.SymFloat) and value.node.expr.is_number:
        return (int if isinstance(value, torch.SymInt) else float)(value.node.expr)
    if isinstance(value, int | float):
        return value
    is_pure = isinstance(node.target, torch._ops.OpOverload) and (
        torch.Tag.pointwise in node.target.tags
        or node.target in (aten.full.default, aten.scalar_tensor.default, aten._to_copy.default)
    )
    if not is_pure or node.is_impure() or value.ndim > 0 or depth == _MAX_LITERAL_DEPTH:
        return None
    known = {operand: _literal(operand, depth + 1) for operand in node.all_input_nodes}
    if any(operand is None for operand in known.values()):
        return None
    arguments, keywords = map_arg((node.args, node.kwargs), known.__getitem__)
    with unset_fake_temporarily():
        return node.target(*arguments, **keywords)


def number_of(value: Any) -> float | None:
    """If it is the same in every call."""
    value = _literal(value) if isinstance(value, Node) else value
    if isinstance(value, torch.Tensor):
        with unset_fake_temporarily():
            value = value.item()
    return float(value) if isinstance(value, int | float) else None


def type_of(node: Node) -> str:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        raise DeclinedError("it has a number that is known only at run time")
    if value.device.type != "cpu" or value.layout != torch.strided or value.is_neg():
        raise DeclinedError("a tensor is not a plain one on the CPU")
    if value.dtype not in TYPES:
        raise DeclinedError(f"a tensor is {str(value.dtype).removeprefix('torch.')}")
    return TYPES[value.dtype]


def axis_order(node: Node) -> list[int]:
    """From the outermost in memory to the innermost, as later views of it expect."""
    strides = [example(stride) for stride in node.meta["val"].stride()]
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


class Writer:
    """The last native node has the operator's name; the others add a dot and a number to it."""

    def __init__(self, node: Node, sizes: Sizes) -> None:
        self.node = node
        self.dtype = type_of(node)
        self.shape = shape_of(node)
        self.nodes: list[tuple[str, str, list[Any], dict[str, Any]]] = []
        self.reads: dict[Node, tuple[str, str, list[Any]]] = {}
        """Each with its declaration as an input."""
        self.atoms: set[Any] = set()
        self.is_view = False
        self.is_small = self.is_custom = False
        self._sizes = sizes

    def has(self, *ops: str) -> bool:
        return any(node[1] in ops for node in self.nodes)

    @property
    def is_heavy(self) -> bool:
        """Whether it is worth a native call by itself, or is the heart of a pattern that is."""
        return self.is_custom or (self.has(*_HEAVY) and not self.is_small)

    def number(self, value: Any) -> float:
        found = number_of(value)
        if found is None:
            raise DeclinedError("it has a number that is known only at run time")
        return found

    def read(self, node: Node, dtype: str | None = None) -> str:
        self.reads[node] = (node.name, dtype or type_of(node), self._word(shape_of(node)))
        return str(node.name)

    def _operand(self, value: Any) -> str | float:
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, Node) and isinstance(value.meta.get("val"), torch.Tensor):
            return self.read(value)
        return self.number(value)

    def _word(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._word(part) for part in value]
        if isinstance(value, int | float | str):
            return value
        return self._sizes.text(exact(value) if isinstance(value, Node) else value, self.atoms)

    def add(self, op: str, /, *operands: Any, **attributes: Any) -> str:
        """An operand is a node of PyTorch's, a result of `add`, a number or None."""
        name = f"{self.node.name}.{len(self.nodes)}"
        words = {key: self._word(value) for key, value in attributes.items() if value is not None}
        self.nodes.append((name, op, [self._operand(operand) for operand in operands], words))
        return name

    def finish(self, result: Any) -> None:
        """Gives it just the type and the sizes that its users will declare."""
        self.add("cast", self.add("reshape", result, shape=self.shape), dtype=self.dtype)
        self.nodes[-1] = (self.node.name, *self.nodes[-1][1:])
