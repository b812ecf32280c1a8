"""The gradients of everything but attention."""

import functools
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import tilefuse
from gradients import assert_same_gradients, gradients_of
from support import (
    SCHEMES,
    assert_close,
    assert_same_bits,
    caches,
    dtypes,
    every_dtype,
    every_layout,
    layouts,
    randn,
    values_of,
)
from tilefuse import _native

PLAIN = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def gated(x, name="silu"):
    first, second = x.chunk(2, -1)
    return PLAIN[name](first) * second


ACTIVATIONS = PLAIN | {"swiglu": gated, "geglu": functools.partial(gated, name="gelu")}


def tensors(dtype, *shapes):
    """A tensor of two axes or more is scaled as a weight is, unless it is the first."""
    return [
        randn(*shape, dtype=dtype, seed=i, spread=shape[-1] ** -0.5 if i and shape[1:] else 1)
        for i, shape in enumerate(shapes)
    ]


def rms_norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def layer_norm(x, weight, bias=None):
    return functional.layer_norm(x, weight.shape, weight, bias)


def rope(x, positions, inv_freq, interleaved=False):
    pairs, angles = len(inv_freq), (positions[..., None] * inv_freq.double())[..., None, :]
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    one, other = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = [one * angles.cos() - other * angles.sin(), other * angles.cos() + one * angles.sin()]
    return torch.cat([torch.stack(turned, axis).flatten(-2), x[..., 2 * pairs :]], -1)


@every_dtype
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_linear_with_each_activation(isa, dtype, name):
    assert_same_gradients(
        lambda x, w, b, r: tilefuse.linear(x, w, b, activation=name, residual=r),
        lambda x, w, b, r: ACTIVATIONS[name](x @ w.T + b + r),
        *tensors(dtype, (3, 23, 70), (90, 70), (90,), (3, 23, 90)),
    )


@given(dtypes, caches, layouts, st.integers(0, 140), st.integers(0, 140), st.integers(0, 140))
def test_linear_of_any_shape(dtype, sizes, layout, rows, inputs, outputs):
    _native.override_context(caches=sizes)
    shapes = ((rows, inputs), (outputs, inputs), (outputs,))
    given_tensors = [layout(randn(*shape, dtype=dtype, seed=i)) for i, shape in enumerate(shapes)]
    assert_same_gradients(tilefuse.linear, functional.linear, *given_tensors)


@every_dtype
def test_linear_with_every_other_step(isa, dtype):
    def ours(a, b, w, bias, scale, residual, gain, shift):
        norm = tilefuse.LayerNorm(gain, shift)
        return tilefuse.linear([a, b], w, bias, scale=scale, residual=residual, norm=norm, heads=4)

    def plain(a, b, w, bias, scale, residual, gain, shift):
        rows = (layer_norm(torch.cat([a, b], -1), gain, shift) @ w.T + bias) * scale + residual
        return rows.unflatten(-1, (4, 12)).transpose(1, 2)

    shapes = [(2, 19, 30), (2, 19, 20), (48, 50), (48,), (48,), (2, 19, 48), (50,), (50,)]
    assert_same_gradients(ours, plain, *tensors(dtype, *shapes))


def test_a_weight_wider_than_x_gets_a_gradient_of_its_own_precision():
    x, weight = randn(40, 30, dtype=torch.bfloat16), randn(20, 30)
    _, (_, found), (d_out,) = gradients_of(tilefuse.linear, (x, weight))
    assert_close(found, d_out.double().T @ x.double())


@pytest.mark.parametrize("name", PLAIN)
def test_activations_of_large_inputs_have_the_slope_of_their_limit(isa, name):
    x = torch.tensor([[-math.inf, -3e38, -1e4, -90, 90, 1e4, 3e38, math.inf]])
    zeros = torch.zeros(1, 1), torch.zeros(8, 1)

    def activated(residual):
        return tilefuse.linear(*zeros, residual=residual, activation=name)

    (slopes,) = gradients_of(activated, [x], [torch.ones(1, 8)])[1]
    assert_close(slopes, (x > 0).float() if name else torch.ones(1, 8))


