"""A quantized model computes with its rounded weights, and is still an ordinary module."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import tilefuse
from support import assert_close, assert_same_bits, every_scheme, randn
from tiny_models import DECODERS, gpt2, llama, token_ids

pytestmark = [
    pytest.mark.filterwarnings("error::tilefuse.FallbackWarning"),
    pytest.mark.usefixtures("no_grad"),
]
IDS = token_ids(2, 11)


def tied_llama():
    return llama(tie_word_embeddings=True, attention_bias=True)


every_family = pytest.mark.parametrize("family", [llama, tied_llama, gpt2])


def quantized(model, scheme="w4a16", **options):
    return tilefuse.optimize(model, quantize=scheme, verbose=False, **options)


def stock_with_weights_of(model, family):
    stock = family()
    stock.load_state_dict(model.state_dict())
    return stock


@every_family
@every_scheme
def test_logits_are_those_of_the_rounded_weights(isa, family, scheme):
    model = quantized(family(), scheme)
    with tilefuse.profile() as profile:
        logits = model(IDS).logits
    assert [record.op for record in profile.records].count("ffn") == 2
    expected = stock_with_weights_of(model, family)(IDS).logits
    assert_close(logits, expected, limit=4e-2 if scheme.endswith("a8") else 2e-5)
    change = (expected - family()(IDS).logits).norm() / expected.norm()
    assert 0.002 < change < 0.04 if scheme.startswith("w8") else 0.04 < change < 0.5
    assert scheme in str(tilefuse.report(model))


@every_family
def test_generate(family):
    model = quantized(family())
    options = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 8, "do_sample": False}
    expected = stock_with_weights_of(model, family).generate(IDS, **options)
    assert torch.equal(model.generate(IDS, **options), expected)


@every_family
def test_the_original_weights_are_freed_and_names_stay(family):
    model = family()
    names = list(model.state_dict())
    matrices = [
        weakref.ref(p)
        for name, p in model.named_parameters()
        if p.ndim == 2 and ("mlp" in name or "attn" in name)
    ]
    quantized(model)
    gc.collect()
    assert not any(matrix() is not None for matrix in matrices)
    assert list(model.state_dict()) == names


@every_family
def test_copies_and_pickles(family):
    model = quantized(family(), "w4a8")
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for clone in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert tilefuse.report(clone) == tilefuse.report(model)
        assert_same_bits(clone(IDS).logits, model(IDS).logits)


@every_family
def test_save_pretrained_and_restore_give_a_stock_model(family, tmp_path):
    model = quantized(family())
    expected = model(IDS).logits
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path)(IDS).logits, expected, stages=2)
    tilefuse.restore(model)
    assert [name for name, _ in model.named_parameters()] == [
        name for name, _ in family().named_parameters()
    ]
    assert not tilefuse.report(model).replaced
    assert_close(model(IDS).logits, expected, stages=2)


@every_family
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_new_weights_take_effect_and_its_own_change_nothing(family, scheme):
    model, other = quantized(family().bfloat16(), scheme), family().bfloat16()
    before = model(IDS).logits
    model.load_state_dict(model.state_dict())
    assert_same_bits(model(IDS).logits, before)
    for parameter in other.parameters():
        parameter.mul_(0.9)
    model.load_state_dict(other.state_dict())
    assert_same_bits(model(IDS).logits, quantized(other, scheme)(IDS).logits)


def test_a_state_of_another_shape_is_refused():
    model = quantized(nn.Linear(8, 4))
    with pytest.raises(RuntimeError, match=r"has shape \[4, 8\], and got \[4, 9\]"):
        model.load_state_dict(nn.Linear(9, 4).state_dict())
    assert model.load_state_dict({}, strict=False).missing_keys == ["weight", "bias"]


@every_family
def test_to_another_type(family):
    model = quantized(family())
    expected = model(IDS).logits
    logits = model.to(torch.float16)(IDS).logits
    assert logits.dtype == model.lm_head.weight.dtype == torch.float16
    assert_close(logits, expected, limit=1e-2)


def test_the_weight_attribute_can_be_read_and_assigned_but_not_changed_in_place():
    layer = quantized(nn.Linear(64, 8, bias=False), "w8a16")
    assert (layer.weight.shape, layer.weight.dtype) == ((8, 64), torch.float32)
    with pytest.raises(ValueError, match="cannot be changed in place"):
        layer.weight.data.mul_(2)
    layer.weight = nn.Parameter(torch.full((8, 64), 127.0))
    assert (layer(torch.ones(64)) == 127 * 64).all()
    with pytest.warns(tilefuse.FallbackWarning, match="expands it"):
        assert layer.weight.sum() == 127 * 512


def test_gradients_pass_through():
    layer, x = quantized(nn.Linear(64, 8)), randn(3, 64).requires_grad_()
    with torch.enable_grad():
        layer(x).sum().backward()
    assert_close(x.grad[0], layer.state_dict()["weight"].sum(0))


def test_compiling_keeps_the_kernels():
    model = quantized(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)), "w8a8")
    x = randn(3, 64)
    assert_same_bits(torch.compile(model, backend="eager")(x), model(x))


def test_the_head_and_kept_modules():
    model = quantized(tied_llama(), "w8a8", keep=["model.layers.0", "*.down_proj"])
    plain = {name for name, parameter in model.named_parameters() if parameter.ndim == 2}
    assert {name for name in plain if "layers.0" not in name} == {
        "model.embed_tokens.weight",
        "model.layers.1.mlp.down_proj.weight",
    }
    assert len(plain) == 9
    assert "w8a16" in tilefuse.report(quantized(tied_llama())).replaced["lm_head"]


def test_optimizing_again_changes_only_the_activations():
    model = quantized(llama(), "w4a16", group_size=32)
    assert_same_bits(
        quantized(model, "w4a8")(IDS).logits, quantized(llama(), "w4a8", group_size=32)(IDS).logits
    )
    for options in ({"scheme": "w8a8"}, {"group_size": 64}, {"group_size": None}):
        with pytest.raises(ValueError, match="is already w4a8 in groups of 32"):
            quantized(model, **options)


def test_a_token_out_of_range_is_an_index_error():
    with pytest.raises(IndexError, match="ids has 120; expected 0 to 119"):
        quantized(tied_llama())(torch.tensor([[120]]))


def test_nothing_to_quantize_is_said():
    with pytest.warns(UserWarning, match="no linear layer"):
        quantized(nn.Linear(4, 4).double())


@every_scheme
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_are_quantized_saved_and_restored(kind, scheme, tmp_path):
    ids = token_ids(2, 11)
    model = tilefuse.optimize(DECODERS[kind](), quantize=scheme, verbose=False)
    assert not any("experts" in name for name, _ in model.named_parameters())
    assert model.state_dict().keys() == DECODERS[kind]().state_dict().keys()
    logits = model(ids).logits
    tilefuse.save(model, tmp_path / "out")
    for clone in (
        tilefuse.load(tmp_path / "out", verbose=False),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_same_bits(clone(ids).logits, logits)
    if scheme.endswith("a16"):
        assert_close(logits, tilefuse.restore(model)(ids).logits, stages=2)
