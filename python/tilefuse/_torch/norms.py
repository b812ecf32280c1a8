"""The norms. One backward operator serves all four."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilefuse._torch.activations import activation, first_derivatives
from tilefuse._torch.library import define, dense_like, native


class Norm(NamedTuple):
    """As a step of another operator, where a weight of None means that there is no norm."""

    centered: bool = False
    weight: Any = None
    bias: Any = None
    eps: float = 0.0

    def for_native(self) -> Any:
        return None if self.weight is None else self

    def __call__(self, x: Tensor) -> Tensor:
        if self.weight is None:
            return x
        if self.centered:
            return layer_norm(x, self.weight, self.bias, self.eps)
        return rms_norm(x, self.weight, self.eps)


NORM = "bool centered, Tensor? norm_weight, Tensor? norm_bias, float eps"


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Any, weight: Tensor, bias: Any, *rest: Any) -> Any:
        centered, eps, dropout_p, seed = rest
        ctx.settings = (centered, eps, dropout_p)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, residual, weight, seed)
        if residual is None:
            return Norm(centered, weight, bias, eps)(x)
        if centered:
            return add_layer_norm(x, residual, weight, bias, eps, dropout_p, seed)
        return add_rms_norm(x, residual, weight, eps)

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_sum: Any = None) -> Any:
        x, residual, weight, seed = ctx.saved_tensors
        d_out = torch.zeros_like(x) if d_out is None else d_out
        dx, (d_weight, d_bias), *others = _backward(
            x, residual, weight, *ctx.settings, seed, d_out, d_sum
        )
        d_bias = d_bias if ctx.needs_input_grad[3] else None
        return dx, others[0] if others else None, d_weight, d_bias, None, None, None, None


def _backward_kernel(
    x: Tensor, residual: Any, weight: Tensor, centered: bool, eps: float, *rest: Any
) -> Any:
    return native("norm_backward", x, residual, (centered, weight, None, eps), *rest)


def _backward_shape(x: Tensor, residual: Any, *_: Any) -> list[Tensor]:
    both = x.new_empty(2, x.shape[-1], dtype=torch.float32)
    return [dense_like(x), both, *([] if residual is None else [dense_like(residual)])]


def _recorded_backward(
    x: Tensor, residual: Any, weight: Tensor, centered: bool, eps: float, *rest: Any
) -> list[Tensor]:
    dropout_p, seed, d_out, d_sum = rest

    def step(total: Tensor, both: Tensor, *added: Tensor) -> list[Tensor]:
        if added:
            total = activation(total, None, None, False, dropout_p, seed) + added[0]
        unit = total - total.mean(-1, True) if centered else total
        out = unit * (unit.square().mean(-1, True) + eps).rsqrt() * both[0] + both[1]
        return [out] if d_sum is None else [out, total]

    inputs = [x, torch.stack([weight, torch.zeros_like(weight)]).float()]
    inputs += [] if residual is None else [residual]
    found = first_derivatives(step, inputs, [d_out] if d_sum is None else [d_out, d_sum])
    return [gradient.to(like.dtype) for gradient, like in zip(found, inputs, strict=True)]


_backward = define(
    "norm_backward(Tensor x, Tensor? residual, Tensor weight, bool centered, float eps, "
    "float dropout_p, Tensor? seed, Tensor d_out, Tensor? d_sum) -> Tensor[]",
    kernel=_backward_kernel,
    shape=_backward_shape,
    recorded=_recorded_backward,
)
rms_norm = define(
    "rms_norm(Tensor x, Tensor weight, float eps) -> Tensor",
    kernel=lambda *given: native("rms_norm", *given, None),
    shape=lambda x, *_: dense_like(x),
    recorded=lambda x, weight, eps: _Norm.apply(x, None, weight, None, False, eps, 0.0, None),
)
layer_norm = define(
    "layer_norm(Tensor x, Tensor weight, Tensor? bias, float eps) -> Tensor",
    kernel=lambda *given: native("layer_norm", *given, None),
    shape=lambda x, *_: dense_like(x),
    recorded=lambda x, weight, bias, eps: _Norm.apply(x, None, weight, bias, True, eps, 0.0, None),
)
add_rms_norm = define(
    "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
    kernel=lambda *given: native("add_rms_norm", *given),
    shape=lambda x, *_: (dense_like(x), dense_like(x)),
    recorded=lambda *given: _Norm.apply(*given[:3], None, False, given[3], 0.0, None),
)
add_layer_norm = define(
    "add_layer_norm(Tensor x, Tensor residual, Tensor weight, Tensor? bias, float eps, "
    "float dropout_p, Tensor? seed) -> (Tensor, Tensor)",
    kernel=lambda *given: native("add_layer_norm", *given),
    shape=lambda x, *_: (dense_like(x), dense_like(x)),
    recorded=lambda *given: _Norm.apply(*given[:4], True, *given[4:]),
)
