"""Encoders, and models with an encoder and a decoder."""

import pytest
import torch
import transformers

import tilefuse
from support import assert_close, assert_same_bits, randn
from tiny_models import SIZES, operators_of, padded_batch, pair, randomized, token_ids

pytestmark = [
    pytest.mark.filterwarnings("error::tilefuse.FallbackWarning"),
    pytest.mark.usefixtures("no_grad"),
]


def encoder(kind="bert", head=transformers.AutoModel, **options):
    return randomized(head.from_config(transformers.AutoConfig.for_model(kind, **SIZES | options)))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "distilbert"])
def test_padding_costs_nothing_and_gives_zeros(isa, kind, implementation):
    stock, model = pair(encoder, kind=kind, attn_implementation=implementation)
    batch = padded_batch("right") | {"output_hidden_states": True}
    live = batch["attention_mask"].bool()
    with tilefuse.profile() as profile:
        found = torch.stack(model(**batch).hidden_states[1:])
    assert_close(found[:, live], torch.stack(stock(**batch).hidden_states[1:])[:, live], stages=2)
    assert not found[:, ~live].any()
    flops = {record.flops for record in profile.records if record.op == "qkv"}
    assert flops == {2 * 3 * 72 * 72 * int(live.sum())}
    assert "without padding" in str(tilefuse.report(model))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_cross_encoder_is_as_near_to_float32_as_stock(isa, dtype):
    stock, model = pair(
        encoder, head=transformers.AutoModelForSequenceClassification, num_labels=99
    )
    batch = padded_batch("right")
    exact = stock.to(dtype).float()(**batch).logits
    ours, theirs = ((one.to(dtype)(**batch).logits - exact).norm() for one in (model, stock))
    assert ours <= 1.05 * theirs


def holed():
    batch = padded_batch("right")
    batch["attention_mask"][0, 5] = 0
    return batch


def banded():
    band = (torch.arange(37)[:, None] - torch.arange(37)).abs() < 5
    return {"input_ids": token_ids(3, 37), "attention_mask": band.expand(3, 1, 37, 37)}


@pytest.mark.parametrize("batch", [padded_batch("left"), holed(), banded()])
def test_any_other_mask_gives_stock_values_everywhere(batch):
    stock, model = pair(encoder)
    for found, expected in zip(model(**batch).values(), stock(**batch).values(), strict=True):
        assert_close(found, expected, stages=2)


def test_padding_is_kept_on_request_and_where_it_is_read():
    batch = padded_batch("right")
    stock, model = pair(encoder)
    tilefuse.optimize(model, keep_padding=True, verbose=False)
    assert_close(model(**batch)[0], stock(**batch)[0], stages=2)
    stock, model = pair(encoder, head=transformers.AutoModelForQuestionAnswering)
    assert_close(model(**batch).start_logits, stock(**batch).start_logits, stages=2)


def test_a_quantized_text_has_the_same_bits_in_any_batch(isa):
    model = tilefuse.optimize(encoder(), quantize="w8a8", verbose=False)
    batch = padded_batch("right")
    assert_same_bits(model(batch["input_ids"][1:2, :20])[0][0], model(**batch)[0][1, :20])


def test_vit():
    stock, model = pair(encoder, kind="vit", image_size=32, patch_size=8)
    images = randn(2, 3, 32, 32)
    assert operators_of(lambda: model(images)).count("qkv") == 2
    assert_close(model(images)[0], stock(images)[0], stages=2)


def whisper():
    sizes = {"d_model": 48, "vocab_size": 120, "num_mel_bins": 8, "max_source_positions": 20}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 60}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    config = transformers.WhisperConfig(**sizes, **tokens, decoder_start_token_id=1)
    config.begin_suppress_tokens = None
    return randomized(transformers.WhisperForConditionalGeneration(config))


def t5(**options):
    sizes = {"vocab_size": 120, "d_model": 48, "d_kv": 8, "d_ff": 60, "num_layers": 2}
    config = transformers.T5Config(**sizes, num_heads=4, decoder_start_token_id=0, **options)
    return randomized(transformers.T5ForConditionalGeneration(config))


@pytest.mark.parametrize(
    ("family", "inputs"),
    [
        (whisper, {"input_features": randn(3, 8, 40)}),
        (t5, padded_batch("right")),
        (lambda: t5(feed_forward_proj="gated-gelu"), {"input_ids": token_ids(3, 9)}),
    ],
)
def test_an_encoder_and_a_decoder(family, inputs):
    stock, model = pair(family)
    both = inputs | {"decoder_input_ids": token_ids(3, 5)}
    assert operators_of(lambda: model(**both)).count("attention") == 6
    assert_close(model(**both).logits, stock(**both).logits, stages=2)
    for beams in (1, 3):
        found, expected = (
            m.generate(**inputs, max_new_tokens=6, num_beams=beams) for m in (model, stock)
        )
        assert_same_bits(found, expected)
