"""A fused layer on the paged cache of transformers' `generate_batch`."""

from typing import Any

import torch
from torch import Tensor

from tilefuse import _native
from tilefuse._hf.recognition import recipes
from tilefuse._hf.replacement import UnsupportedError
from tilefuse._hf.summation import FASTEST

_NEEDED = ("cu_seq_lens_q", "cu_seq_lens_k", "read_index", "write_index")


def is_paged(cache: Any) -> bool:
    return type(cache).__name__ == "PagedAttentionCache"


def _block_table(allocator: Any, options: dict[str, Any], page_size: int) -> tuple[Tensor, Tensor]:
    """transformers lists the slot of every key, and a page's slots follow each other."""
    ends = options["cu_seq_lens_k"][allocator.layer_type]
    slots = options["read_index"][allocator.index]
    slots = slots if len(slots) else options["write_index"][allocator.index]
    lengths = ends.diff()
    firsts = ends[:-1, None] + torch.arange(0, int(lengths.max()), page_size)
    return slots[firsts.clamp_(max=len(slots) - 1)] // page_size, lengths


def run_layer(
    recipe: recipes.Layer,
    members: list[Any],
    x: Tensor,
    rotary: Any,
    cache: Any,
    index: int,
    options: dict[str, Any],
) -> Tensor:
    attention = recipe.attention
    allocator = getattr(cache, "layer_to_allocator", {}).get(index)
    if allocator is None or not attention.causal or any(options.get(n) is None for n in _NEEDED):
        raise UnsupportedError("this release's generate_batch has a cache of another form")
    query_ends = options["cu_seq_lens_q"]
    if allocator.supports_block_table and options.get("block_table") is None:
        keys, values = (t.transpose(1, 2) for t in allocator.get_cache_for_block_table(index))
        table, lengths = _block_table(allocator, options, keys.shape[2])
        batching = (None, lengths, query_ends, None, table)
        inputs = (keys, values, rotary, None, None)
        return _native.layers([recipe], members, x, [inputs], batching, FASTEST)

    # A window's cache is a ring, which transformers unrolls.
    shape = (1, attention.kv_heads, x.shape[1], attention.dim)
    keys, values = x.new_empty(shape), x.new_empty(shape)
    queries = _native.project_qkv(recipe, members, x, (keys, values, rotary, None, None))
    keys, values = cache.update(keys, values, index, kwargs=options)
    inputs = (keys, values, None, None, getattr(allocator, "sliding_window", None))
    packed = (None, None, query_ends, options["cu_seq_lens_k"], None)
    return _native.finish_layer(recipe, members, x, inputs, queries, packed)