@every_dtype
@pytest.mark.parametrize("has_gate", [False, True])
def test_ffn(isa, dtype, has_gate):
    def ours(x, up, down, gate, up_bias, down_bias, gain):
        steps = {"up_bias": up_bias, "down_bias": down_bias, "norm": tilefuse.RmsNorm(gain)}
        return tilefuse.ffn(x, up, down, gate=gate if has_gate else None, residual=x, **steps)

    def plain(x, up, down, gate, up_bias, down_bias, gain):
        rows = rms_norm(x, gain)
        hidden = rows @ up.T + up_bias
        hidden = functional.silu(rows @ gate.T) * hidden if has_gate else functional.silu(hidden)
        return hidden @ down.T + down_bias + x

    shapes = [(45, 40), (100, 40), (40, 100), (100, 40), (100,), (40,), (40,)]
    assert_same_gradients(ours, plain, *tensors(dtype, *shapes))


@every_dtype
@pytest.mark.parametrize("is_joined", [False, True])
def test_qkv(dtype, is_joined):
    positions, inv_freq = torch.arange(38).view(2, 19), 0.5 ** torch.arange(4.0)

    def ours(x, weight, bias):
        parts = (
            (weight, bias) if is_joined else (weight.split([48, 24, 24]), bias.split([48, 24, 24]))
        )
        return tilefuse.qkv(x, *parts, heads=4, kv_heads=2, inv_freq=inv_freq, positions=positions)

    def plain(x, weight, bias):
        q, k, v = (x @ weight.T + bias).unflatten(-1, (8, 12)).split([4, 2, 2], 2)
        q, k = (rope(part, positions, inv_freq) for part in (q, k))
        return [part.transpose(1, 2) for part in (q, k, v)]

    assert_same_gradients(ours, plain, *tensors(dtype, (2, 19, 40), (96, 40), (96,)))


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_a_frozen_weight_passes_a_gradient_to_its_input(isa, scheme):
    x, plain = tensors(torch.float32, (9, 300), (50, 300))
    leaf = x.requires_grad_()
    weight = tilefuse.quantize(plain, scheme) if scheme else tilefuse.pack(plain)
    out, values = tilefuse.linear(leaf, weight), values_of(weight)
    del weight  # The graph keeps it.
    out.backward(randn(9, 50))
    assert_close(leaf.grad, randn(9, 50).double() @ values.double())


@every_dtype
@pytest.mark.parametrize("rows", [0, 5, 700])
def test_norms(isa, dtype, rows):
    x, residual = randn(rows, 100, dtype=dtype), randn(rows, 100, dtype=dtype, seed=1)
    weight, bias = tensors(dtype, (100,), (100,))
    assert_same_gradients(tilefuse.rms_norm, rms_norm, x, weight)
    assert_same_gradients(tilefuse.layer_norm, layer_norm, x, weight, bias)
    assert_same_gradients(
        tilefuse.add_rms_norm, lambda x, r, w: (rms_norm(x + r, w), x + r), x, residual, weight
    )
    assert_same_gradients(
        lambda *given: tilefuse.add_layer_norm(*given)[1],
        lambda x, r, w: x + r,
        x,
        residual,
        weight,
    )


def test_the_norm_replays_its_dropout(isa):
    def dropping(*given):
        torch.manual_seed(2)
        return tilefuse.add_layer_norm(*given, dropout_p=0.4)

    x, residual, weight, bias = tensors(torch.float32, (30, 100), (30, 100), (100,), (100,))
    factors = dropping(torch.ones_like(x), torch.zeros_like(x), weight)[1].double()

    def plain(x, residual, weight, bias):
        return layer_norm(x * factors + residual, weight, bias), x * factors + residual

    assert_same_gradients(dropping, plain, x, residual, weight, bias)


def test_norms_of_large_values_lose_nothing(isa):
    close = torch.tensor([[40000.0, 40001, 40002, 40003]])
    assert_same_gradients(tilefuse.layer_norm, layer_norm, close, randn(4))
    large = (randn(3, 64) * 300).half()
    assert_same_gradients(tilefuse.rms_norm, rms_norm, large, randn(64).half() * 300)


