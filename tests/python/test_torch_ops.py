"""The operators as PyTorch sees them."""

import io
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import tilefuse
import tilefuse.compat
import tilefuse.torch_ops
from gradients import gradients_of
from support import assert_close, assert_same_bits, randn, run_python
from tilefuse import BatchNorm, LayerNorm, RmsNorm

OPS = torch.ops.tilefuse
IDS, PLACES = torch.tensor([[0, 2], [1, 2], [2, 0]]), torch.arange(6).view(3, 2)
STEPS, FREQUENCIES, ENDS = torch.arange(3), torch.tensor([1.0, 0.1]), torch.tensor([0, 1, 3])
PAGING = (torch.tensor([[0], [1], [2]]), torch.tensor([1, 4, 2]))
QUANTIZED = tilefuse.quantize(randn(6, 8), "w4a16")
HEADS = [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6)]

# Each has the shapes of its floating-point tensors.
DIFFERENTIABLE = {
    "rms_norm": (tilefuse.rms_norm, (3, 8), (8,)),
    "layer_norm": (tilefuse.layer_norm, (3, 8), (8,), (8,)),
    "add_rms_norm": (tilefuse.add_rms_norm, (3, 8), (3, 8), (8,)),
    "add_layer_norm": (
        lambda *t: tilefuse.add_layer_norm(*t, dropout_p=0.5, dropout_seed=3),
        (3, 8),
        (3, 8),
        (8,),
    ),
    "rope": (lambda x: tilefuse.rope(x, STEPS, FREQUENCIES), (3, 2, 8)),
    "linear": (
        lambda x, w, g: tilefuse.linear(
            x, w, activation="swiglu", scale=2, norm=RmsNorm(g), heads=3
        ),
        (2, 3, 8),
        (12, 8),
        (8,),
    ),
    "linear, quantized": (lambda x: tilefuse.linear(x, QUANTIZED), (3, 8)),
    "ffn": (
        lambda x, a, b, g: tilefuse.ffn(x, a, b, gate=a, norm=LayerNorm(g)),
        (3, 8),
        (6, 8),
        (5, 6),
        (8,),
    ),
    "qkv": (
        lambda x, w: tilefuse.qkv(x, w, heads=2, kv_heads=1, inv_freq=FREQUENCIES, positions=STEPS),
        (3, 8),
        (16, 8),
    ),
    "conv": (
        lambda x, w, m: tilefuse.conv(x, w, stride=2, padding=1, batch_norm=BatchNorm(m, m * m)),
        (2, 3, 9),
        (4, 3, 3),
        (4,),
    ),
    "attention": (
        lambda q, k, v, m: tilefuse.attention(q, k, v, mask=m, window=(2, 1), return_lse=True),
        *HEADS,
        (3, 5),
    ),
    "attention_varlen": (
        lambda *t: tilefuse.attention_varlen(*t, ENDS, ENDS, causal=True),
        *[(3, 2, 8)] * 3,
    ),
    "merge_attention": (tilefuse.merge_attention, (2, 3, 8), (2, 3)),
    "moe_route": (lambda x: tilefuse.moe_route(x, 2)[0], (3, 5)),
    "moe_permute": (lambda x: tilefuse.moe_permute(x, IDS, 3)[0], (3, 8)),
    "grouped_linear": (lambda x, w: tilefuse.grouped_linear(x, w, ENDS), (3, 8), (2, 6, 8)),
    "moe_combine": (lambda x, w: tilefuse.moe_combine(x, PLACES, w), (6, 8), (3, 2)),
    "moe": (lambda x, *t: tilefuse.moe(x, IDS, *t), (3, 8), (3, 2), (3, 12, 8), (3, 8, 6)),
}
CACHE = (3, 2, 4, 8)
OTHERS = {
    "paged_attention": (
        lambda q, k, v: (tilefuse.paged_attention(q, k, v, *PAGING, k_new=q, v_new=q), k, v),
        (3, 2, 8),
        CACHE,
        CACHE,
    ),
    "append_to_cache": (
        lambda x, k: tilefuse.append_to_cache(x, k, *PAGING) or k,
        (3, 2, 8),
        CACHE,
    ),
    "qkv_to_cache": (
        lambda x, w, k, v: (tilefuse.qkv_to_cache(x, w, k, v, *PAGING), k, v),
        (3, 8),
        (48, 8),
        CACHE,
        CACHE,
    ),
    "quantize_kv": (tilefuse.quantize_kv, (3, 8)),
    "select_keys": (lambda q, k: tilefuse.select_keys(q, k, 2), HEADS[0], (2, 1, 5, 8)),
}
CALLS = DIFFERENTIABLE | OTHERS
PRIVATE_STEPS = {
    "rotate_by_tables": (
        lambda x: OPS.rotate_by_tables(x, randn(3, 8), randn(3, 8, seed=1)),
        (3, 2, 8),
    ),
    "cross_entropy": (lambda x: OPS.cross_entropy(x, torch.tensor([1, -1, 4]))[0], (3, 5)),
}
CAST = {"linear", "linear, quantized", "ffn", "qkv", "conv", "attention", "attention_varlen"}
CAST |= {"grouped_linear", "moe"}


