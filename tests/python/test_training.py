"""Optimized models beside stock ones, while they train."""

import copy
import pickle
import warnings

import peft
import pytest
import torch
import transformers

import tilefuse
from support import assert_close, assert_same_bits, randn
from tiny_models import (
    DECODERS,
    SIZES,
    gpt2,
    llama,
    operators_of,
    padded_batch,
    pair,
    randomized,
    token_ids,
)

pytestmark = pytest.mark.filterwarnings("error::tilefuse.FallbackWarning")


IDS = token_ids(3, 37)
BATCH = {"input_ids": IDS, "labels": IDS}
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}


def gradients(model, batch=BATCH):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return found | {"loss": loss.detach()}


def assert_alike(found, expected, limit=1e-4):
    assert found.keys() == expected.keys()
    # A key's bias, for one, has a gradient that is all rounding.
    floor = 1e-3 * max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= limit * max(gradient.norm(), floor), name


def labelled(side):
    batch = padded_batch(side)
    counts = batch["attention_mask"] * batch["attention_mask"].roll(1, 1)
    return batch | {"labels": batch["input_ids"].where(counts.bool(), -100)}


@pytest.mark.parametrize(
    "batch", [BATCH, labelled("left"), labelled("right")], ids=["full", "left", "right"]
)
@pytest.mark.parametrize("family", DECODERS)
def test_every_decoder_has_the_gradients_of_stock(family, batch):
    stock, model = pair(DECODERS[family])
    assert operators_of(lambda: gradients(model, batch)).count("attention_backward") == 2
    assert_alike(gradients(model, batch), gradients(stock, batch))


def bert(**options):
    config = transformers.BertConfig(**SIZES | options)
    return randomized(transformers.BertForMaskedLM(config))


def t5():
    config = transformers.T5Config(
        vocab_size=120,
        d_model=48,
        d_kv=12,
        d_ff=64,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    )
    return randomized(transformers.T5ForConditionalGeneration(config))


def vit():
    sizes = {key: SIZES[key] for key in SIZES.keys() - {"vocab_size", "pad_token_id"}}
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=5, **sizes)
    return randomized(transformers.ViTForImageClassification(config))


IMAGES = {"pixel_values": randn(2, 3, 16, 16), "labels": torch.tensor([1, 4])}


@pytest.mark.parametrize(
    ("family", "batch"), [(bert, labelled("right")), (t5, labelled("right")), (vit, IMAGES)]
)
def test_encoders_have_the_gradients_of_stock(isa, family, batch):
    stock, model = pair(family)
    assert "attention_backward" in operators_of(lambda: gradients(model, batch))
    assert_alike(gradients(model, batch), gradients(stock, batch))


def test_an_encoder_trains_without_its_padding():
    model, batch = pair(bert)[1], labelled("right")
    with tilefuse.profile() as profile:
        model(**batch)
    assert profile.records[1].flops == 2 * 72 * 72 * int(batch["attention_mask"].sum())


@pytest.mark.parametrize("mode", ["bfloat16", "autocast"])
def test_16_bit_gradients_are_as_near_to_float32_as_those_of_stock(isa, mode):
    stock, model = pair(lambda: llama().bfloat16().float())
    exact = gradients(copy.deepcopy(stock))

    def error(one):
        with torch.autocast("cpu", enabled=mode == "autocast"):
            found = gradients(one.bfloat16() if mode == "bfloat16" else one)
        return sum((found[name] - exact[name]).square().sum() for name in exact).sqrt()

    assert error(model) <= 1.1 * error(stock)


@pytest.mark.parametrize("family", [llama, gpt2, bert, t5])
def test_autocast_gives_the_types_of_stock(family):
    stock, model = pair(family)
    with torch.no_grad(), torch.autocast("cpu"):
        found, expected = (one(**BATCH, output_hidden_states=True) for one in (model, stock))
    assert found.logits.dtype is expected.logits.dtype
    states = "decoder_hidden_states" if family is t5 else "hidden_states"
    assert [h.dtype for h in found[states]] == [h.dtype for h in expected[states]]
    assert_close(found.logits, expected.logits, limit=5e-2)


def losses(model, optimizer, steps):
    curve = []
    for step in range(steps):
        ids = token_ids(4, 20 + step % 5)
        loss = model.train()(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return torch.tensor(curve)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_50_steps_follow_the_stock_curve_and_inference_follows_the_weights(family):
    """A fused optimizer changes no tensor's version."""
    stock, model = pair(DECODERS[family])
    before = model.generate(IDS, max_new_tokens=2)
    ours, theirs = (
        losses(one, torch.optim.AdamW(one.parameters(), 1e-3, fused=True), 50)
        for one in (model, stock)
    )
    assert theirs[-1] < theirs[0] / 2
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=0)
    stock.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert_close(model.eval()(IDS).logits, stock.eval()(IDS).logits, stages=2)
        assert "qkv" in operators_of(lambda: model(IDS))
    assert not torch.equal(model.generate(IDS, max_new_tokens=2), before)


