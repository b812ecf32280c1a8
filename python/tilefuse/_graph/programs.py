"""Making each region one call of a native program."""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tilefuse import _native
from tilefuse._graph.regions import Region, ancestors
from tilefuse._graph.translation import Translation
from tilefuse._graph.writer import axis_order


class NativeCall(torch.nn.Module):
    """Takes a list of tensors, and the values of the symbols. Weights are read where they lie."""

    def __init__(
        self, description: tuple[Any, Any, list[str]], orders: list[list[int]], lengths: Any
    ) -> None:
        super().__init__()
        self.description, self.orders, self.lengths = description, orders, lengths
        self.program = _native.Program(*description, True)

    def forward(self, tensors: list[Any], *symbols: int) -> list[Any]:
        return self.program.run(tensors, self.lengths(*symbols), self.orders)

    def memory_use(
        self, tensors: list[Any], *symbols: int, fused: bool = True
    ) -> tuple[int, int, int]:
        """Bytes: of the arena, of the largest live set, and written."""
        program = self.program if fused else _native.Program(*self.description, False)
        return program.memory_use(tensors, self.lengths(*symbols))


class _Assembler:
    def __init__(
        self, module: GraphModule, translation: Translation, schedule: list[Node | Region]
    ) -> None:
        self.graph = Graph()
        self.calls: dict[str, NativeCall] = {}
        self._translation = translation
        self._places = {node: place for place, node in enumerate(module.graph.nodes)}
        self._copies: dict[Node, Node] = {}
        self._read_from_outside = {
            operand
            for step in schedule
            for operand in (
                self._inputs_of(step) if isinstance(step, Region) else step.all_input_nodes
            )
        }
        for step in schedule:
            if isinstance(step, Region):
                self._call(step)
            else:
                self._copies[step] = self.graph.node_copy(step, self._copies.__getitem__)

    def _nodes_of(self, region: Region) -> list[Node]:
        """Its members, and the views that they read."""
        written, is_view = self._translation.written, self._translation.is_view
        found = ancestors(region.members, lambda node: filter(is_view, written[node].reads))
        return sorted(found, key=self._places.__getitem__)

    def _inputs_of(self, region: Region) -> dict[Node, Any]:
        nodes = dict.fromkeys(self._nodes_of(region))
        reads = (self._translation.written[node].reads.items() for node in nodes)
        return {read: declared for some in reads for read, declared in some if read not in nodes}

    def _value_of(self, symbol: Any) -> Node:
        source, axis = self._translation.sizes.sources[symbol]
        if axis is None:
            return self._copies[source]
        return self.graph.call_function(torch.ops.aten.sym_size.int, (self._copies[source], axis))

    def _call(self, region: Region) -> None:
        writers = [self._translation.written[node] for node in self._nodes_of(region)]
        inputs = self._inputs_of(region)
        outputs = [node for node in region.members if node in self._read_from_outside]
        symbols, lengths = self._translation.sizes.evaluator(
            set().union(*(w.atoms for w in writers))
        )
        description = (
            list(inputs.values()),
            [node for writer in writers for node in writer.nodes],
            [node.name for node in outputs],
        )
        name = f"tilefuse_{len(self.calls)}"
        self.calls[name] = NativeCall(description, [*map(axis_order, outputs)], lengths)
        tensors = [self._copies[node] for node in inputs]
        results = self.graph.call_module(name, (tensors, *map(self._value_of, symbols)))
        for index, node in enumerate(outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (results, index))


def assemble(
    module: GraphModule, translation: Translation, schedule: list[Node | Region]
) -> GraphModule:
    assembler = _Assembler(module, translation, schedule)
    for name, call in assembler.calls.items():
        module.add_module(name, call)
    return GraphModule(module, assembler.graph)