def case(name):
    function, *shapes = (CALLS | PRIVATE_STEPS)[name]
    return function, [randn(*shape, seed=i) for i, shape in enumerate(shapes)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tilefuse":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def calls_of(name):
    """The fused operator's, and then those of training."""
    function, tensors = case(name)
    with Recording() as recording:
        function(*tensors)
        if name not in OTHERS:
            gradients_of(function, tensors)
    return recording.calls


def test_the_cases_reach_every_operator():
    reached = {op.name() for name in CALLS | PRIVATE_STEPS for op, _ in calls_of(name)}
    assert reached == {
        n for n in torch._C._dispatch_get_all_op_names() if n.startswith("tilefuse::")
    }
    assert {name.split(",")[0] for name in CALLS} <= set(tilefuse.__all__)


@pytest.mark.parametrize("name", CALLS | PRIVATE_STEPS)
def test_opcheck(name):
    (op, arguments), *steps = calls_of(name)

    def fresh(values, requires_grad):
        def copy(tensor):
            is_float = tensor.is_floating_point()
            return tensor.detach().clone().requires_grad_(requires_grad) if is_float else tensor

        return pytree.tree_map_only(torch.Tensor, copy, values)

    torch.library.opcheck(op, fresh(arguments, False))
    if name in DIFFERENTIABLE or name == "cross_entropy":
        torch.library.opcheck(op, fresh(arguments, True))
    for step, values in {
        s: v for s, v in steps if s is not op and s.__name__[:6] != "linear"
    }.items():
        torch.library.opcheck(step, fresh(values, False))


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_gives_the_same_results_and_gradients(name):
    torch.compiler.reset()
    function, tensors = case(name)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(*tensors), function(*case(name)[1]))
    if name in DIFFERENTIABLE:
        assert_same_bits(gradients_of(compiled, tensors)[:2], gradients_of(function, tensors)[:2])


def test_inductor_takes_them_all_in_one_graph(no_grad):
    torch.compiler.reset()
    functions = [case(name)[0] for name in CALLS]

    def run_all(operands):
        return [function(*tensors) for function, tensors in zip(functions, operands, strict=True)]

    compiled = torch.compile(run_all, fullgraph=True, options={"compile_threads": 1})
    results = (run([case(name)[1] for name in CALLS]) for run in (compiled, run_all))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_autocast_lowers_products_and_attention_alone(name):
    function, tensors = case(name)
    exact, exact_gradients, d_outs = gradients_of(function, tensors)
    with torch.autocast("cpu"):
        plain = pytree.tree_leaves(function(*tensors))[0]
        results, gradients, _ = gradients_of(function, tensors, d_outs)
    assert plain.dtype is results[0].dtype is (torch.bfloat16 if name in CAST else torch.float32)
    for found, expected in zip([*results, *gradients], [*exact, *exact_gradients], strict=True):
        assert_close(found, expected, limit=4e-2)


