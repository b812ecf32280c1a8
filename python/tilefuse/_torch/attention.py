"""Attention. The dense and the packed form have gradients; a cache has none."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilefuse._torch.library import (
    arguments_of,
    define,
    dense_like,
    native,
    without_derivative,
)


class Options(NamedTuple):
    """The arguments that follow q, k and v. The first three may have gradients."""

    mask: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    causal: bool = False
    scale: float | None = None
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    seed: Any = None
    rope_inv_freq: Any = None
    rope_interleaved: bool = False
    key_indices: Any = None
    query_tile: int | None = None
    key_tile: int | None = None
    k_scale: Any = None
    v_scale: Any = None

    def for_native(self) -> tuple[Any, ...]:
        window, tiles = (self.left, self.right), (self.query_tile, self.key_tile)
        scoring = (self.causal, self.scale, window, self.mask, self.alibi_slopes, self.softcap)
        rotation = (self.rope_inv_freq, self.rope_interleaved)
        rest = (*rotation, self.k_scale, self.v_scale, self.key_indices, tiles)
        return ((*scoring, self.sinks, self.dropout_p, self.seed), *rest)


_COUNT = len(Options._fields)
_SCORING = (
    "Tensor? mask, Tensor? alibi_slopes, Tensor? sinks, bool causal, float? scale, SymInt? left, "
    "SymInt? right, float? softcap, float dropout_p, Tensor? seed, Tensor? rope_inv_freq, "
    "bool rope_interleaved, Tensor? key_indices, SymInt? query_tile, SymInt? key_tile"
)
_CALL = f"Tensor q, Tensor k, Tensor v, {_SCORING}, Tensor? k_scale, Tensor? v_scale"


def _batching(is_packed: bool, of_q: Any, of_k: Any) -> tuple[Any, ...]:
    return (None, None, of_q, of_k, None) if is_packed else (of_q, of_k, None, None, None)


def _kernel(name: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    batching = _batching(name == "attention_varlen", *rest[_COUNT:])
    return native(name, q, k, v, batching, Options(*rest[:_COUNT]).for_native(), True, None)


def _shape(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Any:
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _backward_kernel(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    of_q, of_k, *given, wanted = rest[_COUNT:]
    batching, options = _batching(q.ndim == 3, of_q, of_k), Options(*rest[:_COUNT]).for_native()
    return native("attention_backward", q, k, v, batching, options, given, wanted)


def _backward_shape(*arguments: Any) -> list[Tensor]:
    others = (
        one for one, is_wanted in zip(arguments[3:6], arguments[-1], strict=True) if is_wanted
    )
    return [*map(dense_like, arguments[:3]), *(dense_like(one, torch.float32) for one in others)]


_backward = define(
    f"attention_backward({_CALL}, Tensor? q_lengths, Tensor? kv_lengths, Tensor out, Tensor lse, "
    "Tensor d_out, Tensor? d_lse, bool[] wanted) -> Tensor[]",
    kernel=_backward_kernel,
    shape=_backward_shape,
    recorded=without_derivative("attention_backward"),
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        results = (attention_varlen if arguments[0].ndim == 3 else attention)(*arguments)
        ctx.numbers = [None if isinstance(one, Tensor) else one for one in arguments]
        ctx.save_for_backward(
            *results, *(one if isinstance(one, Tensor) else None for one in arguments)
        )
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any) -> Any:
        if d_out is None and d_lse is None:
            return arguments_of(attention)
        out, lse, *tensors = ctx.saved_tensors
        arguments = [n if t is None else t for t, n in zip(tensors, ctx.numbers, strict=True)]
        d_out = torch.zeros_like(out) if d_out is None else d_out
        wanted = list(ctx.needs_input_grad[3:6])
        found = iter(_backward(*arguments, out, lse, d_out, d_lse, wanted))
        return arguments_of(attention, *(next(found) if w else None for w in [True] * 3 + wanted))


def _recorded(axes: int, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    options = Options(*rest[:_COUNT])
    if q.ndim != axes:
        raise ValueError(f"attention: q has shape {list(q.shape)}; expected {axes} axes")
    if getattr(options.rope_inv_freq, "requires_grad", False):
        raise ValueError(
            "attention: rope_inv_freq requires grad, and gets none here; pass it detached, or "
            "rotate with tilefuse.rope"
        )
    k, v = (
        stored if scale is None else (stored * scale[..., None]).to(q.dtype)
        for stored, scale in ((k, options.k_scale), (v, options.v_scale))
    )
    return _Attention.apply(q, k, v, *options._replace(k_scale=None, v_scale=None), *rest[_COUNT:])


attention = define(
    f"attention({_CALL}, Tensor? q_lens, Tensor? kv_lens) -> (Tensor, Tensor)",
    kernel=functools.partial(_kernel, "attention"),
    shape=_shape,
    recorded=functools.partial(_recorded, 4),
    casts=3,
)
attention_varlen = define(
    f"attention_varlen({_CALL}, Tensor cu_seqlens_q, Tensor cu_seqlens_k) -> (Tensor, Tensor)",
    kernel=functools.partial(_kernel, "attention_varlen"),
    shape=_shape,
    recorded=functools.partial(_recorded, 3),
    casts=3,
)


def _paged_kernel(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> Any:
    options = Options(*rest[:_COUNT])
    block_table, kv_lens, offsets, k_new, v_new = rest[_COUNT:]
    cache = (k_cache, v_cache, options.k_scale, options.v_scale)
    settings = ((None, kv_lens, offsets, None, block_table), options.for_native(), True, None)
    return native("paged_attention", q, cache, k_new, v_new, *settings)


paged_attention = define(
    f"paged_attention(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_SCORING}, "
    "Tensor(c!)? k_scale, Tensor(d!)? v_scale, Tensor block_table, Tensor kv_lens, "
    "Tensor? cu_seqlens_q, Tensor? k_new, Tensor? v_new) -> (Tensor, Tensor)",
    kernel=_paged_kernel,
    shape=_shape,
    recorded=None,
)


def _append_kernel(new: Tensor, cache: Tensor, scale: Any, *rest: Any) -> None:
    block_table, kv_lens, offsets = rest
    native("append_to_cache", new, cache, (None, kv_lens, offsets, None, block_table), scale)


append_to_cache = define(
    "append_to_cache(Tensor new, Tensor(a!) cache, Tensor(b!)? scale, Tensor block_table, "
    "Tensor kv_lens, Tensor? cu_seqlens_q) -> ()",
    kernel=_append_kernel,
    shape=lambda *_: None,
    recorded=None,
)
quantize_kv = define(
    "quantize_kv(Tensor x) -> (Tensor, Tensor)",
    kernel=functools.partial(native, "quantize_kv"),
    shape=lambda x: (dense_like(x, torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)),
    recorded=None,
)


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Any:
        count = len(parts) // 2
        results = merge_attention(parts[:count], parts[count:])
        ctx.save_for_backward(*parts)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        parts, d_out = ctx.saved_tensors, d_out.float()
        lses = torch.stack(parts[len(parts) // 2 :]).float()
        counts = lses != -math.inf  # What the other parts hold may be anything.
        shares = lses.where(counts.any(0), 0).softmax(0).where(counts, 0)
        dots = torch.stack([(out * d_out).sum(-1) for out in parts[: len(lses)]]).where(counts, 0)
        d_lses = shares * (dots - (shares * dots).sum(0) + d_lse)
        return *(share[..., None] * d_out for share in shares), *d_lses


merge_attention = define(
    "merge_attention(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
    kernel=functools.partial(native, "merge_attention"),
    shape=lambda outs, lses: _shape(outs[0], outs[0], outs[0]),
    recorded=lambda outs, lses: _Merge.apply(*outs, *lses),
)


def _select_kernel(q: Tensor, k: Tensor, top_k: int, *rest: Any) -> Tensor:
    causal, left, right, k_scale, head_weights, *batching = rest
    options = (causal, (left, right), k_scale, head_weights)
    return native("select_keys", q, k, top_k, tuple(batching), options, None)


def _select_shape(q: Tensor, k: Tensor, top_k: int, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], *q.shape[2:-1], top_k, dtype=torch.int32)


def _select_unrecorded(*arguments: Any) -> Tensor:
    with torch.no_grad():
        return select_keys(*arguments)


select_keys = define(
    "select_keys(Tensor q, Tensor k, SymInt top_k, bool causal, SymInt? left, SymInt? right, "
    "Tensor? k_scale, Tensor? head_weights, Tensor? q_lens, Tensor? kv_lens, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? block_table) -> Tensor",
    kernel=_select_kernel,
    shape=_select_shape,
    recorded=_select_unrecorded,
)