def test_a_long_sum_of_equal_gradients_does_not_stall(isa):
    x, weight = torch.ones(300_000, 2), torch.ones(2)
    found = gradients_of(tilefuse.rms_norm, (x, weight), [torch.full_like(x, 0.1)])[1][1]
    assert_close(found, torch.full((2,), 30_000.0))


@every_layout
def test_layouts_and_threads_give_the_same_bits(layout):
    def block(x, gain, weight):
        return tilefuse.linear(tilefuse.layer_norm(x, gain), weight.contiguous(), activation="gelu")

    given_tensors = tensors(torch.float32, (300, 200), (200,), (150, 200))
    _native.override_context(threads=1)
    _, expected, d_outs = gradients_of(block, given_tensors)
    _native.override_context(threads=5)
    found = gradients_of(block, map(layout, given_tensors), list(map(layout, d_outs)))[1]
    assert_same_bits(found, expected)


@every_dtype
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_and_its_frequencies(isa, dtype, interleaved):
    positions = torch.tensor([0, 1, 256, 257, 131071, -3], dtype=torch.int32)
    assert_same_gradients(
        lambda x, inv_freq: tilefuse.rope(x, positions, inv_freq, interleaved=interleaved),
        lambda x, inv_freq: rope(x, positions, inv_freq, interleaved),
        randn(6, 3, 70, dtype=dtype),
        0.8 ** torch.arange(33.0),
    )


@every_dtype
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((2, 6, 50), (8, 6, 3)), {"stride": 2, "padding": 1}),
        (((2, 6, 50), (8, 3, 4)), {"padding": "same", "groups": 2}),
        (((2, 4, 13, 11), (8, 4, 2, 3)), {"padding": "same", "dilation": (3, 2)}),
        (((0, 4, 9, 9), (8, 4, 3, 3)), {"padding": "valid"}),
    ],
)
def test_conv_with_a_batch_norm(dtype, shapes, options):
    mean, variance = randn(8), randn(8).abs() + 1

    def ours(x, weight, bias, gain, shift):
        norm = tilefuse.BatchNorm(mean, variance, gain, shift)
        return tilefuse.conv(x, weight, bias, batch_norm=norm, activation="gelu", **options)

    def plain(x, weight, bias, gain, shift):
        sums = (functional.conv1d if x.ndim == 3 else functional.conv2d)(x, weight, bias, **options)
        return functional.gelu(
            functional.batch_norm(sums, mean.double(), variance.double(), gain, shift)
        )

    assert_same_gradients(ours, plain, *tensors(dtype, *shapes, (8,), (8,), (8,)))


@pytest.mark.parametrize(
    ("scoring", "normalize"), list(itertools.product(["softmax", "sigmoid"], [False, True]))
)
def test_the_router(scoring, normalize):
    options = {
        "scoring": scoring,
        "normalize": normalize,
        "scale": 2.5,
        "correction_bias": randn(8),
    }
    logits = randn(3, 11, 8)
    ids = tilefuse.moe_route(logits, 3, **options)[1]

    def plain(logits):
        shares = (logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()).gather(-1, ids)
        return 2.5 * shares / (shares.sum(-1, True) if normalize else 1)

    assert_same_gradients(lambda x: tilefuse.moe_route(x, 3, **options)[0], plain, logits)


def plain_experts(x, ids, shares, gate_up, down):
    hidden = gated((gate_up[ids] @ x[..., None, :, None])[..., 0])
    return ((down[ids] @ hidden[..., None])[..., 0] * shares[..., None]).sum(-2)


@every_dtype
@pytest.mark.parametrize("tokens", [0, 21])
def test_the_expert_layer_with_an_idle_and_a_shared_expert(isa, dtype, tokens):
    ids = randn(2, tokens, 4).argsort(-1)[..., :2]

    def ours(x, shares, gate_up, down, always_up, always_down, gates):
        shared = {"shared": (always_up, always_down), "shared_weights": gates}
        return tilefuse.moe(x, ids, shares, gate_up, down, residual=x, **shared)

    def plain(x, shares, gate_up, down, always_up, always_down, gates):
        always = gated(x @ always_up.T) @ always_down.T * gates[..., None]
        return plain_experts(x, ids, shares, gate_up, down) + always + x

    shapes = [(2, tokens, 30), (2, tokens, 2), (5, 48, 30), (5, 30, 24), (20, 30), (30, 10)]
    given_tensors = [*tensors(dtype, *shapes), randn(2, tokens, dtype=dtype)]
    assert_same_gradients(ours, plain, *given_tensors)
    assert not gradients_of(ours, given_tensors)[1][2][4].any()


