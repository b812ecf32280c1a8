"""An optimized model gives stock's answers, and does so on the fused path."""

import copy

import pytest
import torch
import transformers

import tilefuse
from support import assert_close, assert_same_bits
from tilefuse import _native
from tiny_models import DECODERS, decoder, gpt2, llama, padded_batch, pair, token_ids

pytestmark = [
    pytest.mark.filterwarnings("error::tilefuse.FallbackWarning"),
    pytest.mark.usefixtures("no_grad"),
]
every_family = pytest.mark.parametrize("family", DECODERS.values(), ids=DECODERS)

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
LLAMA_3 = DYNAMIC | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3["original_max_position_embeddings"] = 32


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (llama, {}),
        (llama, {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        (llama, {"head_dim": 32, "hidden_act": "gelu", "rms_norm_eps": 0.1}),
        (llama, {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        (llama, {"attn_implementation": "eager"}),
        (llama, {"rope_parameters": LLAMA_3}),
        (llama, {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}}),
        (llama, {"rope_parameters": DYNAMIC, "max_position_embeddings": 16}),
        *((family, {}) for family in DECODERS.values() if family not in (llama, gpt2)),
        (decoder("mistral"), {"sliding_window": 1, "attn_implementation": "eager"}),
        (decoder("qwen3"), {"head_dim": 20, "attention_bias": True, "tie_word_embeddings": True}),
        (decoder("qwen3_moe"), {"norm_topk_prob": True, "mlp_only_layers": [1]}),
        (decoder("gemma2"), {"attn_logit_softcapping": None}),
        (gpt2, {}),
        (gpt2, {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50}),
        (gpt2, {"scale_attn_weights": False, "activation_function": "relu"}),
        (gpt2, {"attn_implementation": "eager", "reorder_and_upcast_attn": True}),
    ],
)
def test_logits_match_stock(isa, family, options):
    stock, model = pair(family, **options)
    ids = token_ids(2, 45)
    with tilefuse.profile() as profile:
        logits = model(ids).logits
    assert [record.op for record in profile.records].count("qkv") == 2
    assert_close(logits, stock(ids).logits, stages=2)


@every_family
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models_are_as_near_to_float32_as_stock(isa, family, dtype):
    stock, model = (one.to(dtype) for one in pair(family))
    ids = token_ids(2, 45)
    exact = copy.deepcopy(stock).float()(ids).logits
    errors = [(one(ids).logits - exact).norm(dim=-1) for one in (model, stock)]
    # Rounding may send a token to another expert, which is then most of the norm.
    has_experts = hasattr(model.config, "num_experts_per_tok")
    ours, theirs = (error.median() if has_experts else error.norm() for error in errors)
    assert ours <= 1.05 * theirs


@every_family
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batches(family, side):
    stock, model = pair(family)
    batch = padded_batch(side)
    live = batch["attention_mask"].bool()
    assert_close(model(**batch).logits[live], stock(**batch).logits[live], stages=2)


@every_family
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 90},
        {"num_beams": 3},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"do_sample": True, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_generate_matches_stock(family, padded, options):
    batch = padded_batch("left") if padded else {"input_ids": token_ids(1, 9)}
    options = {
        "max_new_tokens": 8,
        "output_logits": True,
        "return_dict_in_generate": True,
    } | options
    results = []
    for model in pair(family):
        torch.manual_seed(0)
        results.append(model.generate(**batch, **options))
    assert_same_bits(results[1].sequences, results[0].sequences)
    assert_close(torch.stack(results[1].logits), torch.stack(results[0].logits), stages=2)


@every_family
@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_in_pieces(family, static):
    stock, model = pair(family)
    ids = token_ids(1, 60)
    cache = (
        transformers.StaticCache(model.config, max_cache_len=200)
        if static
        else transformers.DynamicCache(config=model.config)
    )
    pieces = [model(piece, cache=cache).logits for piece in ids.split([20, 1, 30, 9], 1)]
    assert_close(torch.cat(pieces, 1), stock(ids).logits, stages=2)


@pytest.mark.parametrize("family", [llama, gpt2])
def test_a_cache_can_be_copied_cropped_and_handed_to_stock(family):
    stock, model = pair(family)
    ids = token_ids(1, 12)
    expected = stock(ids).logits[:, 11:]
    cache = transformers.DynamicCache(config=model.config)
    model(ids[:, :10], cache=cache)
    branch = copy.deepcopy(cache)
    model(ids[:, :1], cache=cache)
    earlier = cache.layers[0].keys
    snapshot = earlier.clone()
    cache.crop(-1)
    for first, second, one in ((model, model, cache), (model, stock, branch)):
        first(ids[:, 10:11], cache=one)
        assert_close(second(ids[:, 11:], cache=one).logits, expected, stages=2)
    assert_same_bits(earlier, snapshot)


@every_family
def test_hidden_states_are_recorded(family):
    ids = token_ids(1, 7)
    expected, found = (m(ids, output_hidden_states=True).hidden_states for m in pair(family))
    assert_close(torch.stack(found), torch.stack(expected), stages=2)


def test_router_logits_come_from_stock_and_only_while_they_are_asked_for():
    stock, model = pair(DECODERS["mixtral"])
    ids = token_ids(1, 7)
    with pytest.warns(tilefuse.FallbackWarning):
        found = model(ids, output_router_logits=True)
    assert_close(found.router_logits[1], stock(ids, output_router_logits=True).router_logits[1], 2)
    assert_close(model(ids).logits, found.logits, stages=2)


@every_family
def test_a_step_of_generation_is_one_call(family, monkeypatch):
    _, model = pair(family)
    sizes, original = [], _native.layers
    monkeypatch.setattr(_native, "layers", lambda *a: sizes.append(len(a[0])) or original(*a))
    model.generate(**padded_batch("left"), max_new_tokens=4)
    assert sizes == [1, 1, 2, 2, 2]


@pytest.mark.parametrize("family", [llama, DECODERS["qwen3_moe"]])
def test_a_steady_decode_step_allocates_no_scratch(family):
    _, model = pair(family)
    cache = transformers.DynamicCache(config=model.config)
    counts = []
    for token in token_ids(1, 30).split(1, 1):
        model(token, cache=cache)
        counts.append(_native.pool_allocations())
    assert counts[-1] == counts[5]
