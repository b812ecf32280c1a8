"""`dropout(activation(x) * factor)`, the step that training takes out of a product's epilogue."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilefuse._interop import draw_seed
from tilefuse._torch.library import arguments_of, define, dense_like, native

GATED = {"swiglu": "silu", "geglu": "gelu"}

_STEP = "Tensor x, Tensor? factor, str? activation, bool halves, float dropout_p, Tensor? seed"
_STOCK = {
    None: torch.clone,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def _shape(x: Tensor, factor: Any, activation: Any, halves: bool, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // (2 if halves else 1))


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *step: Any) -> Tensor:
        x, factor, *ctx.settings, seed = step
        # Dropout alone is linear, so any tensor of x's shape does for x.
        ctx.is_linear = factor is None and ctx.settings[:2] == [None, False]
        ctx.save_for_backward(None if ctx.is_linear else x, factor, seed)
        return activation(*step)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        x, factor, seed = ctx.saved_tensors
        if ctx.is_linear:
            return arguments_of(activation, activation(d_out, None, *ctx.settings, seed))
        return arguments_of(activation, *_backward(x, factor, *ctx.settings, seed, d_out))


def first_derivatives(function: Any, inputs: list[Tensor], d_outs: Any) -> list[Tensor]:
    """By PyTorch's own formulas, which it can differentiate again. `function` gets float32."""
    wide = [
        t.float().view_as(t) if t.requires_grad else t.detach().float().requires_grad_()
        for t in inputs
    ]
    outs = function(*wide)
    found = torch.autograd.grad(outs, wide, [d.float() for d in d_outs], create_graph=True)
    return list(found)


def _recorded_backward(
    x: Tensor, factor: Any, name: Any, halves: bool, dropout_p: float, seed: Any, d_out: Tensor
) -> list[Tensor]:
    def step(*parts: Tensor) -> list[Tensor]:
        first, *rest = parts[0].chunk(2, -1) if halves else parts
        value = _STOCK[name](first) * (rest[0] if rest else 1)
        return [activation(value, None, None, False, dropout_p, seed)]

    inputs = [x] if factor is None else [x, factor]
    found = first_derivatives(step, inputs, [d_out])
    return [gradient.to(like.dtype) for gradient, like in zip(found, inputs, strict=True)]


activation = define(
    f"activation({_STEP}) -> Tensor",
    kernel=lambda *step: native("activation", *step, None)[0],
    shape=_shape,
    recorded=_Activation.apply,
)
_backward = define(
    f"activation_backward({_STEP}, Tensor d_out) -> Tensor[]",
    kernel=functools.partial(native, "activation"),
    shape=lambda x, factor, *_: [dense_like(part) for part in (x, factor) if part is not None],
    recorded=_recorded_backward,
)


def activate(
    x: Tensor, name: str | None, factor: Any = None, *, halves: bool = False, dropout_p: float = 0.0
) -> Tensor:
    """`name` may be a gated kind, which implies `halves`."""
    if name in GATED:
        name, halves = GATED[name], True
    if name is None and factor is None and not halves and not dropout_p:
        return x
    return activation(x, factor, name, halves, dropout_p, draw_seed(x) if dropout_p else None)
