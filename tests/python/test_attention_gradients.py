import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import batches
import tilefuse
from attention_reference import reference
from gradients import assert_same_gradients, gradients_of
from support import (
    TINY_CACHES,
    assert_close,
    assert_same_bits,
    caches,
    dtypes,
    every_dtype,
    every_layout,
    randn,
)
from tilefuse import _native, compat

attention = functools.partial(tilefuse.attention, return_lse=True)


def operands(queries=37, keys=70, dim=24, dtype=torch.float32, batch=2, heads=(4, 2)):
    return (
        randn(batch, heads[0], queries, dim, dtype=dtype, seed=1),
        randn(batch, heads[1], keys, dim, dtype=dtype, seed=2),
        randn(batch, heads[1], keys, dim + 3, dtype=dtype, seed=3),
    )


def check(tensors, **options):
    assert_same_gradients(
        functools.partial(attention, **options), functools.partial(reference, **options), *tensors
    )


OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window": (9, 2), "scale": -0.3},
    "softcap": {"softcap": 1.5, "causal": True},
    "boolean mask": {"mask": randn(2, 1, 37, 70) > 0},
    "picked keys": {"key_indices": randn(2, 37, 70).argsort(-1)[..., :9].sort(-1).values},
    "tiles": {"causal": True, "tiles": (5, 7)},
}


@every_dtype
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(isa, dtype, name):
    options = OPTIONS[name]
    plain = {key: value for key, value in options.items() if key != "tiles"}
    ours, right = functools.partial(attention, **options), functools.partial(reference, **plain)
    assert_same_gradients(ours, right, *operands(dtype=dtype))


@given(
    dtype=dtypes,
    sizes=caches,
    queries=st.integers(1, 150),
    keys=st.integers(4, 200),  # With fewer, the rounding of a 16-bit result can decide.
    dim=st.sampled_from([7, 16, 64, 80]),
    heads=st.sampled_from([(1, 1), (4, 2), (7, 1)]),
    causal=st.booleans(),
    left=st.none() | st.integers(1, 50),
    softcap=st.sampled_from([None, 3.0]),
)
def test_any_shape(dtype, sizes, queries, keys, dim, heads, causal, left, softcap):
    _native.override_context(caches=sizes)
    tensors = operands(queries, keys, dim, dtype, 1, heads)
    check(tensors, causal=causal, window=(left, None), softcap=softcap)


def test_a_long_sequence_matches_pytorch(isa):
    q, k, _ = operands(1100, 1100, 64, batch=1)
    ours = gradients_of(functools.partial(tilefuse.attention, causal=True), (q, k, k + 1))[1]
    stock = functools.partial(
        functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True
    )
    for found, expected in zip(ours, gradients_of(stock, (q, k, k + 1))[1], strict=True):
        assert_close(found, expected, stages=2)


@pytest.mark.parametrize("sizes", [None, TINY_CACHES])
@pytest.mark.parametrize(
    "shape", [(2, 4, 70, 70), (70, 70), (2, 1, 1, 70), (4, 70, 70), (2, 4, 70, 1), (70,)]
)
def test_a_mask_slopes_and_sinks_have_gradients(isa, shape, sizes):
    _native.override_context(isa, sizes)

    def with_extras(function):
        def call(q, k, v, mask, slopes, sinks):
            return function(q, k, v, mask=mask, alibi_slopes=slopes, sinks=sinks, softcap=4.0)

        return call

    extras = (randn(*shape), randn(4).abs() / 20, randn(4, seed=9))
    assert_same_gradients(with_extras(attention), with_extras(reference), *operands(70), *extras)


def test_the_lse_alone_has_a_gradient():
    assert_same_gradients(lambda *t: attention(*t)[1], lambda *t: reference(*t)[1], *operands())


