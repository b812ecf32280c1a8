"""A whole layer as one native call."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import EncoderDecoderCache

from tilefuse import _native
from tilefuse._hf import cache as growable
from tilefuse._hf import continuous, padding
from tilefuse._hf.blocks import Recognised
from tilefuse._hf.recognition import recipes
from tilefuse._hf.recognition.layer import check_rest, read_layer, signature_of
from tilefuse._hf.recognition.readings import dtype_of, read
from tilefuse._hf.replacement import UnsupportedError, check_call, stock_class
from tilefuse._hf.summation import FASTEST


def _check_inputs(attention: recipes.SelfAttention, x: Tensor, rotary: Any, mask: Any) -> None:
    tables = rotary if isinstance(rotary, tuple | list) else ()
    has_tables = [(table.ndim, table.shape[-1]) for table in tables] == [(3, attention.dim)] * 2
    has_plain_mask = mask is None or (type(mask) is Tensor and mask.ndim == 4)
    if x.ndim != 3 or has_tables != attention.rotates or not has_plain_mask:
        raise UnsupportedError("a layer got inputs of a form that the fused one does not take")


def _check_cache(attention: recipes.SelfAttention, cache: Any, x: Tensor) -> recipes.CacheUse:
    if attention.cache is None or isinstance(cache, EncoderDecoderCache):
        raise UnsupportedError(f"a layer got a {type(cache).__name__}")
    index = attention.cache.layer
    if torch.is_grad_enabled():  # A learned prefix, for one, arrives in the cache.
        held = getattr(cache, "layers", ())[index : index + 1]
        check_call(x, [getattr(layer, name, None) for layer in held for name in ("keys", "values")])
    return attention.cache


def _run_cached(
    recipe: recipes.Layer,
    members: list[Any],
    x: Tensor,
    rotary: Any,
    mask: Any,
    cache: Any,
    options: dict[str, Any],
) -> Tensor:
    attention, (batch, tokens, _) = recipe.attention, x.shape
    use = _check_cache(attention, cache, x)
    layer = growable.growable_layer(cache, use.layer)
    # Stock attention without a mask aligns several queries to the first key, not the last.
    from_first_key = mask is None and tokens > 1 and attention.causal
    if layer is not None and not (from_first_key and layer.get_seq_length()):
        grown = growable.extended(layer, x, attention.kv_heads, attention.dim)
        if grown is not None:
            inputs = (grown[0], grown[1], rotary, mask, None)
            out = _native.layers([recipe], members, x, [inputs], None, FASTEST)
            growable.commit(layer, tokens, *grown)
            return out

    shape = (batch, attention.kv_heads, tokens, attention.dim)
    keys, values = x.new_empty(shape), x.new_empty(shape)
    queries = _native.project_qkv(recipe, members, x, (keys, values, rotary, None, None))
    more = {"kwargs": options} if use.takes_options else {}
    keys, values = cache.update(keys, values, use.layer, **more)
    if from_first_key:
        keys, values = keys[:, :, :tokens], values[:, :, :tokens]
    return _native.finish_layer(recipe, members, x, (keys, values, None, mask, None), queries, None)


class Layer(Recognised):
    reader = read_layer
    may_skip_padding = True

    def tilefuse_summary(self) -> str:
        router = read(self, read_layer, dtype_of(self))[0].ffn.router
        steps = f"norms, QKV, attention, {'experts' if router else 'feed-forward'}"
        return f"one fused call ({steps}){', without padding' * padding.is_skipped(self)}"

    def tilefuse_forward(self, *args: Any, **kwargs: Any) -> Tensor:
        signature = signature_of(stock_class(self))
        options = signature.bind(args, kwargs)
        x, mask = options.pop(signature.names[0], None), options.pop("attention_mask", None)
        rotary, cache = options.pop("position_embeddings", None), options.pop("cache", None)
        recipe, members = self.tilefuse_read(x, mask, *(rotary if type(rotary) is tuple else ()))
        attention = recipe.attention
        rotary = rotary if attention.rotates else None
        _check_inputs(attention, x, rotary, mask)
        if continuous.is_paged(cache):
            index = _check_cache(attention, cache, x).layer
            return continuous.run_layer(recipe, members, x, rotary, cache, index, options)
        check_rest(options, attention.causal)
        if (
            mask is None
            and attention.causal
            and attention.implementation == "eager"
            and x.shape[1] > 1
        ):
            raise UnsupportedError("eager attention got no mask, so it is not causal")
        if cache is not None:
            return _run_cached(recipe, members, x, rotary, mask, cache, options)
        if padding.is_skipped(self) and not (mask is None or attention.causal or rotary):
            lengths = padding.lengths_of(mask, x)
            if lengths is not None:
                return _native.unpadded_layer(recipe, members, x, lengths)
        return _native.layers(
            [recipe], members, x, [(None, None, rotary, mask, None)], None, FASTEST
        )
