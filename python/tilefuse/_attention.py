"""The attention operators. Checks and work are in the native module."""

from collections.abc import Iterable
from typing import Any

from tilefuse._dispatch import dispatch
from tilefuse._interop import draw_seed
from tilefuse._tensor import T, Tensor

Pair = tuple[int | None, int | None]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Pair | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | None = None,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    rope_inv_freq: Tensor | None = None,
    rope_interleaved: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    key_indices: Tensor | None = None,
    tiles: Pair | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`softmax(scores) @ v` on `[batch, heads, tokens, dim]` tensors.

    Query heads are a multiple of key heads, and `v` may have its own `dim`. Query `i` stands at
    position `i + kv_len - q_len`. A query that sees no key gives zeros.

    Args:
        causal: a query sees no key past its position.
        scale: of `q . k`; the default is `dim ** -0.5`.
        window: `(left, right)`, the inclusive reach around a query's position; None is no bound.
        mask: boolean (True keeps) or additive; broadcast to `[batch, heads, q, kv]`.
        alibi_slopes: `[heads]` or `[batch, heads]`; `slope * |distance|` is subtracted.
        softcap: `softcap * tanh(score / softcap)`, before ALiBi and the mask.
        sinks: `[heads]`, one more logit in each denominator.
        dropout_p: the share of weights to drop.
        dropout_seed: the default comes from PyTorch's or NumPy's global generator.
        q_lens, kv_lens: `[batch]`; tokens past them are padding, and give zeros.
        rope_inv_freq, rope_interleaved: as in `rope`; rotates `q` and `k` at their positions.
        k_scale, v_scale: for int8 `k` and `v` from `quantize_kv`.
        key_indices: `[batch, q, count]`, the only keys that each query may see; -1 is no key.
        tiles: `(queries, keys)`, in place of the planner's tile sizes.
        return_lse: return `(out, lse)`, with the natural log of each denominator in float32.
    """
    seed = draw_seed(q) if dropout_p and dropout_seed is None else dropout_seed
    scoring = (causal, scale, window, mask, alibi_slopes, softcap, sinks, dropout_p, seed)
    options = (scoring, rope_inv_freq, rope_interleaved, k_scale, v_scale, key_indices, tiles)
    return dispatch(
        "attention", q, k, v, (q_lens, kv_lens, None, None, None), options, return_lse, out
    )


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Pair | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | None = None,
    rope_inv_freq: Tensor | None = None,
    rope_interleaved: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    key_indices: Tensor | None = None,
    tiles: Pair | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`attention` on sequences that are packed into `[tokens, heads, dim]` tensors.

    Sequence `i` has the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`. Rows past the last
    offset give zeros. `mask` counts queries and keys within a sequence, and `key_indices` is
    `[tokens, count]`.
    """
    seed = draw_seed(q) if dropout_p and dropout_seed is None else dropout_seed
    scoring = (causal, scale, window, mask, alibi_slopes, softcap, sinks, dropout_p, seed)
    options = (scoring, rope_inv_freq, rope_interleaved, k_scale, v_scale, key_indices, tiles)
    batching = (None, None, cu_seqlens_q, cu_seqlens_k, None)
    return dispatch("attention_varlen", q, k, v, batching, options, return_lse, out)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Pair | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | None = None,
    rope_inv_freq: Tensor | None = None,
    rope_interleaved: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    key_indices: Tensor | None = None,
    tiles: Pair | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`attention_varlen` on caches of shape `[pages, kv_heads, page_size, dim]`.

    Key `j` of sequence `i` is in page `block_table[i, j // page_size]`. Without `cu_seqlens_q`
    each sequence has one query.

    `k_new` and `v_new` are `[tokens, kv_heads, dim]`, one for each query. They are written to the
    last slots of their sequences first, so `kv_lens` counts them; for an int8 cache they are
    quantized, and their scales written too. `rope_inv_freq` rotates `q` and `k_new`: the cache
    holds rotated keys.
    """
    seed = draw_seed(q) if dropout_p and dropout_seed is None else dropout_seed
    scoring = (causal, scale, window, mask, alibi_slopes, softcap, sinks, dropout_p, seed)
    options = (scoring, rope_inv_freq, rope_interleaved, k_scale, v_scale, key_indices, tiles)
    cache = (k_cache, v_cache, k_scale, v_scale)
    batching = (None, kv_lens, cu_seqlens_q, None, block_table)
    return dispatch("paged_attention", q, cache, k_new, v_new, batching, options, return_lse, out)


def append_to_cache(
    new: Tensor,
    cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    scale: Tensor | None = None,
) -> None:
    """The write that `paged_attention` does, on its own and for one tensor.

    `scale` is for an int8 cache.
    """
    dispatch("append_to_cache", new, cache, (None, kv_lens, cu_seqlens_q, None, block_table), scale)


def quantize_kv(x: T) -> tuple[T, T]:
    """`x`, `[..., dim]`, as int8 values and float32 scales `[...]` to multiply them by.

    A scale is its row's largest magnitude over 127, or NaN if the row is not finite.
    """
    return dispatch("quantize_kv", x)


def _parts(name: str, parts: Any) -> list[Any]:
    try:
        return list(parts)
    except TypeError:
        raise TypeError(
            f"merge_attention: {name} is a {type(parts).__name__}; "
            "expected a list of tensors, or tensors stacked along a first axis"
        ) from None


def merge_attention(outs: Iterable[T], lses: Iterable[Tensor]) -> tuple[T, T]:
    """From the `(out, lse)` of attention over separate sets of keys, that over them all.

    Each argument is a list, or stacked along a first axis. A part whose `lse` is -inf is ignored.
    Give `sinks` to only one of the parts.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"merge_attention: outs has {len(outs)} parts and lses has {len(lses)}; "
            "expected the same number, and at least one"
        )
    return dispatch("merge_attention", outs, lses)


def select_keys(
    q: T,
    k: Tensor,
    top_k: int,
    *,
    k_scale: Tensor | None = None,
    head_weights: Tensor | None = None,
    causal: bool = True,
    window: Pair | None = None,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    block_table: Tensor | None = None,
    out: T | None = None,
) -> T:
    """The indexer of sparse attention: each query's `top_k` best keys, as `key_indices`.

    A key's rank is the sum over the heads of `q` of `head_weights * relu(q . k)`. `k` has one head,
    and is best int8, with `k_scale`; `head_weights` has q's shape without `dim`. Tensors are laid
    out as for `attention`; with `cu_seqlens_k`, as for `attention_varlen`; with `block_table`, as
    for `paged_attention`.

    The result is int32: positions in ascending order, then -1 if a query sees too few keys. Ties
    go to the lower position, and NaN ranks highest.
    """
    batching = (q_lens, kv_lens, cu_seqlens_q, cu_seqlens_k, block_table)
    return dispatch(
        "select_keys", q, k, top_k, batching, (causal, window, k_scale, head_weights), out
    )