@pytest.mark.parametrize("hidden", [False, -math.inf])
@every_dtype
def test_rows_that_see_nothing_pass_on_zeros(isa, hidden, dtype):
    mask = torch.ones(37, 70, dtype=torch.bool) if hidden is False else randn(37, 70)
    mask[3] = mask[:, 5] = hidden
    q, k, v = operands(dtype=dtype)
    check((q, k, v), mask=mask)
    clean = gradients_of(functools.partial(attention, mask=mask), (q, k, v))[1]
    q[:, :, 3] = k[:, :, 5] = v[:, :, 5] = math.nan
    dq, dk, dv = gradients_of(functools.partial(attention, mask=mask), (q, k, v))[1]
    assert not any(part.any() for part in (dq[:, :, 3], dk[:, :, 5], dv[:, :, 5]))
    assert_same_bits([dq, dk, dv], list(clean))


def test_more_causal_queries_than_keys(isa):
    check(operands(5, 2), causal=True)


def test_a_row_under_the_lowest_finite_mask_spreads_its_gradient_evenly(isa):
    mask = torch.zeros(37, 70).index_fill(0, torch.tensor([4]), torch.finfo(torch.float32).min)
    d_out = torch.zeros(2, 4, 37, 27).index_fill(2, torch.tensor([4]), 1)
    attend = functools.partial(tilefuse.attention, mask=mask)
    *others, dv = gradients_of(attend, operands(), [d_out])[1]
    assert_close(dv, torch.full_like(dv, 2 / 70))
    assert all(gradient.isfinite().all() for gradient in others)


@every_dtype
def test_nan_in_a_live_value_reaches_the_gradients(isa, dtype):
    q, k, v = operands(dtype=dtype)
    v[0, 0, 69, 0] = math.nan
    dq = gradients_of(functools.partial(attention, causal=True), (q, k, v))[1][0]
    assert dq[0, :2, -1].isnan().all()
    assert dq[0, :, :-1].isfinite().all()


@pytest.mark.parametrize("sizes", [(0, 9), (9, 0), (0, 0)])
def test_empty_sequences_have_gradients_of_zero(sizes):
    for batch in (0, 2):
        found = gradients_of(attention, operands(*sizes, batch=batch))[1]
        assert not any(gradient.any() for gradient in found)


@every_dtype
@pytest.mark.parametrize("form", ["dense", "packed"])
def test_ragged_batches_and_their_padding(isa, dtype, form):
    lengths = [(33, 50), (0, 7), (4, 0), (70, 70)]
    tensors = [randn(n, 4, 16, dtype=dtype, seed=n) for n, _ in lengths]
    tensors += [randn(n, 2, 16, dtype=dtype, seed=n + i) for i in (1, 2) for _, n in lengths]

    def ours(*parts):
        results = batches.attend(form, parts[:4], parts[4:8], parts[8:], causal=True)
        return torch.cat([out for out, _ in results])

    def one_by_one(*parts):
        outs = (reference(*map(batches.as_batch, parts[i::4]), causal=True)[0] for i in range(4))
        return torch.cat([out[0].transpose(0, 1) for out in outs])

    assert_same_gradients(ours, one_by_one, *tensors)


def test_padding_has_gradients_of_zero():
    lens = {"q_lens": torch.tensor([30, 0]), "kv_lens": torch.tensor([8, 70])}
    dq, dk, dv = gradients_of(functools.partial(attention, **lens), operands())[1]
    assert not any(part.any() for part in (dq[0, :, 30:], dq[1], dk[0, :, 8:], dk[1], dv[1]))


