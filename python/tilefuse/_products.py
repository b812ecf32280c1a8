"""Matrix products, with what comes just before and after them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilefuse._dispatch import dispatch
from tilefuse._native import Weight
from tilefuse._tensor import T, Tensor

Matrix = Tensor | Weight


class RmsNorm(NamedTuple):
    """`rms_norm` as the first step of a product."""

    weight: Tensor
    eps: float = 1e-6


class LayerNorm(NamedTuple):
    """`layer_norm` as the first step of a product."""

    weight: Tensor
    bias: Tensor | None = None
    eps: float = 1e-5


class BatchNorm(NamedTuple):
    """A batch norm in inference, as a step of `conv`. Each tensor has a value per channel."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5


Norm = RmsNorm | LayerNorm


def _norm(op: str, norm: Norm | None) -> tuple[Any, ...] | None:
    if norm is None:
        return None
    if isinstance(norm, RmsNorm):
        return False, norm.weight, None, norm.eps
    if isinstance(norm, LayerNorm):
        return True, *norm
    raise TypeError(
        f"{op}: norm is a {type(norm).__module__}.{type(norm).__name__}; "
        "expected None, a tilefuse.RmsNorm or a tilefuse.LayerNorm"
    )


def linear(
    x: T | Sequence[T],
    weight: Matrix,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    scale: float | Tensor | None = None,
    norm: Norm | None = None,
    heads: int | None = None,
    out: T | None = None,
) -> T:
    """`activation(scale * (norm(x) @ weight.T + bias) + residual)` in one pass.

    Args:
        x: `[..., in]`, or a list of tensors that stands for their concatenation along the last
            axis.
        activation: "relu", "gelu", "gelu_tanh" or "silu"; or "swiglu" or "geglu", which give the
            activation of the first half of the columns times the second half.
        scale: a number, or one for each output.
        heads: cuts the result into heads, laid out as attention takes them: `[batch, heads, tokens,
            dim]` for `x` of `[batch, tokens, in]`, and `[tokens, heads, dim]` for `[tokens, in]`.
        out: may be `residual`.
    """
    plain = scale is None and norm is None and heads is None
    extras = None if plain else (scale, _norm("linear", norm), heads)
    return dispatch("linear", x, weight, bias, activation, residual, out, extras)


def ffn(
    x: T,
    up: Matrix,
    down: Matrix,
    *,
    gate: Matrix | None = None,
    activation: str | None = "silu",
    up_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: Norm | None = None,
    out: T | None = None,
) -> T:
    """`down(activation(up(x))) + residual`, or `down(activation(gate(x)) * up(x)) + residual`.

    `norm` is applied to `x` first. The hidden values are at least as precise as `x`. `out` may be
    `x` or `residual`.
    """
    biases = (up_bias, gate_bias, down_bias)
    return dispatch(
        "ffn", x, up, down, gate, activation, *biases, residual, _norm("ffn", norm), out
    )


def _affines(op: str, weight: Any, bias: Any) -> tuple[tuple[Any, Any], ...]:
    if not isinstance(weight, list | tuple):
        return ((weight, bias),)
    biases = (None,) * 3 if bias is None else bias
    if len(weight) != 3:
        raise ValueError(f"{op}: weight has {len(weight)} parts; expected one for each of q, k, v")
    if not isinstance(biases, list | tuple) or len(biases) != 3:
        raise ValueError(f"{op}: bias is not three parts, as weight is; expected three or None")
    return tuple(zip(weight, biases, strict=True))


def qkv(
    x: T,
    weight: Matrix | Sequence[Matrix],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    heads: int,
    kv_heads: int | None = None,
    norm: Norm | None = None,
    inv_freq: Tensor | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
) -> tuple[T, T, T]:
    """Queries, keys and values from one product, laid out as `linear` lays out heads.

    Args:
        weight: the rows of q, k and v one after another, or three weights. `bias` is alike.
        kv_heads: the default is `heads`.
        inv_freq, positions, interleaved: as in `rope`; rotates q and k. `positions` has the shape
            of `x` without its last axis.
    """
    options = (_norm("qkv", norm), inv_freq, positions, interleaved)
    kv_heads = heads if kv_heads is None else kv_heads
    return dispatch("qkv", x, _affines("qkv", weight, bias), heads, kv_heads, options)


def qkv_to_cache(
    x: T,
    weight: Matrix | Sequence[Matrix],
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    bias: Tensor | Sequence[Tensor | None] | None = None,
    cu_seqlens_q: Tensor | None = None,
    norm: Norm | None = None,
    inv_freq: Tensor | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    out: T | None = None,
) -> T:
    """`qkv` for `x` of `[tokens, in]`, with keys and values written to a paged cache. Returns q.

    The cache and its arguments are those of `paged_attention`, so `kv_lens` counts the new tokens.
    Their slots are the default `positions`.
    """
    op = "qkv_to_cache"
    cache = (k_cache, v_cache, k_scale, v_scale)
    batching = (None, kv_lens, cu_seqlens_q, None, block_table)
    options = (_norm(op, norm), inv_freq, positions, interleaved)
    return dispatch("qkv_to_cache", x, _affines(op, weight, bias), cache, batching, options, out)


def conv(
    x: T,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    batch_norm: BatchNorm | None = None,
    activation: str | None = None,
    out: T | None = None,
) -> T:
    """`activation(batch_norm(conv(x, weight) + bias))` in one pass.

    `x` is `[batch, in, length]` or `[batch, in, height, width]`. The other arguments mean what they
    do in PyTorch's `conv1d` and `conv2d`.
    """
    if batch_norm is not None and not isinstance(batch_norm, BatchNorm):
        raise TypeError(
            f"conv: batch_norm is a {type(batch_norm).__name__}; expected a tilefuse.BatchNorm"
        )
    geometry = (stride, padding, dilation, groups)
    return dispatch("conv", x, weight, bias, geometry, batch_norm, activation, out)
