"""Writes to an input, such as a cache, arrive as a changed copy of all of it. This undoes that."""

import operator
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize
from torch.fx import Graph, Node

aten = torch.ops.aten

_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.scatter.src: aten.scatter_.src,
}
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_COPYING = auto_functionalize.auto_functionalized_v2
_NOT_COPYING = auto_functionalize.auto_functionalized_v2_dense


def writes_memory(node: Node) -> bool:
    """Operators of a higher order hold graphs, which may."""
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return node.target is _NOT_COPYING or isinstance(node.target, torch._ops.HigherOrderOperator)


def _may_alias(user: Node) -> bool:
    if isinstance(user.target, torch._ops.OpOverload):
        return user.target.is_view or user.target is aten._unsafe_view.default
    return user.target is operator.getitem


def _aliases(node: Node) -> set[Node]:
    found, pending = set(), [node]
    while pending:
        found.add(alias := pending.pop())
        pending += (user for user in alias.users if _may_alias(user) and user.args[0] is alias)
    return found


def _base_index(node: Node) -> int | None:
    """If it is one of the changed copies that an operator from a library gives, which one."""
    if node.target is not operator.getitem or node.args[0].target not in (_COPYING, _NOT_COPYING):
        return None
    index = node.args[1] - max(len(node.args[0].args[0]._schema.returns), 1)
    return index if index >= 0 else None


def _step_back(node: Node) -> tuple[Node, Node] | None:
    """For a changed copy: the operator that makes it, and what it is a copy of."""
    if node.target in _IN_PLACE or node.target in _VIEW_OF:
        return node, node.args[0]
    index = _base_index(node)
    return None if index is None else (node.args[0], node.args[0].kwargs["_all_bases"][index])


def _inner_change(node: Node) -> Node | None:
    """`cache[layer][:, start:end] = k` changes a copy of a part, and puts that in the whole."""
    if node.target not in _VIEW_OF:
        return None
    whole, inner, *where = node.args
    if (inner.target not in _IN_PLACE and inner.target not in _VIEW_OF) or len(inner.users) > 1:
        return None
    part = inner.args[0]
    is_that_part = part.target is _VIEW_OF[node.target] and part.args == (whole, *where)
    return inner if is_that_part and part.kwargs == node.kwargs else None


def _operands(node: Node) -> list[Node]:
    """What a change reads, besides what it changes."""
    if inner := _inner_change(node):
        return _operands(inner)
    found: list[Node] = []
    torch.fx.node.map_arg((node.args[1:], {**node.kwargs, "_all_bases": None}), found.append)
    return found


def _write(graph: Graph, node: Node, target: Node) -> None:
    if node.target in _IN_PLACE:
        graph.call_function(_IN_PLACE[node.target], (target, *node.args[1:]), node.kwargs)
        return
    part = graph.call_function(_VIEW_OF[node.target], (target, *node.args[2:]), node.kwargs)
    if inner := _inner_change(node):
        _write(graph, inner, part)
    else:
        graph.call_function(aten.copy_.default, (part, node.args[1]))


def _stop_copying(graph: Graph, node: Node, target: Node) -> None:
    if (index := _base_index(node)) is not None:
        call = node.args[0]
        copied = call.args[1] if len(call.args) > 1 else range(len(call.kwargs["_all_bases"]))
        call.target, call.args = (
            _NOT_COPYING,
            (call.args[0], tuple(i for i in copied if i != index)),
        )
    else:
        with graph.inserting_before(node):
            _write(graph, node, target)
    node.replace_all_uses_with(target)


def restore_in_place(graph: Graph) -> None:
    """Only where nothing reads an older state later, and no state is returned."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    for write in list(graph.find_nodes(op="call_function", target=aten.copy_.default)):
        target, state = write.args[:2]
        changes: list[Any] = []
        is_safe = not any(user.op == "output" for alias in _aliases(state) for user in alias.users)
        while is_safe and (step := _step_back(state)):
            changes.append(state)
            change, state = step
            older = _aliases(state)
            users = (user for alias in older for user in alias.users if user is not write)
            is_safe = older.isdisjoint(_operands(change)) and all(
                places.get(user, len(places)) <= places[change] for user in users
            )
        if is_safe and changes and state is target and target.op == "placeholder":
            for change in reversed(changes):
                _stop_copying(graph, change, target)
            write.replace_all_uses_with(target)
            graph.erase_node(write)
    graph.eliminate_dead_code(lambda node: node.is_impure() or writes_memory(node))
