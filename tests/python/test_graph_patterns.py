"""Each pattern fires on what people write, and on nothing that only looks like it."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from graphs import Watched, check, fresh_compiler  # noqa: F401
from support import assert_close, every_dtype, randn

INF = math.inf
Q, K, V = (randn(2, 4, 9, 16, seed=seed) for seed in range(3))
KEEP = torch.ones(9, 9, dtype=torch.bool).tril()
BIAS = randn(4, 9, 9)
X, R, W, B = randn(2, 9, 32), randn(2, 9, 32, seed=1), randn(32, 32) / 6, randn(32)
U, GAIN = randn(32, 32, seed=2) / 6, randn(32, seed=3)


def cases(table):
    return pytest.mark.parametrize("function", table.values(), ids=table.keys())


def scores(q, k):
    return q @ k.transpose(-1, -2)


def repeated(heads):
    return heads[:, :2, None].expand(2, 2, 2, 9, 16).reshape(2, 4, 9, 16)


@cases(
    {
        "scale after": lambda q, k, v, keep, bias: (scores(q, k) / 4).softmax(-1) @ v,
        "scale before": lambda q, k, v, keep, bias: scores(q * 0.5, k * 0.5).softmax(-1) @ v,
        "no scale": lambda q, k, v, keep, bias: scores(q, k).softmax(3) @ v,
        "negative scale": lambda q, k, v, keep, bias: (scores(q, k) * -0.3).softmax(-1) @ v,
        "scale as a tensor": lambda q, k, v, keep, bias: (
            (scores(q, k) / torch.tensor(16.0).sqrt()).softmax(-1) @ v
        ),
        "masked_fill": lambda q, k, v, keep, bias: (
            (scores(q, k) / 4).masked_fill(~keep, -INF).softmax(-1) @ v
        ),
        "in place": lambda q, k, v, keep, bias: (
            scores(q, k).div_(4).masked_fill_(keep == 0, -1e9).softmax(-1) @ v
        ),
        "mask before scale": lambda q, k, v, keep, bias: (
            (scores(q, k).masked_fill(~keep, -1e20) / 4).softmax(-1) @ v
        ),
        "where": lambda q, k, v, keep, bias: (
            torch.where(keep, scores(q, k), torch.full([], -1e30)).softmax(-1) @ v
        ),
        "added mask": lambda q, k, v, keep, bias: (bias + scores(q, k) / 4).softmax(-1) @ v,
        "bias and mask": lambda q, k, v, keep, bias: (
            (scores(q, k) + bias).masked_fill(~keep, -INF).softmax(-1) @ v
        ),
        "einsum": lambda q, k, v, keep, bias: torch.einsum(
            "bhqk,bhkd->bqhd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v
        ),
        "one head": lambda q, k, v, keep, bias: scores(q[:, 0], k[:, 0]).softmax(-1) @ v[:, 0],
        "two axes": lambda q, k, v, keep, bias: scores(q[0, 0], k[0, 0]).softmax(-1) @ v[0, 0],
        "one query": lambda q, k, v, keep, bias: scores(q[:1, :, :1], k[:1]).softmax(-1) @ v[:1],
        "dropout in eval": lambda q, k, v, keep, bias: (
            F.dropout(scores(q, k).softmax(-1), 0.5, False) @ v
        ),
    }
)
def test_attention_by_hand(function):
    watched = check(function, Q, K, V, KEEP, BIAS)
    assert "attention" in watched.patterns
    assert not {"softmax", "matmul", "linear"} & {*watched.kernels}


@every_dtype
def test_attention_with_its_softmax_in_float32(dtype, isa):
    def attend(q, k, v):
        return F.softmax(scores(q, k) * 0.25, -1, dtype=torch.float32).to(q.dtype) @ v

    assert check(attend, *(t.to(dtype) for t in (Q, K, V))).kernels == ["attention"]


@cases(
    {
        "expand": lambda q, k, v: scores(q, repeated(k)).softmax(-1) @ repeated(v),
        "interleave": lambda q, k, v: F.scaled_dot_product_attention(
            q, *(t[:, :2].repeat_interleave(2, 1) for t in (k, v)), is_causal=True
        ),
    }
)
def test_repeated_key_heads_are_not_copied(function):
    watched = check(function, Q, K, V)
    assert (watched.kernels, "repeated key heads" in watched.patterns) == (["attention"], True)


def test_heads_that_repeat_in_turn_are_not_shared():
    def attend(q, k, v):
        k, v = (t[:, None, :2].expand(2, 2, 2, 9, 16).flatten(1, 2) for t in (k, v))
        return scores(q, k).softmax(-1) @ v

    assert "repeated key heads" not in check(attend, Q, K, V).patterns


@cases(
    {
        "another axis": lambda q, k, v, keep, bias: scores(q, k).softmax(-2) @ v,
        "turned weights": lambda q, k, v, keep, bias: scores(q, k).softmax(-1).mT @ v,
        "turned scores": lambda q, k, v, keep, bias: scores(q, k).mT.softmax(-1) @ v,
        "mild mask": lambda q, k, v, keep, bias: (
            scores(q, k).masked_fill(~keep, -5).softmax(-1) @ v
        ),
        "scaled bias": lambda q, k, v, keep, bias: ((scores(q, k) + bias) / 4).softmax(-1) @ v,
        "mask turned by the scale": lambda q, k, v, keep, bias: (
            (scores(q, k).masked_fill(~keep, -1e9) * -1).softmax(-1) @ v
        ),
        "scale for each head": lambda q, k, v, keep, bias: (
            (scores(q, k) * bias[:, :1, :1]).softmax(-1) @ v
        ),
        "mask that broadcasts": lambda q, k, v, keep, bias: (
            (scores(q[:, :1], k[:, :1]) + bias).softmax(-1) @ v
        ),
        "reshaped scores": lambda q, k, v, keep, bias: (
            scores(q, k).view(2, 4, 27, 3).softmax(-1).view(2, 4, 9, 9) @ v
        ),
        "weights returned": lambda q, k, v, keep, bias: ((p := scores(q, k).softmax(-1)) @ v, p),
        "scores returned": lambda q, k, v, keep, bias: ((s := scores(q, k)).softmax(-1) @ v, s[0]),
    }
)
def test_near_misses_of_attention(function):
    assert "attention" not in check(function, Q, K, V, KEEP, BIAS).kernels


@pytest.mark.parametrize("fill", [-INF, -1e9, torch.finfo(torch.float32).min])
def test_a_query_that_sees_no_key_gives_what_the_code_would(fill):
    keep = KEEP.clone()
    keep[3] = False
    watched = check(
        lambda q, k, v, keep: scores(q, k).masked_fill(~keep, fill).softmax(-1) @ v, Q, K, V, keep
    )
    assert "attention" in watched.patterns
    check(F.scaled_dot_product_attention, Q, K, V, keep)


@pytest.mark.parametrize("queries", [4, 9])
@pytest.mark.parametrize("keys", [4, 9])
def test_pytorchs_causal_flag_aligns_to_the_first_key(queries, keys):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.4)

    check(attend, Q[:, :, :queries], K[:, :, :keys], V[:, :, :keys])


def mean(x):
    return x.mean(-1, keepdim=True)


@cases(
    {
        "rms": lambda x, w, b: x * torch.rsqrt(mean(x.pow(2)) + 0.1) * w,
        "rms by division": lambda x, w, b: w * (x / (mean(x * x) + 0.1).sqrt()),
        "rms, weight first": lambda x, w, b: w * x * (mean(x**2) + 0.1) ** -0.5,
        "rms in float32": lambda x, w, b: (
            (x.float() * torch.rsqrt(mean(x.float() ** 2) + 0.1)).type_as(x) * w
        ),
        "PyTorch's rms": lambda x, w, b: F.rms_norm(x, (32,), w, 0.1),
        "layer": lambda x, w, b: (
            w * (x - mean(x)) / torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + 0.1) + b
        ),
        "layer by squares": lambda x, w, b: (
            (x - mean(x)) / torch.sqrt(mean((x - mean(x)) ** 2) + 0.1) * w + b
        ),
        "PyTorch's layer": lambda x, w, b: F.layer_norm(x, (32,), eps=0.1) * w + b,
    }
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_spelled_out(function, dtype):
    assert check(function, X.to(dtype), GAIN.to(dtype), B.to(dtype)).kernels == ["norm"]


@cases(
    {
        "another axis": lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1),
        "another power": lambda x: x * torch.rsqrt(mean(x.pow(4)) + 0.1),
        "another root": lambda x: x * (mean(x.pow(2)) + 0.1) ** -0.4,
        "eps outside": lambda x: x / (mean(x.pow(2)).sqrt() + 0.1),
        "negative eps": lambda x: x * torch.rsqrt(mean(x.pow(2)) - 0.1),
        "another x": lambda x: x.flip(0) * torch.rsqrt(mean(x.pow(2)) + 0.1),
        "another broadcast": lambda x: x[0, :, :9] * torch.rsqrt(x[0, :, :9].pow(2).mean(-1) + 0.1),
        "unbiased": lambda x: (x - mean(x)) / torch.sqrt(x.var(-1, keepdim=True) + 0.1),
    }
)
def test_near_misses_of_norms(function):
    assert "norm" not in check(lambda x, w: function(x @ w), X, W).kernels


def test_a_sum_that_feeds_a_norm_is_still_returned():
    watched = check(lambda x, r, w: (F.layer_norm(total := x + r, (32,), w), total), X, R, GAIN)
    assert watched.kernels == ["add_norm"]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_add_dropout_and_norm(requires_grad):
    def block(x, r, w):
        total = F.dropout(x, 0.25) + r
        return F.layer_norm(total, (32,), w), total

    x, r = randn(64, 32).abs().add(1).requires_grad_(requires_grad), randn(64, 32, seed=1)
    watched = Watched(block)
    normed, total = watched.run(x, r, GAIN)
    assert watched.patterns == {"add + dropout + norm"}
    kept = total != r
    assert 0.7 < kept.float().mean() < 0.8
    assert_close(total.detach(), (x.detach() * kept / 0.75 + r))
    assert_close(normed.detach(), F.layer_norm(total.detach().double(), (32,), GAIN.double()))
    assert not torch.equal(watched.run(x, r, GAIN)[1], total)
    if requires_grad:
        assert_close(torch.autograd.grad(total.sum(), x)[0], kept / 0.75)


def by_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos[:, :8] - b * sin[:, :8], b * cos[:, :8] + a * sin[:, :8]], -1)


def interleaved(x, cos, sin):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[:, :8], sin[:, :8]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


@cases(
    {
        "whole tables": lambda x, cos, sin: (
            x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin
        ),
        "half tables": by_halves,
        "interleaved": interleaved,
    }
)
def test_rotary_embeddings(function):
    assert check(function, Q, randn(9, 16), randn(9, 16, seed=1)).kernels == ["rope"]


@cases(
    {
        "the other way": lambda x, cos, sin: (
            x * cos + torch.cat([x[..., 8:], -x[..., :8]], -1) * sin
        ),
        "unequal parts": lambda x, cos, sin: (
            x * cos + torch.cat([-x[..., 6:], x[..., :6]], -1) * sin
        ),
        "not swapped": lambda x, cos, sin: x * cos + torch.cat([-x[..., :8], x[..., 8:]], -1) * sin,
        "another axis": lambda x, cos, sin: x * cos + torch.cat([-x[:, 2:], x[:, :2]], 1) * sin,
    }
)
def test_near_misses_of_rotations(function):
    watched = check(
        lambda x, *tables: function(x @ tables[0].T @ tables[1], *tables),
        Q,
        randn(9, 16),
        randn(9, 16, seed=1),
    )
    assert "rope" not in watched.kernels


def new_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3))))


def swiglu(both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


PRODUCTS = {
    "product + residual": lambda x, r, w, u, b: torch.relu(F.linear(x, w, b) * 0.5 + r),
    "product + bias": lambda x, r, w, u, b: b + x @ w,
    "product + scale": lambda x, r, w, u, b: r + F.linear(x, w) * b,
    "gelu_tanh": lambda x, r, w, u, b: new_gelu(F.linear(x, w, b)),
    "silu": lambda x, r, w, u, b: (y := x @ w) * y.sigmoid(),
    "gate and up": lambda x, r, w, u, b: swiglu(F.linear(x, w, b)),
    "sibling products": lambda x, r, w, u, b: (F.linear(x, w), F.linear(x, u, b), x @ w),
    "feed-forward block": lambda x, r, w, u, b: r + F.linear(F.gelu(F.linear(x, w, b)), u, b),
    "norm + product": lambda x, r, w, u, b: F.linear(F.rms_norm(x, (32,), b, 0.1), w),
    "concatenation + product": lambda x, r, w, u, b: F.linear(
        torch.cat([x[..., :5], r[..., 5:]], -1), w
    ),
    "product + reshape": lambda x, r, w, u, b: (
        F.linear(x, w).view(2, 9, 4, 8).transpose(1, 2).contiguous()
    ),
}


@pytest.mark.parametrize("pattern", PRODUCTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products(pattern, dtype):
    watched = check(PRODUCTS[pattern], *(t.to(dtype) for t in (X, R, W, U, B)))
    assert pattern in watched.patterns
    assert len(watched.kernels) == 1


@cases(
    {
        "residual after the activation": lambda x, r, w: F.gelu(x @ w) + r,
        "scale for each row": lambda x, r, w: (x @ w) * r[..., :1],
        "sum that broadcasts": lambda x, r, w: x[:1] @ w + r,
        "product returned": lambda x, r, w: (F.gelu(y := x @ w), y),
        "another constant": lambda x, r, w: (
            0.5 * (y := x @ w) * (1 + torch.tanh(0.8 * (y + 0.044715 * y**3)))
        ),
        "joined along rows": lambda x, r, w: torch.cat([x, r], 1) @ w,
    }
)
def test_near_misses_of_products(function):
    assert len(check(function, X, R, W).kernels) > 1


def test_convolution_batch_norm_and_activation():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    model(randn(4, 3, 9, 9) * 3 + 1)
    watched = check(model.eval(), randn(2, 3, 11, 9), dynamic=True)
    assert watched.patterns == {"convolution + batch norm", "convolution + activation"}
    x = randn(3, 3, 20, 14)
    with torch.no_grad():
        assert_close(watched.run(x), model(x), 4)
    assert len(watched.graphs) == 1


@pytest.mark.parametrize(("low", "fuses"), [(-128, True), (-8, False)])
def test_quantize_product_and_dequantize(low, fuses):
    def layer(x, codes, scales):
        rounded = (x * 32).round().clamp(low, 127).to(torch.int8).to(x.dtype) / 32
        return F.linear(rounded, codes.to(x.dtype) * scales[:, None])

    codes = torch.randint(-128, 128, (24, 32), dtype=torch.int8)
    watched = check(layer, X * 2, codes, 2.0 ** -torch.arange(24).remainder(5))
    assert ("quantize + product + dequantize" in watched.patterns) == fuses
