"""Cutting a graph into runs of native operators, and what PyTorch does between them.

Native operators wait in one open region, and PyTorch's go ahead of it, until one needs a value from
it or writes to memory. A view belongs to no region: whoever reads it makes it again.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch.fx import Graph, Node

from tilefuse._graph.mutations import writes_memory
from tilefuse._graph.translation import Translation, worker_of

_LIGHT = "it is in no run of operators that has a product, a norm or attention"


@dataclass
class Region:
    members: list[Node]


def ancestors(roots: Iterable[Node], operands: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """With the roots."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += operands(node)
    return found


class _Cutter:
    def __init__(self, graph: Graph, translation: Translation) -> None:
        self.schedule: list[Node | Region] = []
        self._translation = translation
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._open: dict[Node, None] = {}
        self._is_heavy: dict[Node, bool] = {}
        """Of each open node: whether it, or an open one that it needs, is worth a native call."""
        self._done: set[Node] = set()
        written = translation.written
        for node in graph.nodes:
            if node in written and not written[node].is_view:
                bases = map(translation.base_of, written[node].reads)
                self._is_heavy[node] = written[node].is_heavy or any(
                    base in self._open and self._is_heavy[base] for base in bases
                )
                self._open[node] = None
            elif node not in written and not self._only_feeds_written(node):
                self._give_to_pytorch(node)

    def _only_feeds_written(self, node: Node) -> bool:
        picks = [user for user in node.users if worker_of(user) is node]
        return bool(picks) and all(p in self._translation.written or not p.users for p in picks)

    def _missing(self, node: Node) -> set[Node]:
        def operands(user: Node) -> list[Node]:
            is_closed_anyway = user in self._open and self._is_heavy[user]
            return (
                [] if is_closed_anyway else [n for n in user.all_input_nodes if n not in self._done]
            )

        return ancestors([node], operands)

    def _give_to_pytorch(self, node: Node) -> None:
        missing = self._missing(node)
        if (
            node.op == "output"
            or writes_memory(node)
            or any(other in self._open and self._is_heavy[other] for other in missing)
        ):
            self._close()
            missing = self._missing(node)
        self._schedule(missing)

    def _schedule(self, nodes: set[Node]) -> None:
        for node in sorted(nodes - self._done, key=self._places.__getitem__):
            if self._open.pop(node, False) is None:
                self._translation.declined[node] = _LIGHT
            self._done.add(node)
            self.schedule.append(node)

    def _close(self) -> None:
        members = list(self._open)
        may_rotate = any(self._translation.written[member].has("concat") for member in members)
        if not may_rotate and not any(map(self._is_heavy.get, members)):
            for member in members:
                self._schedule(self._missing(member))
            return
        self._open = {}
        self._done.update(members)
        self.schedule.append(Region(members))


def cut(graph: Graph, translation: Translation) -> list[Node | Region]:
    """In the order in which they are to run."""
    return _Cutter(graph, translation).schedule
