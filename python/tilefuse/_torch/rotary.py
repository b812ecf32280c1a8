"""The rotary embedding. The gradient of a rotation is the rotation back."""

from typing import Any

import torch
from torch import Tensor

from tilefuse._torch.library import define, dense_like, native


def _d_inv_freq(x: Tensor, dx: Tensor, positions: Tensor, pairs: int, interleaved: bool) -> Tensor:
    """An angle's gradient is the cross product of a pair and its gradient, in any frame."""
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    (one, other), (d_one, d_other) = (
        tensor[..., : 2 * pairs].float().unflatten(-1, shape).unbind(axis) for tensor in (x, dx)
    )
    return ((one * d_other - other * d_one).sum(1).double() * positions[:, None]).sum(0)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool) -> Any:
        ctx.interleaved = interleaved
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, positions, inv_freq)
        return rope(x, positions, inv_freq, interleaved)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        x, positions, inv_freq = ctx.saved_tensors
        dx = rope(d_out, -positions.long(), inv_freq, ctx.interleaved)
        if x is None:
            return dx, None, None, None
        return dx, None, _d_inv_freq(x, dx, positions, len(inv_freq), ctx.interleaved), None


class _ByTables(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if any(ctx.needs_input_grad[1:]):
            raise ValueError("rope: cos or sin requires grad, and has none; expected constants")
        ctx.save_for_backward(cos, sin)
        return rotate_by_tables(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return rotate_by_tables(d_out, cos, -sin.roll(sin.shape[1] // 2, 1)), None, None


rope = define(
    "rope(Tensor x, Tensor positions, Tensor inv_freq, bool interleaved) -> Tensor",
    kernel=lambda *given: native("rope", *given, None),
    shape=lambda x, *_: dense_like(x),
    recorded=_Rope.apply,
)
rotate_by_tables = define(
    "rotate_by_tables(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    kernel=lambda *given: native("rotate_by_tables", *given),
    shape=lambda x, *_: dense_like(x),
    recorded=_ByTables.apply,
)
