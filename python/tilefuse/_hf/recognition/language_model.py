"""The pattern of a causal language model: a decoder, a head, and perhaps a scale or a soft cap."""

import inspect
from typing import Any

import torch
from transformers import PreTrainedModel

from tilefuse._hf.recognition.decoder import called_on, read_decoder
from tilefuse._hf.recognition.layer import check_rest, signature_of
from tilefuse._hf.recognition.nodes import BATCH, TOKENS, Node, take_scale, take_softcap
from tilefuse._hf.recognition.recipes import Decoder, LanguageModel
from tilefuse._hf.recognition.symbols import node_of, refuse, symbol
from tilefuse._hf.recognition.tracer import Tracer
from tilefuse._hf.replacement import UnrecognisedError, stock_class


def read_language_model(tracer: Tracer, model: Any) -> LanguageModel:
    ids, positions = (symbol(name, (BATCH, TOKENS), torch.int64) for name in ("ids", "positions"))
    inputs = {"input_ids": ids, "position_ids": positions, "cache": object()}
    hidden = symbol("hidden", (BATCH, TOKENS, 2), tracer.dtype)
    decoders: list[Decoder] = []

    def call(name: str, part: Any, shadow: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(part, PreTrainedModel):
            operands = map(node_of, (*args, *kwargs.values()))
            return symbol("call", hidden.node.shape, tracer.dtype, tracer.place_of(part), *operands)
        tracer.check_skippable(name, part)
        given = signature_of(stock_class(part)).bind(args, kwargs)
        if any(given.pop(key, None) is not value for key, value in inputs.items()):
            refuse("changes the inputs of its decoder")
        check_rest(given)
        decoders.append(read_decoder(tracer, part))
        return decoders[-1].output_type(hidden, inputs["cache"])

    stock = stock_class(model)
    tracer.check_skippable("the model", model)
    arguments = signature_of(stock).arguments(**inputs, use_cache=True, logits_to_keep=0)
    result = tracer.run_as(model, call, inspect.unwrap(stock.forward), (), arguments)
    logits = node_of(getattr(result, "logits", None))
    if isinstance(logits, Node) and len(decoders) == 1:
        softcap, logits = take_softcap(logits)
        scale, logits = take_scale(logits)
        if logits.op == "div" and isinstance(logits.args[1], float):
            scale, logits = scale / logits.args[1], logits.args[0]
        if (head := called_on(logits, hidden.node)) is not None:
            return LanguageModel(decoders[0], head, scale, softcap)
    raise UnrecognisedError("the model is not a decoder and a head")
