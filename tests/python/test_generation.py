"""Many prompts at once: `tilefuse.generate`, `Batcher`, and transformers' `generate_batch`."""

import re

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tilefuse
from support import TINY_CACHES, assert_same_bits
from tilefuse import _native
from tilefuse._generation import choosing, paged
from tiny_models import DECODERS, decoder, llama, pair, token_ids

pytestmark = [
    pytest.mark.filterwarnings("error::tilefuse.FallbackWarning"),
    pytest.mark.usefixtures("no_grad"),
]
every_family = pytest.mark.parametrize("family", DECODERS.values(), ids=DECODERS)


def prompt(length):
    return token_ids(1, length)[0].tolist()


PROMPTS = [prompt(40), prompt(1), prompt(40)[:35] + prompt(9), prompt(40), prompt(17), prompt(70)]


def one_by_one(model, prompts, count, **options):
    outputs = (model.generate(torch.tensor([p]), max_new_tokens=count, **options) for p in prompts)
    return [output[0, len(p) :].tolist() for output, p in zip(outputs, prompts, strict=True)]


def optimized(family=llama, **options):
    return tilefuse.optimize(family(**options), verbose=False)


@every_family
def test_greedy_tokens_are_those_of_stock(family):
    stock, model = pair(family)
    found = tilefuse.generate(model, PROMPTS, max_new_tokens=20, batch_size=4)
    assert found == one_by_one(stock, PROMPTS, 20)


def test_a_scale_on_the_logits_is_applied():
    stock, model = pair(decoder("granite"), logits_scaling=0.2, embedding_multiplier=3.0)
    torch.manual_seed(4)
    expected = one_by_one(stock, PROMPTS[:1], 20, do_sample=True)
    assert (
        tilefuse.generate(model, PROMPTS[:1], max_new_tokens=20, do_sample=True, seed=4) == expected
    )


def logits_of(model, prompts, monkeypatch, tokens_per_step=512, **options):
    seen, choose = {}, choosing.Chooser.choose

    def note(self, request, logits):
        seen.setdefault(request.prompt, {})[len(request.tokens)] = torch.tensor(logits)
        return choose(self, request, logits)

    with monkeypatch.context() as patch:
        patch.setattr(choosing.Chooser, "choose", note)
        patch.setattr(paged, "PROMPT_TOKENS_PER_STEP", tokens_per_step)
        tilefuse.generate(model, prompts, max_new_tokens=4, **options)
    return {key: torch.stack(list(steps.values())) for key, steps in seen.items()}


@every_family
@pytest.mark.parametrize("form", ["float32", "bfloat16", "w4a8"])
@pytest.mark.parametrize("caches", [None, TINY_CACHES], ids=["", "tiny caches"])
def test_a_prompts_logits_have_the_same_bits_in_any_batch(isa, family, form, caches, monkeypatch):
    _native.override_context(isa, caches)
    model = family().to(getattr(torch, form, torch.float32))
    tilefuse.optimize(model, quantize=form if form[0] == "w" else None, verbose=False)
    crowd = [*PROMPTS, *([token, 5] for token in range(1, 70))]
    together = logits_of(model, crowd, monkeypatch, batch_size=100)
    in_pieces = logits_of(model, PROMPTS[::-1], monkeypatch, tokens_per_step=13, batch_size=3)
    for one in PROMPTS:
        alone = logits_of(model, [one], monkeypatch)[tuple(one)]
        assert_same_bits(together[tuple(one)], alone)
        assert_same_bits(in_pieces[tuple(one)], alone)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_shared_prefix_is_read_once(batch_size):
    batcher = tilefuse.Batcher(optimized(), batch_size=batch_size)
    requests = [batcher.add(prompt(50) + [i] * i, max_new_tokens=1) for i in range(4)]
    with tilefuse.profile() as profile:
        while batcher.busy:
            batcher.step()
    assert [request.shared_tokens for request in requests] == [0, 48, 48, 48]
    flops = sum(record.flops for record in profile.records if record.op == "qkv")
    assert flops == 2 * (2 * 72 * 120) * (50 + 3 + 4 + 5)


def test_a_request_starts_as_soon_as_another_ends():
    batcher = tilefuse.Batcher(optimized(), batch_size=2)
    long, short, late = (batcher.add(prompt(n), max_new_tokens=n) for n in (9, 2, 3))
    assert [batcher.step() for _ in range(3)] == [[long, short], [long, short], [long, late]]
    assert (short.finished, late.finished) == (True, False)


@settings(max_examples=25)
@given(st.data())
def test_any_order_of_adding_and_cancelling_in_a_tight_cache(data):
    model = optimized()
    expected = tilefuse.generate(model, PROMPTS, max_new_tokens=12)
    batcher = tilefuse.Batcher(model, batch_size=3, cache_tokens=data.draw(st.integers(82, 150)))
    requests = {}
    for action in data.draw(st.lists(st.integers(-4, len(PROMPTS) - 1), max_size=30)):
        if action >= 0:
            requests[batcher.add(PROMPTS[action], max_new_tokens=12)] = expected[action]
        elif action == -1 and requests:
            request = data.draw(st.sampled_from(list(requests)))
            batcher.cancel(request)
            requests[request] = requests[request][: len(request.tokens)]
        else:
            batcher.step()
    for _ in range(400):
        batcher.step()
    assert not batcher.busy
    assert [request.tokens for request in requests] == list(requests.values())


