"""Steps of generation, which take all layers in one call, notice whatever changes between them."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from transformers import DynamicCache

import tilefuse
from support import assert_close
from tilefuse import _native
from tiny_models import llama, token_ids

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::tilefuse.FallbackWarning"),
]
IDS = token_ids(2, 90)


@pytest.fixture
def calls(monkeypatch):
    seen, original = [], _native.layers

    def layers(recipes, *rest):
        seen.extend([1] * (len(recipes) > 1))
        return original(recipes, *rest)

    monkeypatch.setattr(_native, "layers", layers)
    return seen


def steps(model, change=lambda model, cache: None, end=9, mask=None, **options):
    cache, outputs = DynamicCache(config=model.config), []
    for start, stop in [(0, 3), *((i, i + 1) for i in range(3, end))]:
        if start == 6:
            change(model, cache)
        seen = None if mask is None else mask[:, :stop]
        outputs.append(model(IDS[:, start:stop], seen, None, cache, use_cache=True, **options))
    return outputs


def logits_of(outputs):
    return torch.cat([output.logits for output in outputs[1:]], 1)


def optimized():
    return tilefuse.optimize(llama(), verbose=False)


@pytest.mark.parametrize("mask", [None, (torch.arange(90) >= torch.tensor([[0], [2]])).long()])
def test_steps_match_stock_as_the_cache_outgrows_its_room(isa, calls, mask):
    assert_close(
        logits_of(steps(optimized(), end=90, mask=mask)),
        logits_of(steps(llama(), end=90, mask=mask)),
        stages=2,
    )
    assert len(calls) == 87


def mlp(model):
    return model.model.layers[1].mlp


CHANGES = {
    "parameter": lambda model, _: setattr(
        mlp(model).up_proj, "weight", nn.Parameter(mlp(model).gate_proj.weight * 2)
    ),
    "data": lambda model, _: setattr(
        mlp(model).up_proj.weight, "data", mlp(model).gate_proj.weight * 2
    ),
    "module": lambda model, _: setattr(mlp(model), "act_fn", nn.ReLU()),
    "class": lambda model, _: setattr(mlp(model).act_fn, "__class__", nn.Tanh),
    "setting": lambda model, _: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "inner hook": lambda model, _: mlp(model).register_forward_hook(
        lambda module, args, out: out * 2
    ),
    "layer hook": lambda model, _: model.model.layers[0].register_forward_hook(
        lambda module, args, out: out * 2
    ),
    "frequencies": lambda model, _: model.model.rotary_emb.inv_freq.mul_(2),
    "rotary scale": lambda model, _: setattr(model.model.rotary_emb, "attention_scaling", 2.0),
    "rotary hook": lambda model, _: model.model.rotary_emb.register_forward_hook(
        lambda module, args, out: out[::-1]
    ),
    "norm hook": lambda model, _: model.model.norm.register_forward_hook(
        lambda module, args, out: out * 2
    ),
    "fewer layers": lambda model, _: setattr(model.config, "num_hidden_layers", 1),
    "reordered cache": lambda _, cache: cache.reorder_cache(torch.tensor([1, 0])),
    "cropped cache": lambda _, cache: cache.crop(-2),
    "new cache layer": lambda _, cache: cache.layers.__setitem__(1, copy.deepcopy(cache.layers[0])),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_takes_effect(calls, change):
    expected = logits_of(steps(llama(), CHANGES[change]))
    assert (expected - logits_of(steps(llama()))).abs().max() > 0.01
    assert_close(logits_of(steps(optimized(), CHANGES[change])), expected, stages=2)
    assert len(calls) >= 3


def test_quantizing_between_steps_takes_effect():
    def quantize(model, _):
        tilefuse.optimize(model, quantize="w4a16", verbose=False)

    expected = steps(llama(), lambda model, _: (quantize(model, _), tilefuse.restore(model)))
    assert_close(logits_of(steps(optimized(), quantize)), logits_of(expected), stages=2)


def test_hidden_states_are_still_given():
    found, expected = (
        steps(model, output_hidden_states=True)[-1] for model in (optimized(), llama())
    )
    assert_close(torch.stack(found.hidden_states), torch.stack(expected.hidden_states), stages=2)


def test_nothing_outlives_the_cache():
    model = optimized()
    steps(model)
    weight = weakref.ref(mlp(model).up_proj.weight)
    del model
    gc.collect()
    gc.collect()
    assert weight() is None
