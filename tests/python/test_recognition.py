"""A module is replaced for what it computes, whatever its family. A near miss is left, and why."""

import pytest
import torch
from transformers.models.llama import modeling_llama

import tilefuse
from support import assert_close
from tiny_models import decoder, llama, operators_of, padded_batch, pair, token_ids

pytestmark = pytest.mark.usefixtures("no_grad")
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "num_key_value_heads": 6,
    "first_k_dense_replace": 0,
}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}


def assert_same_logits(stock, model):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (m.generate(**padded_batch("left"), **options).logits for m in (model, stock))
    assert_close(torch.stack(found), torch.stack(expected), stages=3)


@pytest.mark.filterwarnings("error::tilefuse.FallbackWarning")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("phi3", {}),
        ("starcoder2", {"sliding_window": 5}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
        ("gemma3_text", {"head_dim": 16, "sliding_window": 5, "sliding_window_pattern": 2}),
        ("granite", {"embedding_multiplier": 3.0, "attention_multiplier": 0.2}),
        ("opt", {"ffn_dim": 50}),
    ],
)
def test_families_that_no_code_names_are_fused_whole(kind, options):
    stock, model = pair(decoder(kind), **options)
    assert operators_of(lambda: model(token_ids(1, 5))).count("qkv") == 2
    assert_same_logits(stock, model)


@pytest.mark.filterwarnings("error::tilefuse.FallbackWarning")
@pytest.mark.parametrize(
    ("kind", "options", "reason", "operator"),
    [
        ("granite", {"residual_multiplier": 0.5}, "each added to its input", "ffn"),
        ("olmo", {"clip_qkv": 1e4}, "it uses clamp", "ffn"),
        ("olmo2", {}, "queries, keys or values in a way of its own", "rms_norm"),
        ("phi3", {"partial_rotary_factor": 0.5}, "in a way of its own", "ffn"),
        ("gpt_neox", {}, "each added to its input", "ffn"),
        ("helium", {"head_dim": 12}, "it uses repeat_interleave", "ffn"),
        ("qwen2_moe", EXPERTS | {"num_experts": 4}, "it uses sigmoid", "moe"),
        ("deepseek_v3", EXPERTS | LATENT | GROUPS, "which no fused kernel does", "moe"),
    ],
)
def test_a_layer_that_differs_is_left_and_its_parts_are_replaced(kind, options, reason, operator):
    stock, model = pair(decoder(kind), **options)
    left = tilefuse.report(model).left
    assert reason in left[f"{model.base_model_prefix}.layers.0"]
    operators = operators_of(lambda: model(token_ids(1, 5)))
    assert (operators.count("qkv"), operators.count("attention")) == (0, 2)
    assert operator in operators
    assert_same_logits(stock, model)


def test_experts_that_differ_are_left():
    stock, model = pair(decoder("gpt_oss"), num_local_experts=4, head_dim=16)
    assert "it has experts with" in tilefuse.report(model).left["model.layers.0.mlp.experts"]
    assert_same_logits(stock, model)


def halves(x):
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def heads_interleaved(x, repeats):
    batch, heads, tokens, dim = x.shape
    return x[:, None].expand(batch, repeats, heads, tokens, dim).reshape(batch, -1, tokens, dim)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("rotate_half", lambda x: torch.cat((halves(x)[1], -halves(x)[0]), -1)),
        ("rotate_half", lambda x: torch.cat((-halves(x)[0], halves(x)[1]), -1)),
        (
            "rotate_half",
            lambda x: x if x.shape[2] > 3 else torch.cat((-halves(x)[1], halves(x)[0]), -1),
        ),
        ("apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k * 2)),
        ("repeat_kv", heads_interleaved),
    ],
)
def test_a_near_miss_in_the_code_is_noticed(monkeypatch, name, function):
    monkeypatch.setattr(modeling_llama, name, function)
    stock, model = pair(llama, attn_implementation="eager")
    assert "model.layers.0" in tilefuse.report(model).left
    assert_same_logits(stock, model)


class Noting(modeling_llama.LlamaMLP):
    def forward(self, x):
        self.inputs.append(type(x))
        return super().forward(x)


def test_a_users_own_code_sees_only_real_tensors():
    model = llama()
    mlp = model.model.layers[0].mlp
    mlp.__class__, mlp.inputs = Noting, []
    tilefuse.optimize(model, verbose=False)
    with pytest.warns(tilefuse.FallbackWarning, match="mlp is a test_recognition.Noting"):
        assert_close(model(token_ids(1, 5)).logits, llama()(token_ids(1, 5)).logits, stages=2)
    assert mlp.inputs == [torch.Tensor]