def test_quantized_experts_pass_gradients_to_the_input_and_the_router():
    x, router, *plain = tensors(torch.float32, (17, 64), (5, 64), (5, 64, 64), (5, 64, 32))
    matrices = [tilefuse.quantize(weight, "w4a16", group_size=32) for weight in plain]
    ids = tilefuse.moe_route(x @ router.T, 2)[1]

    def ours(x, router):
        shares, chosen = tilefuse.moe_route(tilefuse.linear(x, router), 2)
        return tilefuse.moe(x, chosen, shares, *matrices)

    def right(x, router):
        shares = (x @ router.T).gather(1, ids).softmax(1)
        return plain_experts(x, ids, shares, *(values_of(weight).double() for weight in matrices))

    assert_same_gradients(ours, right, x, router)


def test_grouped_linear_with_its_bias_and_its_hook():
    offsets, groups, seen = torch.tensor([0, 9, 9, 40]), torch.tensor([0] * 9 + [2] * 31), []

    def ours(x, weight, bias):
        options = {"activation": "geglu", "on_group": lambda g, rows: seen.append((g, len(rows)))}
        return tilefuse.grouped_linear(x, weight, offsets, bias, **options)

    assert_same_gradients(
        ours,
        lambda x, w, b: gated((w[groups] @ x[..., None])[..., 0] + b[groups], "gelu"),
        *tensors(torch.float32, (40, 30), (3, 20, 30), (3, 20)),
    )
    assert seen == [(0, 9), (1, 0), (2, 31)]


def test_combining_rows_that_repeat_or_are_left_out():
    places = torch.tensor([[0, 0], [4, 0], [2, 4]], dtype=torch.int32)
    assert_same_gradients(
        lambda rows, shares: tilefuse.moe_combine(rows, places, shares),
        lambda rows, shares: (rows[places] * shares[..., None]).sum(1),
        *tensors(torch.float32, (6, 20), (3, 2)),
    )


def test_out_takes_part_in_the_graph():
    def into(x, weight):
        out = torch.full((5, 8), math.nan)
        assert tilefuse.linear(x, weight, out=out) is out
        return out

    assert_same_gradients(into, functional.linear, *tensors(torch.float32, (5, 7), (8, 7)))


def second_order(function):
    def penalty(*leaves):
        slopes = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
        return sum(slope.square().sum() for slope in slopes)

    return penalty


def test_second_derivatives_of_products_norms_and_activations():
    def ours(x, weight, gain, shift):
        normed, total = tilefuse.add_layer_norm(x, x * x, gain, shift)
        return tilefuse.linear(
            normed + total, weight, activation="swiglu", norm=tilefuse.RmsNorm(gain)
        )

    def plain(x, weight, gain, shift):
        total = x + x * x
        return gated(rms_norm(layer_norm(total, gain, shift) + total, gain) @ weight.T)

    given_tensors = tensors(torch.float32, (9, 20), (12, 20), (20,), (20,))
    assert_same_gradients(second_order(ours), second_order(plain), *given_tensors, limit=1e-4)


@pytest.mark.parametrize("name", ["attention", "grouped_linear"])
def test_a_second_derivative_that_is_missing_is_an_error(name):
    function = {
        "attention": lambda x: tilefuse.attention(x[None], x[None], x[None]),
        "grouped_linear": lambda x: tilefuse.grouped_linear(x[0], x[1:], torch.tensor([0, 5])),
    }[name]
    with pytest.raises(NotImplementedError, match=f"{name}: it has no second derivative"):
        gradients_of(second_order(function), [randn(2, 5, 8)])