def test_dropout_replays_its_mask_and_follows_the_seed(isa):
    q, k, v = operands()

    def dropping(*tensors):
        torch.manual_seed(5)
        return attention(*tensors, dropout_p=0.3, causal=True)

    kept = dropping(q, k, torch.eye(70).expand(2, 2, 70, 70))[0] != 0
    right = functools.partial(reference, causal=True, dropout_factors=kept.double() / 0.7)
    assert_same_gradients(dropping, right, q, k, v)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_fused_rotation(interleaved):
    inv_freq = 0.7 ** torch.arange(8.0)

    def rotated(x):
        positions = torch.arange(70 - x.shape[2], 70)
        turn = functools.partial(
            tilefuse.rope, positions=positions, inv_freq=inv_freq, interleaved=interleaved
        )
        return torch.stack([turn(one.transpose(0, 1)).transpose(0, 1) for one in x.float()])

    fused = functools.partial(attention, rope_inv_freq=inv_freq, rope_interleaved=interleaved)
    assert_same_gradients(fused, lambda q, k, v: reference(rotated(q), rotated(k), v), *operands())
    with pytest.raises(ValueError, match="rope_inv_freq requires grad"):
        attention(*operands(), rope_inv_freq=inv_freq.requires_grad_())


def test_int8_keys_pass_a_gradient_to_the_queries():
    q, k, v = operands()
    (k, k_scale), (v, v_scale) = tilefuse.quantize_kv(k), tilefuse.quantize_kv(v)
    assert_same_gradients(
        lambda q: attention(q, k, v, k_scale=k_scale, v_scale=v_scale),
        lambda q: reference(q, k * k_scale[..., None], v * v_scale[..., None]),
        q,
    )


def test_merged_parts_have_the_gradients_of_the_whole():
    def in_parts(q, k, v):
        parts = [attention(q, k[:, :, a:b], v[:, :, a:b]) for a, b in ((0, 9), (9, 9), (9, 70))]
        return tilefuse.merge_attention(*zip(*parts, strict=True))

    assert_same_gradients(in_parts, reference, *operands())


@every_layout
def test_layouts_give_the_same_bits(layout):
    tensors = operands()
    _, expected, d_outs = gradients_of(attention, tensors)
    found = gradients_of(attention, map(layout, tensors), list(map(layout, d_outs)))[1]
    assert_same_bits(found, expected)


def test_a_gradient_without_strides():
    found = gradients_of(lambda *t: attention(*t)[0].sum(), operands(), [torch.tensor(1.0)])[1]
    ones = [torch.ones(2, 4, 37, 27)]
    assert_same_bits(found, gradients_of(tilefuse.attention, operands(), ones)[1])


@every_dtype
def test_bits_depend_on_neither_the_threads_nor_the_batch(isa, dtype):
    tensors, attend = operands(300, 300, dtype=dtype), functools.partial(attention, causal=True)
    _native.override_context(isa, TINY_CACHES, 1)
    _, expected, d_outs = gradients_of(attend, tensors)
    _native.override_context(isa, TINY_CACHES, 5)
    assert_same_bits(gradients_of(attend, tensors)[1], expected)
    alone = gradients_of(attend, [t[1:] for t in tensors], [d[1:] for d in d_outs])[1]
    assert_same_bits(list(alone), [gradient[1:] for gradient in expected])


def test_scratch_does_not_grow_with_the_square_of_the_length():
    def taken(tokens):
        tilefuse.empty_pool()
        before = _native.pool_allocated_bytes()
        gradients_of(attention, operands(tokens, tokens, 16, batch=1, heads=(1, 1)))
        return _native.pool_allocated_bytes() - before

    assert taken(4096) < 4.5 * taken(1024)


def test_the_drop_in_functions():
    q, k, v = operands(heads=(4, 4))
    for options in ({"is_causal": True}, {"scale": 0.1}):
        ours, stock = (
            functools.partial(home.scaled_dot_product_attention, **options)
            for home in (compat, functional)
        )
        assert_same_gradients(ours, stock, q, k, v)
    sdpa = (compat.scaled_dot_product_attention, functional.scaled_dot_product_attention)
    assert_same_gradients(*sdpa, q, k, v, randn(4, 1, 70))
    assert_same_gradients(
        lambda *t: compat.flash_attn_func(*(one.transpose(1, 2) for one in t), causal=True),
        lambda *t: reference(*t, causal=True)[0].transpose(1, 2),
        q,
        k,
        v,
    )
