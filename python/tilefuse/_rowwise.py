"""Norms and the rotary embedding. Checks and work are in the native module."""

from tilefuse._dispatch import dispatch
from tilefuse._interop import draw_seed
from tilefuse._tensor import T, Tensor


def rms_norm(x: T, weight: Tensor, *, eps: float = 1e-6, out: T | None = None) -> T:
    """`x / sqrt(mean(x ** 2) + eps) * weight` over the last axis. `out` may be `x`."""
    return dispatch("rms_norm", x, weight, eps, out)


def layer_norm(
    x: T, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-5, out: T | None = None
) -> T:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis. `out` may be `x`."""
    return dispatch("layer_norm", x, weight, bias, eps, out)


def add_rms_norm(x: T, residual: Tensor, weight: Tensor, *, eps: float = 1e-6) -> tuple[T, T]:
    """`(rms_norm(x + residual), x + residual)`. The norm sees the sum before it is rounded."""
    return dispatch("add_rms_norm", x, residual, weight, eps)


def add_layer_norm(
    x: T,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    dropout_seed: int | None = None,
) -> tuple[T, T]:
    """`(layer_norm(total), total)`, where `total = dropout(x) + residual`.

    The norm sees the sum before it is rounded. The default `dropout_seed` comes from PyTorch's or
    NumPy's global generator.
    """
    seed = draw_seed(x) if dropout_p and dropout_seed is None else dropout_seed
    return dispatch("add_layer_norm", x, residual, weight, bias, eps, dropout_p, seed)


def rope(
    x: T, positions: Tensor, inv_freq: Tensor, *, interleaved: bool = False, out: T | None = None
) -> T:
    """The rotary embedding of `x`, `[tokens, heads, dim]`.

    Pair `i` of each head turns by `positions[token] * inv_freq[i]`, an angle formed in float64.
    Its elements are `i` and `i + len(inv_freq)`, or `2 * i` and `2 * i + 1` if `interleaved`.
    Elements past `2 * len(inv_freq)` are copied. `out` may be `x`.
    """
    return dispatch("rope", x, positions, inv_freq, interleaved, out)
