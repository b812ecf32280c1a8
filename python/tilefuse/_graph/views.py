"""Operators that only look at a tensor in another way. A reshape to the result's shape follows."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node

from tilefuse._graph.sizes import exact, shape_of
from tilefuse._graph.writer import Writer

aten = torch.ops.aten


def _same(w: Writer, x: Node, *_: Any) -> Any:
    return x


def _swapped(w: Writer, x: Any, rank: int, one: int, other: int) -> Any:
    if rank < 2:
        return x
    axes = list(range(rank))
    axes[one], axes[other] = axes[other], axes[one]
    return w.add("permute", x, axes=axes)


def _position(index: Any, size: Any) -> Any:
    """Counted from the start."""
    index = exact(index or 0)
    if index.is_nonnegative:
        return index
    if index.is_negative:
        return index + size
    return sympy.Piecewise((index, index >= 0), (index + size, True))


def _slice(w: Writer, x: Node, axis: int, start: Any, end: Any, step: Any) -> str:
    size, length = shape_of(x)[axis], w.shape[axis]
    begin = _position(start, size)
    if not exact(start or 0).is_nonnegative:
        begin = 0 if length == size else sympy.Max(begin, 0)
    return w.add("slice", x, axis=axis, begin=begin, length=length, step=step)


def _select(w: Writer, x: Node, axis: int, index: Any) -> str:
    return w.add("slice", x, axis=axis, begin=_position(index, shape_of(x)[axis]), length=1)


def _part(w: Writer, index: int, x: Node, sizes: Any, axis: int) -> str:
    begin = sum(map(exact, sizes[:index])) if isinstance(sizes, list) else exact(sizes) * index
    return w.add("slice", x, axis=axis, begin=begin, length=w.shape[axis])


VIEWS: dict[Any, Callable[..., Any]] = {
    aten.view.default: _same,
    aten._unsafe_view.default: _same,
    aten.alias.default: _same,
    aten.detach.default: _same,
    aten.unsqueeze.default: _same,
    aten.squeeze.default: _same,
    aten.squeeze.dim: _same,
    aten.squeeze.dims: _same,
    aten.expand.default: lambda w, x, *_: w.add("expand", x, shape=w.shape),
    aten.permute.default: lambda w, x, axes: w.add(
        "permute", x, axes=[a % len(axes) for a in axes]
    ),
    aten.transpose.int: lambda w, x, *axes: _swapped(w, x, len(w.shape), *axes),
    aten.t.default: lambda w, x: _swapped(w, x, len(w.shape), 0, 1),
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
}

PARTS: dict[Any, Callable[..., Any]] = {
    aten.split.Tensor: _part,
    aten.split_with_sizes.default: _part,
    aten.unbind.int: lambda w, index, x, axis: _select(w, x, axis, index),
}
"""Those with a list of views. A function gets the index of one."""