@pytest.mark.parametrize("family", [gpt2, bert, t5])
def test_dropout_follows_the_seed_and_ends_with_eval(family):
    stock = family().train()
    model = tilefuse.optimize(copy.deepcopy(stock), verbose=False)

    def seeded(seed):
        torch.manual_seed(seed)
        return gradients(model)

    assert_same_bits(seeded(1), seeded(1))
    assert seeded(1)["loss"] != seeded(2)["loss"]
    assert_alike(gradients(model.eval()), gradients(stock.eval()))


@pytest.mark.parametrize("option", ["attn_pdrop", "resid_pdrop"])
def test_dropout_disturbs_the_logits_as_much_as_in_stock(option):
    stock, model = pair(gpt2, **NO_DROPOUT | {option: 0.3})
    ids = token_ids(40, 37)
    torch.manual_seed(0)
    with torch.no_grad():
        clean = stock(ids).logits
        ours, theirs = ((one.train()(ids).logits - clean).norm().item() for one in (model, stock))
    assert ours == pytest.approx(theirs, rel=0.03)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    model = pair(gpt2)[1].train()
    torch.manual_seed(1)
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    assert_same_bits(gradients(model), expected)


def test_the_trainer_with_accumulation_checkpointing_and_evaluation(tmp_path):
    data = [{"input_ids": ids[:20], "labels": ids[:20]} for ids in token_ids(24, 37)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        max_steps=6,
        learning_rate=1e-3,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=6,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    curves = []
    for model in pair(llama):
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        trainer.train()
        keys = ("loss", "eval_loss", "grad_norm")
        curves.append([e[key] for e in trainer.state.log_history for key in keys if key in e])
    assert len(curves[0]) == 14
    assert curves[1] == pytest.approx(curves[0], rel=1e-3)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
    assert_same_bits(saved.state_dict(), model.state_dict())


def with_lora(model):
    torch.manual_seed(3)
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize("scheme", [None, "w4a16", "w4a8"])
def test_lora_trains_on_a_frozen_or_4_bit_model(scheme):
    warnings.filterwarnings("ignore", ".*is a peft")
    base = tilefuse.optimize(llama(), quantize=scheme, verbose=False)
    stock, model = with_lora(tilefuse.restore(copy.deepcopy(base))), with_lora(base)
    assert "attention_backward" in operators_of(lambda: gradients(model))
    assert_alike(gradients(model), gradients(stock), 1e-1 if scheme == "w4a8" else 1e-4)
    curve = losses(model, torch.optim.AdamW(model.parameters(), 1e-2), 15)
    assert curve[-1] < 0.9 * curve[4]


def test_a_learned_prefix_gets_its_gradient_through_the_cache():
    def with_prefix(model):
        torch.manual_seed(3)
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        return peft.get_peft_model(model, config).train()

    stock, model = map(with_prefix, pair(llama))
    batch = BATCH | {"attention_mask": torch.ones_like(IDS)}
    assert_alike(gradients(model, batch), gradients(stock, batch))


def curvature(model):
    weight = next(p for name, p in model.named_parameters() if "q_proj" in name or "query" in name)
    (slope,) = torch.autograd.grad(model(**labelled("right")).loss, weight, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), weight)[0]


@pytest.mark.parametrize("family", [DECODERS["gemma2"], bert])
def test_eager_attention_keeps_its_second_derivative(family):
    stock, model = pair(family, attn_implementation="eager")
    assert_close(curvature(model), curvature(stock), limit=1e-4)


def test_other_attention_says_how_to_get_one():
    with pytest.raises(NotImplementedError, match="attn_implementation='eager'"):
        curvature(pair(llama)[1])


def test_the_loss_is_that_of_stock_in_every_form():
    stock, model = pair(llama)
    for options in (
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": IDS.flip(1).contiguous()},
        {"ignore_index": int(IDS[0, 5])},
        {"labels": torch.full_like(IDS, -100)},
    ):
        given = {"logits": randn(3, 37, 120), "labels": IDS, "vocab_size": 120} | options
        assert_close(model.loss_function(**given), stock.loss_function(**given))
    with pytest.raises(IndexError, match="out of bounds"):
        model(IDS, labels=IDS + 120)
    assert "cross_entropy" in operators_of(lambda: pickle.loads(pickle.dumps(model))(**BATCH))
    assert tilefuse.restore(model).loss_function is stock.loss_function


def test_a_loss_of_the_users_own_stays():
    model = llama()
    model.loss_function = own = lambda logits, **_: logits.sum()
    assert tilefuse.restore(tilefuse.optimize(model, verbose=False)).loss_function is own
