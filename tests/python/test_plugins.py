"""Custom operators, from each side that can call them."""

import math
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tilefuse
from graphs import Watched, fresh_compiler  # noqa: F401
from installed import ROOT, built
from support import assert_close, assert_same_bits, every_dtype, every_layout, randn, run_python
from tilefuse import _native

Q, K, V, GATE = (randn(2, 3, 70, 24, seed=seed) for seed in range(4))


def operator(name, plugin=None):
    return getattr(tilefuse.load_plugin(built(f"{plugin or name}.so")), name)


def windowed(q, k, v, window):
    behind = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    return F.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), (behind >= 0) & (behind < window)
    )


@every_dtype
def test_linear_attention(isa, dtype):
    q, k, v = Q.to(dtype), K.to(dtype), V[..., :16].to(dtype)
    weights = ((F.elu(q.double()) + 1) @ (F.elu(k.double()) + 1).mT).tril()
    expected = weights @ v.double() / (weights.sum(-1, True) + 0.5)
    assert_close(operator("linear_attention")(q, k, v=v, eps=0.5), expected)


def test_the_linear_attention_example_is_under_200_lines():
    files = (path for path in (ROOT / "examples" / "linear_attention").iterdir() if path.is_file())
    assert sum(len(path.read_text().splitlines()) for path in files) < 200


@every_dtype
@pytest.mark.parametrize("window", [1, 20, 500])
def test_window_attention(isa, dtype, window):
    q, k, v, gate = (t.to(dtype) for t in (Q, K, V, GATE))
    found = operator("window_attention")(q, k, v, gate, window=window)
    assert_close(found, windowed(q, k, v, window) * gate.double().sigmoid())


@every_layout
def test_layouts_numpy_and_out(layout):
    squared_relu = operator("squared_relu")
    out = layout(torch.full_like(Q, math.nan))
    assert squared_relu(layout(Q), gain=2, out=out) is out
    assert_close(out, 2 * Q.double().relu() ** 2)
    assert np.array_equal(squared_relu(Q.numpy(), gain=2), out.numpy())
    assert squared_relu(Q[:, :0]).shape == (2, 0, 70, 24)


@pytest.mark.parametrize("backend", [None, "reference"])
def test_several_results_phases_and_an_inferred_length(backend):
    _native.override_context(backend)
    x = randn(11, 20, dtype=torch.bfloat16)
    picked, total = operator("every_nth", "odd")(x, step=3, negate=True)
    assert_same_bits(picked, -x[::3])
    assert_close(total, -x[::3].double().sum(0))


@pytest.mark.parametrize(
    ("error", "message", "arguments", "keywords"),
    [
        (
            ValueError,
            r"k has shape \[2, 3, 9, 24\]; expected \[2, 3, 70, 24\], which is \[batch",
            (Q, K[:, :, :9], V),
            {},
        ),
        (ValueError, r"q has shape \[3, 70, 24\]; expected \[batch, heads", (Q[0], K, V), {}),
        (TypeError, "v is float16; expected float32, like q", (Q, K, V.half()), {}),
        (TypeError, "q is float64", (Q.double(), K, V), {}),
        (TypeError, "v is a NoneType", (Q, K), {}),
        (TypeError, "it got 5 inputs", (Q,) * 5, {}),
        (TypeError, "it got q=; expected any of gate, window, out", (Q, K, V), {"q": Q}),
        (TypeError, "window has a float", (Q, K, V), {"window": 1.5}),
        (ValueError, "window is 0; expected 1 or more", (Q, K, V), {"window": 0}),
        (ValueError, "out overlaps k", (Q, K, V), {"out": K}),
        (ValueError, "out has shape", (Q, K, V), {"out": torch.empty(3)}),
        (
            ValueError,
            "q requires grad, and this operator has no gradient",
            (Q.clone().requires_grad_(), K, V),
            {},
        ),
    ],
)
def test_bad_input(error, message, arguments, keywords):
    with pytest.raises(error, match=f"window_attention: {message}"):
        operator("window_attention")(*arguments, **keywords)


def test_an_exception_in_a_kernel_reaches_the_caller():
    with pytest.raises(RuntimeError, match="told to throw"):
        operator("every_nth", "odd")(randn(500, 8), then="throw")


def test_they_are_listed_beside_the_built_in_ones():
    operator("window_attention")
    listed = tilefuse.operators()
    ours = listed["window_attention"]
    assert (ours.inputs, ours.optional, ours.attributes) == (
        ("q", "k", "v", "gate"),
        {"gate"},
        {"window": 128},
    )
    assert listed["attention"].is_built_in
    assert all(hasattr(tilefuse, name) for name, op in listed.items() if op.is_built_in)


