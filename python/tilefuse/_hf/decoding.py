"""A step of generation with all layers in one native call.

Each layer's weights push the interpreter out of the caches, so between layers Python is three times
slower than in one stretch. Whatever is not the plain case goes through the stock model, whose
layers are still fused one by one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilefuse import _native
from tilefuse._hf import cache as growable
from tilefuse._hf.recognition import recipes
from tilefuse._hf.recognition.decoder import read_decoder
from tilefuse._hf.recognition.layer import check_rest, signature_of
from tilefuse._hf.recognition.readings import dtype_of, read
from tilefuse._hf.replacement import StandIn, UnsupportedError, check_call, stock_class
from tilefuse._hf.summation import FASTEST
from tilefuse._paged_cache import PagedCache


class PagedStep(NamedTuple):
    """Given to a model as its cache, for one run of tokens from each of several sequences."""

    cache: PagedCache
    batching: tuple[Any, ...]
    summation: int
    wanted: Tensor | None
    """The tokens whose results are returned; None for all."""


class Stack(NamedTuple):
    recipe: recipes.Decoder
    members: list[Any]

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        recipe, members = self
        x = members[recipe.embedding](ids)
        x = x if recipe.scale == 1 else x * recipe.scale
        if recipe.position_embedding is not None:
            x = x + members[recipe.position_embedding](positions)
        return x

    def tables(self, x: Tensor, positions: Tensor) -> list[Any]:
        """For each layer."""
        rotaries = self.recipe.rotaries
        made = {r: r and self.members[r.module](x, positions, *r.arguments) for r in set(rotaries)}
        return [made[rotary] for rotary in rotaries]

    def finish(self, x: Tensor, cache: Any) -> Any:
        norm = self.recipe.norm
        return self.recipe.output_type(x if norm is None else self.members[norm](x), cache)


def stack_of(model: Any) -> Stack:
    """Raises UnsupportedError."""
    probe = activations_like(model)
    check_call(probe, [])
    return Stack(*read(model, read_decoder, probe.dtype))


def activations_like(model: Any) -> Any:
    """The first floating-point tensor, which as a rule is the embedding's."""
    for tensor in (*model._parameters.values(), *model._buffers.values()):
        if tensor is not None and tensor.is_floating_point():
            return tensor
    found = (activations_like(part) for part in model._modules.values() if part is not None)
    return next((tensor for tensor in found if tensor is not None), None)


def _paged_step(stack: Stack, ids: Tensor, positions: Tensor, step: PagedStep) -> Any:
    x, layers, cache = stack.embed(ids, positions), stack.recipe.layers, step.cache
    masks, windows = [None] * len(layers), stack.recipe.windows
    inputs = [
        *zip(cache.keys, cache.values, stack.tables(x, positions), masks, windows, strict=True)
    ]
    x = _native.layers(layers, stack.members, x, inputs, step.batching, step.summation)
    return stack.finish(x if step.wanted is None else x[:, step.wanted], None)


def _is_plain(value: Any, *shapes: Any) -> bool:
    return value is None or (type(value) is Tensor and value.is_cpu and value.shape in shapes)


def _dynamic_step(model: Any, options: dict[str, Any]) -> Any:
    """None, with nothing changed, unless this is one token for each sequence of a dynamic cache."""
    ids, cache = options.pop("input_ids", None), options.pop("cache", None)
    mask, positions = options.pop("attention_mask", None), options.get("position_ids")
    is_step = type(ids) is Tensor and ids.shape[1:] == (1,) and options.get("use_cache") is True
    if not is_step or options.get("output_hidden_states") not in (None, False):
        return None
    check_rest(options)
    stack = stack_of(model)
    recipe = stack.recipe
    layers = growable.growable_layers(cache, len(recipe.layers))
    past = layers[0].get_seq_length() if layers else 0
    if not (
        layers
        and options.get("return_dict") is not False
        and _is_plain(positions, ids.shape, (1, 1))
        and _is_plain(mask, (len(ids), past + 1))
    ):
        return None
    positions = torch.tensor([[past]], device=ids.device) if positions is None else positions
    x = stack.embed(ids, positions)
    check_call(x, [])
    keep = None if mask is None or mask.all() else mask.bool()[:, None, None]
    grown, inputs = [], []
    for layer, (attention, _), tables, window in zip(
        layers, recipe.layers, stack.tables(x, positions), recipe.windows, strict=True
    ):
        entry = growable.extended(layer, x, attention.kv_heads, attention.dim)
        if entry is None:
            return None
        grown.append(entry)
        seen = keep[..., -entry[0].shape[2] :] if keep is not None and layer.is_sliding else keep
        inputs.append((entry[0], entry[1], tables, seen, window))
    x = _native.layers(recipe.layers, stack.members, x, inputs, None, FASTEST)
    for layer, entry in zip(layers, grown, strict=True):
        growable.commit(layer, 1, *entry)
    return stack.finish(x, cache)


class Model(StandIn):
    @classmethod
    def tilefuse_check(cls, module: Any) -> None:
        read(module, read_decoder, dtype_of(module))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_compiling() or torch._C._is_tracing() or torch.is_grad_enabled()):
            options = signature_of(stock_class(self)).bind(args, kwargs)
            if type(step := options.get("cache")) is PagedStep:
                return _paged_step(
                    stack_of(self), options["input_ids"], options["position_ids"], step
                )
            try:
                result = _dynamic_step(self, options)
            except UnsupportedError:
                result = None  # A layer that cannot be fused says so itself.
            if result is not None:
                return result
        return super().forward(*args, **kwargs)
