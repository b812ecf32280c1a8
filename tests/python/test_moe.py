import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

import tilefuse
from support import (
    SCHEMES,
    assert_close,
    assert_same_bits,
    caches,
    dtypes,
    every_dtype,
    layouts,
    randn,
    values_of,
)
from tilefuse import _native


def block(x, gate_up, down):
    gate, up = (x.double() @ gate_up.double().T).chunk(2, -1)
    return (functional.silu(gate) * up) @ down.double().T


def expected_moe(x, ids, weights, gate_up, down):
    """Every expert on every token."""
    results = torch.stack([block(x, *pair) for pair in zip(gate_up, down, strict=True)], -2)
    return (results.take_along_dim(ids[..., None].long(), -2) * weights[..., None]).sum(-2)


def layer(tokens=37, experts=6, top_k=2, width=72, hidden=40, dtype=torch.float32):
    weights, ids = tilefuse.moe_route(randn(tokens, experts, dtype=dtype), top_k)
    return (
        randn(tokens, width, dtype=dtype),
        ids,
        weights,
        randn(experts, 2 * hidden, width, dtype=dtype, spread=0.12),
        randn(experts, width, hidden, dtype=dtype, spread=0.15),
    )


@given(st.data(), dtypes, layouts, caches)
def test_random_layers_match_float64(data, dtype, layout, sizes):
    _native.override_context(data.draw(st.sampled_from(_native.available_isas())), sizes)
    experts = data.draw(st.integers(1, 9))
    top_k, *counts = (data.draw(st.integers(0, most)) for most in (experts, 70, 90, 50))
    operands = layer(counts[0], experts, top_k, *counts[1:], dtype)
    assert_close(tilefuse.moe(*map(layout, operands)), expected_moe(*operands), stages=2)


@every_dtype
@pytest.mark.parametrize("form", ["packed", *SCHEMES])
def test_every_weight_format_gives_bits_that_depend_only_on_the_token(isa, dtype, form):
    x, ids, weights, *plain = layer(tokens=300, dtype=dtype)
    is_packed = form == "packed"
    stored = [tilefuse.pack(w) if is_packed else tilefuse.quantize(w, form) for w in plain]
    found = tilefuse.moe(x, ids, weights, *stored)
    expected = expected_moe(x, ids, weights, *(plain if is_packed else map(values_of, stored)))
    assert_close(found, expected, stages=2, limit=2e-2 if form.endswith("a8") else None)
    _native.override_context(isa, threads=3)
    for part in (slice(5, 6), slice(100, 120)):
        assert_same_bits(tilefuse.moe(x[part], ids[part], weights[part], *stored), found[part])


def test_one_expert_may_take_everything_and_the_others_are_never_read(isa):
    x, ids, weights, gate_up, down = layer(tokens=700)
    ids = torch.full_like(ids, 4, dtype=torch.int32)
    expected = expected_moe(x, ids, weights, gate_up, down)
    gate_up[:4] = down[5] = math.nan
    assert_close(tilefuse.moe(x, ids, weights, gate_up, down), expected, stages=2)


def test_a_shared_expert_a_residual_and_a_result_in_place(isa):
    x, ids, weights, gate_up, down = layer(tokens=36)
    x, ids, weights = (tensor.unflatten(0, (4, 9)) for tensor in (x, ids, weights))
    shared, gates = (randn(50, 72, spread=0.1), randn(72, 25, spread=0.2)), randn(4, 9)
    expected = expected_moe(x, ids, weights, gate_up, down) + gates[..., None] * block(x, *shared)
    expected += x
    tilefuse.moe(
        x, ids, weights, gate_up, down, shared=shared, shared_weights=gates, residual=x, out=x
    )
    assert_close(x, expected, stages=2)


