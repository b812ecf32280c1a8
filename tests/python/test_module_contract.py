"""An optimized model is still an ordinary module, and says when it leaves work to PyTorch."""

import copy
import gc
import io
import pickle
import weakref

import peft
import pytest
import torch

import tilefuse
from support import assert_close, assert_same_bits
from tiny_models import DECODERS, decoder, gpt2, llama, operators_of, token_ids

pytestmark = pytest.mark.usefixtures("no_grad")
every_family = pytest.mark.parametrize("family", DECODERS.values(), ids=DECODERS)
IDS = token_ids(2, 11)


def optimized(model):
    return tilefuse.optimize(model, verbose=False)


def fused_layers(model):
    return operators_of(lambda: model(IDS)).count("qkv")


@every_family
def test_parameters_stay_where_they_are_and_other_models_are_untouched(family, capsys):
    model, other = family(), family()
    before = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    assert tilefuse.optimize(tilefuse.optimize(model)) is model
    assert "(x2): one fused call" in capsys.readouterr().err
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == before
    assert (fused_layers(model), fused_layers(other)) == (2, 0)
    assert_same_bits(tilefuse.restore(model)(IDS).logits, other(IDS).logits)


@every_family
def test_copies_and_pickles_stay_optimized(family):
    model = optimized(family())
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for clone in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.load(file, weights_only=False),
    ):
        assert fused_layers(clone) == 2
        assert_same_bits(clone(IDS).logits, model(IDS).logits)


@every_family
def test_save_pretrained_gives_a_stock_checkpoint(family, tmp_path):
    model = optimized(family())
    model.save_pretrained(tmp_path)
    implementation = model.config._attn_implementation
    loaded = type(model).from_pretrained(tmp_path, attn_implementation=implementation)
    assert_same_bits(loaded(IDS).logits, family()(IDS).logits)


@every_family
@pytest.mark.parametrize("how", ["load", "assign", "data"])
def test_new_weights_take_effect(family, how):
    model, stock = optimized(family()), family()
    model(IDS)
    for parameter in stock.parameters():
        parameter.mul_(0.9)
    if how == "data":
        for parameter in model.parameters():
            parameter.data.mul_(0.9)
    else:
        model.load_state_dict(stock.state_dict(), assign=how == "assign")
    assert fused_layers(model) == 2
    assert_close(model(IDS).logits, stock(IDS).logits, stages=2)


def hooked():
    model = llama()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, out: out * 2)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (hooked, "up_proj has a hook"),
        (lambda: llama(hidden_act="mish"), "MishActivation, which has no kernel"),
        (lambda: llama().double(), "torch.float64"),
        (lambda: decoder("mixtral")(router_jitter_noise=0.1).train(), "noise is on"),
        (lambda: gpt2(add_cross_attention=True), "add_cross_attention"),
    ],
)
def test_what_the_kernels_lack_is_left_to_stock_and_reported(make, reason):
    model, stock = optimized(make()), make()
    assert reason in str(tilefuse.report(model))
    torch.manual_seed(1)
    with pytest.warns(tilefuse.FallbackWarning, match=reason):
        logits = model(IDS).logits
    torch.manual_seed(1)
    assert_close(logits, stock(IDS).logits, limit=2e-5)


def test_attention_weights_come_from_stock():
    model, stock = optimized(llama(attn_implementation="eager")), llama(attn_implementation="eager")
    with pytest.warns(tilefuse.FallbackWarning):
        weights = model(IDS, output_attentions=True).attentions
    assert_close(weights[1], stock(IDS, output_attentions=True).attentions[1], stages=2)


def test_a_compiler_sees_stock_operators():
    compiled = torch.compile(optimized(llama()), backend="eager", fullgraph=True)
    assert_close(compiled(IDS, use_cache=False).logits, llama()(IDS).logits)


@every_family
def test_a_change_of_type_after_the_first_call(family):
    model = optimized(family())
    model(IDS)
    assert fused_layers(model.to(torch.float16)) == 2
    assert_same_bits(model(IDS).logits, optimized(family().half())(IDS).logits)


def test_weights_that_stop_being_tied_are_told_apart():
    model, stock = llama(), llama()
    mlp = model.model.layers[0].mlp
    own, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight
    optimized(model)(IDS)
    mlp.up_proj.weight = own
    assert_close(model(IDS).logits, stock(IDS).logits, stages=2)


def test_a_replaced_weight_and_a_deleted_model_are_freed_at_once():
    model = optimized(llama())
    model.generate(IDS, max_new_tokens=3)
    mlp = model.model.layers[0].mlp
    old, kept = weakref.ref(mlp.up_proj.weight), weakref.ref(mlp.down_proj.weight)
    gc.disable()
    try:
        mlp.up_proj.weight = torch.nn.Parameter(mlp.up_proj.weight * 2)
        assert old() is None
        del model, mlp
        assert kept() is None
    finally:
        gc.enable()


def with_lora(model):
    torch.manual_seed(3)
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("before", [False, True])
def test_lora_adapters_apply_and_merging_them_fuses_the_layers_again(before):
    stock = with_lora(llama())
    model = optimized(with_lora(llama())) if before else with_lora(optimized(llama()))
    expected = stock(IDS).logits
    assert (expected - llama()(IDS).logits).abs().max() > 0.1
    with pytest.warns(tilefuse.FallbackWarning, match="_proj is a peft"):
        found = model(IDS).logits
    assert_close(found, expected, stages=2)
    with pytest.warns(tilefuse.FallbackWarning), model.disable_adapter():
        assert_close(model(IDS).logits, llama()(IDS).logits, stages=2)
    merged = model.merge_and_unload()
    assert fused_layers(merged) == 2
    assert_close(merged(IDS).logits, expected, stages=2)
