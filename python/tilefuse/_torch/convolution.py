"""Convolution. Its two gradients are PyTorch's, in float32, where they are fastest."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilefuse._torch.activations import activate
from tilefuse._torch.library import define, native

_NO_BATCH_NORM = (None, None, None, None, 0.0)


def _kernel(x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
    stride, padding, dilation, groups, activation, *batch_norm = rest
    geometry = (stride, "same" if padding is None else padding, dilation, groups)
    folded = None if batch_norm[0] is None else batch_norm
    return native("conv", x, weight, bias, geometry, folded, activation, None)


def _reaches(weight: Tensor, dilation: list[int]) -> list[int]:
    return [(taps - 1) * step for taps, step in zip(weight.shape[2:], dilation, strict=True)]


def _shape(x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
    stride, padding, dilation, *_ = rest
    sizes = x.shape[2:]
    if padding is not None:
        axes = zip(sizes, padding, _reaches(weight, dilation), stride, strict=True)
        sizes = [(size + 2 * zeros - reach - 1) // step + 1 for size, zeros, reach, step in axes]
    return x.new_empty(x.shape[0], weight.shape[0], *sizes)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, geometry: Any) -> Tensor:
        ctx.geometry = geometry
        ctx.save_for_backward(x, weight)
        return conv(x, weight, bias, *geometry, None, *_NO_BATCH_NORM)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        x, weight = (tensor.float() for tensor in ctx.saved_tensors)
        *spacing, groups = ctx.geometry
        d_out, (*needs, needs_bias, _) = d_out.float(), ctx.needs_input_grad
        if x.numel() and d_out.numel():
            settings = (*spacing, False, [0] * (x.ndim - 2), groups, [*needs, False])
            found = torch.ops.aten.convolution_backward(d_out, x, weight, None, *settings)[:2]
        else:
            found = torch.zeros_like(x), torch.zeros_like(weight)
        return *found, d_out.sum([0, *range(2, x.ndim)]) if needs_bias else None, None


def _split(x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
    stride, padding, dilation, groups, activation, mean, variance, gain, shift, eps = rest
    if padding is None:
        reaches = _reaches(weight, dilation)
        padding = [reach // 2 for reach in reaches]
        if any(reach % 2 for reach in reaches):
            x = functional.pad(x, [more for reach in reaches[::-1] for more in (0, reach % 2)])
    if mean is not None:
        scale = (variance.float() + eps).rsqrt() * (1 if gain is None else gain)
        weight = weight * scale.view(-1, *[1] * (weight.ndim - 1))
        bias = ((0 if bias is None else bias) - mean.float()) * scale
        bias = bias if shift is None else bias + shift
    out = _Conv.apply(x, weight, bias, (stride, padding, dilation, groups))
    return out if activation is None else activate(out.flatten(2), activation).view(out.shape)


# A padding of None is "same".
conv = define(
    "conv(Tensor x, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[]? padding, "
    "SymInt[] dilation, SymInt groups, str? activation, Tensor? mean, Tensor? variance, "
    "Tensor? norm_weight, Tensor? norm_bias, float eps) -> Tensor",
    kernel=_kernel,
    shape=_shape,
    recorded=_split,
    casts=1,
)
