"""Which of a graph's operators a native program can run, and as what."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from tilefuse import _native
from tilefuse._graph.operators import FIRST_RESULTS, OPERATORS
from tilefuse._graph.sizes import DeclinedError, Sizes
from tilefuse._graph.views import PARTS, VIEWS
from tilefuse._graph.writer import Writer, axis_order
from tilefuse._torch import custom

_INDICES = {torch.int32: "int32", torch.int64: "int64"}


def arguments_of(node: Node) -> list[Any]:
    """All of them, in the order of the schema."""
    formals = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(formal.name, formal.default_value) for formal in formals)]


def worker_of(node: Node) -> Node:
    """The node itself, or the one from whose results it picks."""
    return node.args[0] if node.target is operator.getitem else node


def _write_custom(node: Node, worker: Node, sizes: Sizes) -> Writer:
    op = custom.DEFINED[worker.target._opname]
    writer, count = Writer(node, sizes), len(op.inputs)
    operands = [
        x and writer.read(x, _INDICES.get(x.meta["val"].dtype)) for x in worker.args[:count]
    ]
    values = (v if isinstance(v, str) else writer.number(v) for v in worker.args[count:])
    attributes = dict(zip(op.kinds, values, strict=True), out=0 if worker is node else node.args[1])
    writer.finish(writer.add(op.name, *operands, **attributes))
    writer.is_custom = True
    return writer


def _write(node: Node, sizes: Sizes) -> Writer:
    worker = worker_of(node)
    if getattr(worker.target, "namespace", None) == custom.NAMESPACE:
        return _write_custom(node, worker, sizes)
    tables = (VIEWS, OPERATORS) if worker is node else (PARTS, FIRST_RESULTS)
    table = next((table for table in tables if worker.target in table), None)
    if table is None:
        is_ours = getattr(worker.target, "namespace", None) == "tilefuse"
        raise DeclinedError("it is tilefuse's already" if is_ours else "it has no native operator")
    if table is FIRST_RESULTS and any(user.args[1] != 0 for user in worker.users if user.users):
        raise DeclinedError("a gradient needs its other results")
    writer = Writer(node, sizes)
    index = node.args[1:] if table is PARTS else ()
    writer.finish(table[worker.target](writer, *index, *arguments_of(worker)))
    writer.is_view = table is tables[0]
    if not writer.is_view:
        axis_order(node)  # Declines one whose layout is not known.
    return writer


def _check(writer: Writer) -> None:
    """Sizes that PyTorch knows to be equal, by a guard, may not be equal as polynomials."""
    if not writer.reads:
        raise DeclinedError("it has only numbers")
    try:
        _native.Program(list(writer.reads.values()), writer.nodes, [], False)
    except (TypeError, ValueError) as error:
        raise DeclinedError(str(error).partition("': ")[2]) from None


class Translation:
    def __init__(self, graph: Graph) -> None:
        self.sizes = Sizes(graph.find_nodes(op="placeholder"))
        self.written: dict[Node, Writer] = {}
        self.declined: dict[Node, str] = {}
        for node in graph.nodes:
            if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor):
                try:
                    writer = _write(node, self.sizes)
                    _check(writer)
                    self.written[node] = writer
                except DeclinedError as reason:
                    self.declined[node] = str(reason)

    def is_view(self, node: Node) -> bool:
        return node in self.written and self.written[node].is_view

    def base_of(self, node: Node) -> Node:
        """The value that has the memory."""
        while self.is_view(node):
            node = worker_of(node).args[0]
        return node