def test_what_cannot_be_loaded_is_refused_by_name(tmp_path):
    with pytest.raises(
        ValueError,
        match=r"old_version.so' was built for tilefuse 0.0.7; expected " + tilefuse.__version__,
    ):
        tilefuse.load_plugin(built("old_version.so"))
    with pytest.raises(
        ValueError, match=r"duplicate.so', rope: an operator of this name is registered"
    ):
        tilefuse.load_plugin(built("duplicate.so"))
    assert "innocent" not in tilefuse.operators()
    operator("squared_relu")
    with pytest.raises(ValueError, match="squared_relu: an operator of this name"):
        tilefuse.load_plugin(shutil.copy(built("squared_relu.so"), tmp_path / "a cöpy.so"))
    with pytest.raises(ValueError, match="lacks tilefuse_plugin_version"):
        tilefuse.load_plugin(_native.__file__)
    with pytest.raises(ValueError, match=r"cannot load .*README"):
        tilefuse.load_plugin(ROOT / "README.md")
    with pytest.raises(FileNotFoundError, match="is no file"):
        tilefuse.load_plugin(tmp_path)


def test_they_are_operators_of_pytorch():
    operator("window_attention"), operator("every_nth", "odd")
    ops = torch.ops.tilefuse_plugins
    torch.library.opcheck(ops.window_attention, (Q, K, V, None, 9))
    torch.library.opcheck(ops.every_nth, (randn(7, 4), 2, False, "nothing"))


@pytest.mark.parametrize("backend", ["aot_eager", "tilefuse"])
def test_they_compile_without_a_break_at_any_length(backend, no_grad):
    attend = operator("linear_attention")
    run = torch.compile(
        lambda q: attend(q, q, q * 2, eps=0.5), backend=backend, fullgraph=True, dynamic=True
    )
    run(Q)
    with torch.compiler.set_stance("fail_on_recompile"):
        q = randn(4, 5, 11, 24)
        assert_same_bits(run(q), attend(q, q, q * 2, eps=0.5))


def test_pytorch_may_be_imported_after_the_plug_in():
    code = f"""
        import sys, numpy, tilefuse
        square = tilefuse.load_plugin({str(built("squared_relu.so"))!r}).squared_relu
        print(square(numpy.float32([3])), "torch" in sys.modules)
        import torch
        compiled = torch.compile(lambda x: square(x), backend="eager", fullgraph=True)
        print(compiled(torch.tensor([4.0])))
    """
    assert run_python(code).splitlines() == ["[9.] False", "tensor([16.])"]


def test_patterns_fire_in_a_graph(no_grad):
    attend = operator("window_attention")
    operator("squared_relu")

    def block(q, k, v, gate, w):
        return (gate.sigmoid() * attend(q, k, v, window=5) @ w).relu().square()

    watched, w = Watched(block, dynamic=True), randn(24, 8)
    expected = (windowed(Q, K, V, 5) * GATE.double().sigmoid() @ w.double()).relu() ** 2
    assert_close(watched.run(Q, K, V, GATE, w), expected, 4)
    assert watched.kernels == ["window_attention", "linear", "squared_relu"]


@pytest.mark.parametrize(
    "function",
    [
        lambda attend, q, gate: attend(q, q, q, gate) * gate.sigmoid(),
        lambda attend, q, gate: attend(q, q, q) * gate[..., :1].sigmoid(),
        lambda attend, q, gate: attend(q, q, q) * gate.half().sigmoid(),
        lambda attend, q, gate: ((out := attend(q, q, q)) * gate.sigmoid(), out),
        lambda attend, q, gate: F.silu(attend(q, q, q)) ** 2,
        lambda attend, q, gate: attend(q, q, q).relu() ** 3,
    ],
)
def test_near_misses_do_not(function, no_grad):
    attend, _ = operator("window_attention"), operator("squared_relu")
    watched = Watched(function)
    results = (run(attend, Q, GATE) for run in (watched.run, function))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    assert not watched.patterns & {"window_attention", "squared_relu"}


@pytest.mark.parametrize("results", [slice(0, 1), slice(1, 2), slice(0, 2)])
def test_several_results_in_a_graph(results, no_grad):
    every_nth, x = operator("every_nth", "odd"), randn(9, 9)
    watched = Watched(lambda x: every_nth(x @ x, step=4)[results])
    torch.testing.assert_close(watched.run(x), every_nth(x @ x, step=4)[results])
    assert watched.kernels == ["linear", "every_nth"]


def test_they_are_profiled():
    attend = operator("linear_attention")
    with tilefuse.profile() as profile:
        attend(Q, K, V)
    (record,) = profile.records
    assert (record.op, record.flops, record.bytes) == (
        "linear_attention",
        4 * Q.numel() * 24,
        4 * Q.nbytes,
    )
    assert record.plan.startswith("6 units, tiles of ")