def test_the_cache_grows_for_a_longer_request_and_new_weights_take_effect():
    model, other = optimized(), llama()
    batcher = tilefuse.Batcher(model, batch_size=1)
    for length in (3, 200, 200):
        request = batcher.add(prompt(length), max_new_tokens=6)
        while batcher.busy:
            batcher.step()
        assert [request.tokens] == one_by_one(other, [prompt(length)], 6)
        other.model.layers[0].self_attn.v_proj.weight.neg_()
        model.load_state_dict(other.state_dict())


def test_an_interrupted_step_loses_nothing(monkeypatch):
    model = optimized()
    batcher = tilefuse.Batcher(model)
    requests = [batcher.add(one, max_new_tokens=8) for one in PROMPTS]
    for _ in range(3):
        batcher.step()

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_native, "layers", interrupt)
        with pytest.raises(KeyboardInterrupt):
            batcher.step()
    while batcher.busy:
        batcher.step()
    assert [r.tokens for r in requests] == tilefuse.generate(model, PROMPTS, max_new_tokens=8)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(20, 60))},
        {"eos_token_id": list(range(20, 60)), "min_new_tokens": 5, "suppress_tokens": [3, 70]},
    ],
    ids=["penalties", "ends", "least"],
)
def test_options_mean_what_they_do_in_transformers(options):
    stock, model = pair(llama)
    expected = one_by_one(stock, PROMPTS, 12, **options)
    assert expected != one_by_one(stock, PROMPTS, 12)
    assert tilefuse.generate(model, PROMPTS, max_new_tokens=12, **options) == expected
    model.generation_config.update(**options)
    assert tilefuse.generate(model, PROMPTS, max_new_tokens=12) == expected


@pytest.mark.parametrize("limits", [{}, {"top_k": 0, "top_p": 0.8, "min_p": 0.05}])
def test_sampling_draws_what_transformers_draws(limits):
    stock, model = pair(llama)
    options = {"do_sample": True, "temperature": 1.3, **limits}
    found = tilefuse.generate(model, PROMPTS, max_new_tokens=9, seed=7, **options)
    for number, one in enumerate(PROMPTS):
        torch.manual_seed(7 + number)
        assert [found[number]] == one_by_one(stock, [one], 9, **options)


def test_tokens_stream():
    seen = []
    found = tilefuse.generate(
        optimized(),
        PROMPTS[:2],
        max_new_tokens=2,
        on_token=lambda i, r: seen.append((i, r.tokens[-1], r.finished)),
    )
    assert seen == [(i, found[i][step], step == 1) for step in (0, 1) for i in (0, 1)]


def hooked():
    model = llama()
    model.model.layers[1].register_forward_hook(lambda module, args, out: out * 2)
    return model


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        (decoder("gpt_neox"), "not a decoder that optimize has fused whole"),
        (hooked, "has a hook"),
        (lambda: llama(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "longest prompt"),
    ],
)
def test_other_models_take_their_prompts_one_by_one_and_say_so(family, reason):
    stock, model = pair(family)
    with pytest.warns(tilefuse.FallbackWarning, match=reason):
        assert tilefuse.generate(model, PROMPTS, max_new_tokens=6) == one_by_one(stock, PROMPTS, 6)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("hello", {}, "prompts is a str; expected lists of token ids"),
        (["hello"], {}, "prompts[0] is a str; expected a list of token ids"),
        ([[1], []], {}, "prompts[1] is empty"),
        ([[120]], {}, "has the token 120; expected token ids from 0 to 119"),
        ([[-1]], {}, "a token of prompts[0] is -1"),
        ([[1]], {"max_new_tokens": 2048}, "the model takes 2048 in all"),
        ([[1]], {"cache_tokens": 9}, "cache_tokens is 9 in all"),
        ([[1]], {"batch_size": 0}, "batch_size is 0"),
        ([[1]], {"num_beams": 2}, "num_beams is 2; expected only"),
        ([[1]], {"temperature": 0.5}, "temperature was given without do_sample"),
        ([[1]], {"temperature": -1, "do_sample": True}, "temperature is -1"),
    ],
)
def test_refusals(prompts, options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        tilefuse.generate(optimized(), prompts, **options)


@every_family
def test_generate_batch_of_transformers_runs_on_the_fused_layers(family, monkeypatch):
    stock, model = pair(family)
    calls = []
    for name in ("layers", "finish_layer"):
        original = getattr(_native, name)
        monkeypatch.setattr(_native, name, lambda *a, run=original: calls.append(1) or run(*a))
    results = model.generate_batch(
        PROMPTS,
        transformers.GenerationConfig(max_new_tokens=10, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=64, page_size=16, max_batch_tokens=48),
    )
    assert [r.generated_tokens for r in results.values()] == one_by_one(stock, PROMPTS, 10)
    assert len(calls) >= 20
