"""The pattern of a whole decoder: embeddings, causal layers and a norm."""

import dataclasses
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from tilefuse._hf.recognition.blocks import input_width, read_norm
from tilefuse._hf.recognition.layer import check_rest, read_layer, signature_of
from tilefuse._hf.recognition.nodes import BATCH, TOKENS, Node, either_way, take_scale, unshaped
from tilefuse._hf.recognition.rebinding import rebound
from tilefuse._hf.recognition.recipes import Decoder, Rotary
from tilefuse._hf.recognition.symbols import Symbol, node_of, refuse, symbol
from tilefuse._hf.recognition.tracer import Tracer
from tilefuse._hf.replacement import UnrecognisedError, UnsupportedError, stock_class

_OTHER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class _Step:
    """The inputs of one call. It also stands for the cache, which holds TOKENS."""

    def __init__(self, tracer: Tracer, tokens: int, width: int) -> None:
        self._tracer, self._shape = tracer, (BATCH, tokens, width)
        self.ids = symbol("ids", (BATCH, tokens), torch.int64)
        self.positions = symbol("positions", (BATCH, tokens), torch.int64)
        self.padding = symbol("padding", (BATCH, TOKENS), torch.int64)

    def get_seq_length(self) -> int:
        return TOKENS

    def _node(self, value: Any) -> Any:
        is_default = isinstance(value, Tensor) and value.tolist() == [[TOKENS]]
        return self.positions.node if is_default else node_of(value)

    def mask(self, slides: bool, config: Any, attention_mask: Any, **options: Any) -> Node:
        given = {name for name, value in options.items() if value is not None}
        known = {"inputs_embeds", "position_ids", "cache_position", "cache", "past_key_values"}
        if given - known or node_of(attention_mask) is not self.padding.node:
            refuse("makes a mask of its own kind")
        return Node("mask", (config.sliding_window if slides else None,), ())

    def call(self, name: str, part: Any, shadow: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Layers must be recognised. Any other part can be called as it is."""
        if isinstance(part, nn.Dropout):
            return self._tracer.run(part, *args, **kwargs)
        signature = signature_of(stock_class(part))
        given = signature.bind(args, kwargs)
        if isinstance(part, GradientCheckpointingLayer):
            self._tracer.check_skippable(name, part)
            x, mask = given.pop(signature.names[0]), given.pop("attention_mask")
            tables, cache = given.pop("position_embeddings", None), given.pop("cache")
            check_rest(given)
            if cache is not self or not isinstance(mask, Node):
                refuse("gives a layer a cache or mask of its own")
            if (layer := read_layer(self._tracer, part)).drops():
                raise UnsupportedError("dropout is on; for inference call model.eval()")
            return x.derive("layer", layer, mask.args[0], tables)
        operands = [self._node(given[name]) for name in signature.names[: len(given)]]
        place = self._tracer.place_of(part)
        if operands[1:2] == [self.positions.node]:
            rotary = Rotary(place, tuple(operands[2:]))
            return self._follow(name, part, self._plain_rotary, rotary) or rotary
        if len(operands) == 1 and getattr(operands[0], "op", "") == "layer":
            norm = self._follow(name, part, functools.partial(read_norm, self._tracer))
            return symbol("call", self._shape, self._tracer.dtype, norm or place, *operands)
        return symbol("call", self._shape, self._tracer.dtype, place, *operands)

    def _follow(self, name: str, part: Any, reader: Any, *more: Any) -> Any:
        """None if the part has to be called."""
        try:
            self._tracer.check_skippable(name, part)
            return reader(part, *more)
        except UnsupportedError:
            return None

    def _plain_rotary(self, part: Any, rotary: Rotary) -> Rotary | None:
        x = symbol("input", self._shape, self._tracer.dtype)
        tables = self._tracer.run(part, x, self.positions, *rotary.arguments)
        match [take_scale(table.node) for table in tables if table.dtype is x.dtype]:
            case [(scale, Node("cosine", (Node("cat", (angles, same)) as both,))), (other, sine)]:
                is_pair = (other, sine.op, sine.args, same) == (scale, "sine", (both,), angles)
                for places, steps in either_way(angles, "mul"):
                    is_outer = unshaped(places) is self.positions.node and places.shape[2:] == (1,)
                    if is_pair and is_outer and steps.op == "parameter" and len(steps.shape) == 1:
                        return rotary._replace(inv_freq=steps.args[0], scale=scale)
        return None


def called_on(node: Any, operand: Node) -> int | None:
    is_call = isinstance(node, Node) and node.op == "call" and node.args[1:] == (operand,)
    return node.args[0] if is_call else None


def _match(result: Any, step: _Step) -> Decoder | None:
    is_plain = isinstance(result, ModelOutput) and len(result) == 2 and result[1] is step
    if not (is_plain and dataclasses.fields(result)[1].name in result):
        return None
    node, norm = result.last_hidden_state.node, None
    if node.op == "call" and len(node.args) == 2:
        norm, node = node.args
    found = []
    while node.op == "layer":
        node, layer, window, tables = node.args
        attention = layer.attention
        is_constant = isinstance(tables, Rotary) and all(type(a) is str for a in tables.arguments)
        if not attention.causal or (attention.rotates and not is_constant):
            return None
        found.append((layer, tables if attention.rotates else None, window))
    found.reverse()
    uses = [layer.attention.cache for layer, *_ in found]
    if not uses or [use and use.layer for use in uses] != [*range(len(uses))]:
        return None
    places = None
    for tokens, added in either_way(node, "add"):
        if (place := called_on(added, step.positions.node)) is not None:
            node, places = tokens, place
    scale, node = take_scale(node)
    embedding = called_on(node, step.ids.node)
    layers, rotaries, windows = zip(*found, strict=True)
    if embedding is None:
        return None
    return Decoder(embedding, scale, places, layers, rotaries, windows, norm, type(result))


def _read_once(tracer: Tracer, model: Any, has_options: bool) -> Decoder | None:
    """Without options, on one token: the model then makes its own positions and its own cache."""
    stock, layers = stock_class(model), _layers_of(model)
    step = _Step(tracer, TOKENS if has_options else 1, input_width(layers[0]))
    names = {
        "DynamicCache": lambda config: step,
        "create_causal_mask": functools.partial(step.mask, False),
        "create_sliding_window_causal_mask": functools.partial(step.mask, True),
    }
    arguments = signature_of(stock).arguments(
        input_ids=step.ids,
        attention_mask=step.padding,
        position_ids=step.positions if has_options else None,
        cache=step if has_options else None,
        use_cache=True,
    )
    forward = rebound(inspect.unwrap(stock.forward), names)
    result = tracer.run_as(model, step.call, forward, (), arguments)
    return (
        _match(result, step)
        if isinstance(getattr(result, "last_hidden_state", 0), Symbol)
        else None
    )


def _layers_of(model: Any) -> list[Any]:
    lists = (part for part in model.children() if isinstance(part, nn.ModuleList))
    return [
        part for parts in lists for part in parts if isinstance(part, GradientCheckpointingLayer)
    ]


def read_decoder(tracer: Tracer, model: Any) -> Decoder:
    config = model.config
    if not _layers_of(model) or not getattr(config, "is_causal", True):
        raise UnrecognisedError("it is not a stack of causal layers")
    if any(getattr(config, name, False) for name in _OTHER_OUTPUTS) or not config.return_dict:
        raise UnsupportedError("the configuration asks for other outputs")
    decoder = _read_once(tracer, model, True)
    if decoder is None or _read_once(tracer, model, False) != decoder:
        raise UnrecognisedError("it is not embeddings, causal layers and a norm")
    return decoder