def test_nan_in_a_token_stays_with_that_token(isa):
    x, *rest = layer()
    x[3, 5] = math.nan
    assert tilefuse.moe(x, *rest).isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_the_steps_give_what_the_fused_layer_gives(isa, convert):
    operands = layer()
    x, ids, weights, gate_up, down = map(convert, operands)
    rows, offsets, places = tilefuse.moe_permute(x, ids, 6)
    order = operands[1].flatten().argsort(stable=True)
    assert_same_bits(torch.as_tensor(rows), operands[0][order // 2])
    assert places.flatten().tolist() == order.argsort().tolist()
    assert offsets.tolist() == [0, *operands[1].flatten().bincount().cumsum(0).tolist()]
    hidden = tilefuse.grouped_linear(rows, gate_up, offsets, activation="swiglu")
    found = tilefuse.moe_combine(tilefuse.grouped_linear(hidden, down, offsets), places, weights)
    assert type(found) is type(x)
    assert_close(torch.as_tensor(found), expected_moe(*operands), stages=2)


def test_the_hook_sees_each_group_finished_and_the_next_not_begun():
    x, weight, bias = randn(9, 20), randn(4, 7, 20), randn(4, 7)
    out, seen = torch.full((9, 7), math.nan), []

    def on_group(group, rows):
        seen.append((group, rows.clone(), int(out.isnan().all(1).sum())))

    offsets = torch.tensor([0, 3, 3, 8, 9])
    tilefuse.grouped_linear(x, weight, offsets, bias, on_group=on_group, out=out)
    assert [(group, left) for group, _, left in seen] == [(0, 6), (1, 6), (2, 1), (3, 0)]
    for (group, rows, _), part in zip(seen, x.double().split([3, 0, 5, 1]), strict=True):
        assert_close(rows, part @ weight[group].double().T + bias[group])
    with pytest.raises(ZeroDivisionError):
        tilefuse.grouped_linear(x, weight, offsets, on_group=lambda group, rows: 1 / 0)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_routing_matches_pytorch(scoring, normalize):
    logits = randn(3, 50, 64, spread=2)
    scores = logits.double().softmax(-1) if scoring == "softmax" else logits.double().sigmoid()
    best, expected = scores.topk(8)
    weights, ids = tilefuse.moe_route(logits, 8, scoring=scoring, normalize=normalize)
    assert_same_bits(ids, expected)
    assert_close(weights, best / best.sum(-1, True) if normalize else best)


def test_groups_and_a_correction_bias_route_as_deepseek_does(no_grad):
    sizes = {"n_routed_experts": 32, "n_group": 8, "topk_group": 3, "num_experts_per_tok": 5}
    router = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=16, **sizes))
    router.weight.copy_(randn(32, 16, spread=0.3))
    bias = router.e_score_correction_bias.copy_(randn(32, spread=0.2))
    logits, *expected = router(randn(200, 16))
    found = tilefuse.moe_route(
        logits, 5, scoring="sigmoid", correction_bias=bias, groups=8, top_groups=3, scale=2.5
    )
    dense = [torch.zeros(200, 32).scatter(1, ids, weights) for weights, ids in (found, expected)]
    assert_close(*dense)


INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("logits", "ids", "weights"),
    [
        ([1, 1, 1, 1], [0, 1], [0.5, 0.5]),
        ([0, 2, 0, 2], [1, 3], [0.5, 0.5]),
        ([NAN, 1, NAN, 2], [3, 1], [NAN, NAN]),
        ([NAN, NAN, NAN, NAN], [0, 1], [NAN, NAN]),
        ([-INF, -INF, 3, -INF], [2, 0], [1, 0]),
        ([-INF, -INF, -INF, -INF], [0, 1], [0, 0]),
        ([0, INF, -2000, -1000], [1, 0], [1, 0]),
        ([0, -3000, -2000, -1000], [0, 3], [1, 0]),
    ],
)
def test_ties_and_non_finite_scores_give_distinct_ids_in_range(logits, ids, weights):
    found = tilefuse.moe_route(torch.tensor([logits], dtype=torch.float32), 2)
    assert found[1].tolist() == [ids]
    assert_same_bits(found[0], torch.tensor([weights], dtype=torch.float32))


def refusals():
    x, ids, weights, gate_up, down = layer(tokens=3)
    moe, route, grouped = tilefuse.moe, tilefuse.moe_route, tilefuse.grouped_linear
    six = torch.tensor([[0, 1], [2, 6], [3, 4]])
    yield "expert_ids has 6 for token 1; expected 0 to 5", moe, x, six, weights, gate_up, down
    yield "expert_ids has -1 for token 0", tilefuse.moe_permute, x, -six, 6
    yield "expert_ids is float32", moe, x, weights, ids, gate_up, down
    yield "expert_ids has shape [2, 2]", moe, x, ids[:2], weights, gate_up, down
    yield "weights has shape [3, 1]", moe, x, ids, weights[:, :1], gate_up, down
    yield "down has 5 experts; expected 6", moe, x, ids, weights, gate_up, down[:5]
    yield "down has shape [6, 72, 39]", moe, x, ids, weights, gate_up, down[..., :39]
    yield "gate_up has 79 outputs", moe, x, ids, weights, gate_up[:, :79], down[..., :39]
    yield "[experts, out, in]", moe, x, ids, weights, gate_up[0], down
    yield "top_k is 73; expected 0 to 72", route, x, 73
    yield "scoring is 'tanh'", lambda: route(x, 2, scoring="tanh")
    yield "groups is 7; expected a divisor", lambda: route(x, 2, groups=7, top_groups=1)
    yield "top_k is 10; expected at most 9", lambda: route(x, 10, groups=8, top_groups=1)
    yield "groups was given without top_groups", lambda: route(x, 2, groups=8)
    yield "experts is 1073741824", tilefuse.moe_permute, x, ids, 2**30
    yield "offsets[2] is 1; expected 2 to 3", grouped, x, gate_up[:2], torch.tensor([0, 2, 1])
    yield "offsets ends at 2; expected 3", grouped, x, gate_up[:2], torch.tensor([0, 1, 2])
    yield (
        "places has 6 for token 1; expected 0 to 5",
        tilefuse.moe_combine,
        down[:, 0],
        six,
        weights,
    )


@pytest.mark.parametrize("case", list(refusals()), ids=lambda case: case[0])
def test_bad_input_is_named(case):
    message, function, *operands = case
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        function(*operands)


def test_nothing_is_written_before_an_id_is_refused():
    x, ids, *rest = layer()
    ids[-1, -1], out = 6, torch.zeros_like(x)
    with pytest.raises(ValueError, match="moe: expert_ids has 6 for token 36"):
        tilefuse.moe(x, ids, *rest, out=out)
    assert not out.any()
