"""The expressions that following a module's code gives, and ways to take them apart."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]

# Large primes stand for the sizes that change from call to call, so that any product of sizes
# shows whether it depends on them.
BATCH, TOKENS = 1_000_003, 1_000_033


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    args: tuple[Any, ...]
    shape: Shape


def unshaped(node: Any) -> Any:
    return node.args[0] if isinstance(node, Node) and node.op == "reshape" else node


def rows(node: Any) -> Any:
    """Without a reshape that keeps the last axis, which no step that goes row by row can see."""
    inner = unshaped(node)
    return inner if inner is node or inner.shape[-1:] == node.shape[-1:] else node


def either_way(node: Any, op: str) -> Iterator[tuple[Any, Any]]:
    """The operands of a sum or product in both orders; nothing if the node is something else."""
    if isinstance(node, Node) and node.op == op:
        yield node.args[0], node.args[1]
        yield node.args[1], node.args[0]


def take_scale(node: Node) -> tuple[float, Node]:
    for scale, inner in either_way(node, "mul"):
        if isinstance(scale, float):
            return scale, inner
    return 1.0, node


def take_dropout(node: Node) -> tuple[float, Node]:
    inner = rows(node)
    return (inner.args[1], inner.args[0]) if inner.op == "dropout" else (0.0, node)


def take_softcap(node: Node) -> tuple[float | None, Node]:
    match take_scale(node):
        case cap, Node("tanh", (Node("div", (inner, divisor)),)) if divisor == cap:
            return cap, inner
    return None, node
