"""PyTorch's `scaled_dot_product_attention`."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from tilefuse._attention import attention
from tilefuse._compat.checks import check_axes
from tilefuse._torch.library import as_autocast_wants

_OP = "scaled_dot_product_attention"


def _heads(tensor: Tensor) -> int:
    return int(tensor.shape[-3]) if tensor.ndim > 2 else 1


def _shared_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, int]:
    """How many heads the result has, and the fewest that keys and values can both be given."""
    counts = [_heads(tensor) for tensor in (query, key, value)]
    heads = counts[0] if enable_gqa else next((count for count in counts if count != 1), 1)
    for name, count in zip(("query", "key", "value"), counts, strict=True):
        if count not in (1, heads) and not (enable_gqa and count and heads % count == 0):
            accepted = "a divisor of that" if enable_gqa else "that or 1, unless enable_gqa is set"
            raise ValueError(
                f"{_OP}: {name} has {count} heads and the result {heads}; expected {accepted}"
            )
    return heads, math.lcm(*counts[1:])


def _expanded(tensor: Tensor, lead: tuple[int, ...], heads: int) -> Tensor:
    if _heads(tensor) not in (1, heads):
        tensor = tensor.repeat_interleave(heads // _heads(tensor), -3)
    return tensor.expand(*lead, heads, -1, -1)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Tensors are `[..., heads, tokens, dim]`. `is_causal` aligns to the first key."""
    tensors = {"query": query, "key": key, "value": value}
    check_axes(_OP, "[..., tokens, dim]", **tensors)
    query, key, value = as_autocast_wants(query, key, value)
    heads, kv_heads = _shared_heads(query, key, value, enable_gqa)
    queries, keys = query.shape[-2], key.shape[-2]
    if value.shape[-2] != keys:
        raise ValueError(f"{_OP}: value has {value.shape[-2]} tokens; expected {keys}, like key")
    if attn_mask is not None:
        check_axes(_OP, "[...]", attn_mask=attn_mask)
        if is_causal:
            raise ValueError(f"{_OP}: both attn_mask and is_causal were given; expected one")
    try:
        lead = query.shape[:-3] or (1,)
        if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
            lead = torch.broadcast_shapes(lead, key.shape[:-3], value.shape[:-3])
        mask = attn_mask
        if mask is not None:  # Its gradient is as large as what attention is given.
            mask.expand(*lead, heads, queries, keys)
            mask = mask.expand(*lead, *(1, 1, 1, *mask.shape)[-3:])
    except RuntimeError:
        given = {**tensors, "attn_mask": attn_mask}
        shapes = ", ".join(f"{n} {list(t.shape)}" for n, t in given.items() if t is not None)
        raise ValueError(f"{_OP}: got the shapes {shapes}; expected ones that broadcast") from None

    q = _expanded(query, lead, heads)
    k, v = (_expanded(tensor, lead, kv_heads) for tensor in (key, value))
    options: dict[str, Any] = {"scale": scale, "dropout_p": dropout_p}
    if is_causal:
        # No query sees past key `queries - 1`; with fewer keys than that, positions start below 0.
        k, v = k[..., :queries, :], v[..., :queries, :]
        options["window"] = (None, max(queries - keys, 0))
    out = query.new_empty(*q.shape[:-1], value.shape[-1])
    for i in itertools.product(*map(range, lead[:-1])):
        attention(q[i], k[i], v[i], mask=None if mask is None else mask[i], out=out[i], **options)
    return out.view(out.shape[-max(tensor.ndim for tensor in tensors.values()) :])