def test_autocast_joins_mixed_types_and_leaves_out_alone():
    q, x, weight = randn(1, 2, 3, 8), randn(3, 8), randn(6, 8)
    expected = tilefuse.linear(x, weight)
    with torch.autocast("cpu"):
        assert tilefuse.attention(q, q.bfloat16(), q).dtype is torch.bfloat16
        assert tilefuse.compat.scaled_dot_product_attention(q, q, q).dtype is torch.bfloat16
        assert_same_bits(tilefuse.linear(x, weight, out=torch.empty(3, 6)), expected)
        with pytest.raises(TypeError, match="linear: weight is float64"):
            tilefuse.linear(x, weight.double())


def test_a_bad_call_is_refused_in_the_same_words_when_it_needs_a_gradient():
    x, weight = randn(3, 8).requires_grad_(), randn(6, 8)
    with pytest.raises(ValueError, match=r"linear: scale has shape \[3, 1\]"):
        tilefuse.linear(x, weight, scale=randn(3, 1))
    with pytest.raises(ValueError, match=r"ffn: down has shape \[6, 8\]"):
        tilefuse.ffn(x, weight, weight)
    with pytest.raises(TypeError, match="rms_norm: eps is a str"):
        tilefuse.rms_norm(x, weight[0], eps="0")


@pytest.mark.parametrize("name", sorted(OTHERS.keys() - {"select_keys"}))
def test_an_operator_without_a_gradient_says_so_before_it_writes(name):
    function, (first, *others) = case(name)
    with pytest.raises(ValueError, match=rf"{name}: \w+ requires grad"):
        function(first.requires_grad_(), *others)
    assert_same_bits(others, case(name)[1][1:])


def test_forward_mode_is_an_error_and_not_zeros():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has a tangent"):
        tilefuse.rms_norm(forward_ad.make_dual(randn(3, 8), randn(3, 8)), randn(8))


def test_fake_tensors_vmap_and_tracing():
    x, weight = randn(4, 3, 8), randn(6, 8)
    expected = tilefuse.linear(x, weight)
    with torch._subclasses.FakeTensorMode() as mode:
        assert tilefuse.linear(*map(mode.from_tensor, (x, weight))).shape == expected.shape
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        normed = torch.vmap(lambda rows: tilefuse.rms_norm(rows, weight[0]))(x)
        assert_same_bits(normed, tilefuse.rms_norm(x, weight[0]))
        if hasattr(torch.jit, "trace"):
            traced = torch.jit.trace(lambda rows: tilefuse.linear(rows, weight), x + 1)
            assert_same_bits(traced(x), expected)


def test_a_new_length_needs_no_new_graph_and_dropout_draws_afresh():
    torch.compiler.reset()
    attend = torch.compile(
        lambda q: tilefuse.attention(q, q, q, dropout_p=0.5),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    first = attend(randn(2, 3, 5, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert attend(randn(2, 3, 9, 8)).shape == (2, 3, 9, 8)
        assert not torch.equal(attend(randn(2, 3, 5, 8)), first)


def test_an_exported_program_runs_in_another_process(tmp_path):
    class Block(torch.nn.Linear):
        def forward(self, x):
            return tilefuse.linear(x, self.weight, self.bias, activation="gelu")

    block, x, file = Block(8, 6), torch.ones(3, 8), io.BytesIO()
    torch.export.save(torch.export.export(block, (x,)), file)
    (tmp_path / "block.pt2").write_bytes(file.getvalue())
    printed = run_python(f"""
        import torch, tilefuse.torch_ops
        program = torch.export.load({str(tmp_path / "block.pt2")!r})
        print("tilefuse.linear" in str(program), program.module()(torch.ones(3, 8)).sum().item())
    """)
    assert printed.split()[0] == "True"
    assert float(printed.split()[1]) == pytest.approx(block(x).sum().item(), abs=1e-5)


def test_a_graph_that_has_lost_its_weight_says_so():
    handle = tilefuse.pack(randn(6, 8))._handle
    with pytest.raises(ValueError, match="Weight that has been freed"):
        OPS.dequantize(handle, torch.float32)
