"""The torch.compile backend: models, lengths, mutation, training, and what stays with PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilefuse
from graphs import Watched, assert_like_eager, check, compiled, fresh_compiler, native_ops  # noqa: F401
from support import assert_close, every_dtype, every_layout, randn, run_python
from tilefuse._cli.bench import by_hand
from tiny_models import DECODERS

W = randn(16, 16) / 4
MODELS = {
    "gpt": (lambda: by_hand.GptBlock(32, 4, 40), (2, 9, 32)),
    "llama": (lambda: by_hand.LlamaBlock(32, 4, 2, 48, 40), (2, 9, 32)),
    "vit": (lambda: by_hand.Vit(32, 4, 2, 12, 4), (2, 3, 12, 12)),
}


@every_dtype
@pytest.mark.parametrize("name", MODELS)
def test_a_hand_written_model_is_one_native_call(name, dtype):
    make, shape = MODELS[name]
    watched = check(make().to(dtype), randn(*shape, dtype=dtype), stages=6)
    assert (len(watched.programs), watched.reasons) == (1, [])
    assert {"attention", "feed-forward block"} <= watched.patterns


def test_a_llama_block_is_four_kernels(no_grad):
    block, x = compiled(MODELS["llama"][0]()), randn(2, 9, 32)
    block(x)
    assert native_ops(lambda: block(x)) == ["products", "attention", "linear", "ffn"]


def test_the_backend_is_found_without_an_import():
    code = """
        import torch
        f = torch.compile(lambda x: (x @ x).relu(), backend="tilefuse")
        f(torch.ones(2, 2))
        import tilefuse
        with tilefuse.profile() as p:
            print(f(torch.ones(2, 2)).sum().item(), len(p.records))
    """
    assert run_python(code) == "8.0 1"


@pytest.mark.parametrize("setting", [{"mode": "max-autotune"}, {"options": {"freezing": True}}])
def test_inductors_settings_are_refused(setting):
    with pytest.raises(Exception, match=f"{next(iter(setting))} is .*; expected none"):
        compiled(lambda x: x @ x, **setting)(W)


@pytest.mark.parametrize("name", ["gpt", "llama"])
@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2)])
def test_new_lengths_and_batches_do_not_recompile(name, dynamic, graphs, no_grad):
    model = MODELS[name][0]()
    watched = Watched(model, dynamic=dynamic)
    for batch, tokens in [(3, 9), (2, 5), (5, 39), (7, 7), *((2, n) for n in range(10, 22))]:
        x = randn(batch, tokens, 32)
        assert_like_eager(watched.run(x), model, x)
    assert (len(watched.graphs), len(watched.programs), watched.reasons) == (graphs, graphs, [])
    assert len(watched.kernels) <= graphs * 6


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x[: len(x) // 2] @ w,
        lambda x, w: (x[-3:] @ w)[-1],
        lambda x, w: x[-7:] @ w,
        lambda x, w: x[1::3] @ w + x[len(x) - 2],
        lambda x, w: torch.cat((x @ w).chunk(2)[::-1]),
        lambda x, w: (x @ w) / len(x) ** 0.5 @ w,
        lambda x, w: (x[: len(x) // 2 * 2].view(-1, 2, 16) @ w).flatten(0, 1) @ w,
        lambda x, w: (x @ w).view(4, -1).softmax(-1),
    ],
)
def test_sizes_that_follow_from_a_length(function, no_grad):
    watched = Watched(function, dynamic=True)
    for tokens in (9, 12, 5, 8, 31):
        assert_like_eager(watched.run(randn(tokens, 16), W), function, randn(tokens, 16), W)
    assert "linear" in watched.kernels


def test_a_changed_number_is_seen(no_grad):
    norm = by_hand.RmsNorm(16)
    watched = Watched(norm, dynamic=True)
    for norm.eps in (0.1, 0.5, 2.0):
        assert_like_eager(watched.run(W), norm, W)
    assert watched.kernels == ["norm"] * 3


def test_changed_weights_are_seen(no_grad):
    model, other, x = MODELS["gpt"][0](), MODELS["gpt"][0](), randn(2, 9, 32)
    run = compiled(model)
    changes = [
        lambda: None,
        lambda: model.up.weight.data.mul_(2),
        lambda: model.load_state_dict(other.state_dict()),
        lambda: setattr(model.qkv, "weight", nn.Parameter(randn(96, 32) / 6)),
        lambda: model.seen.fill_(1),
    ]
    for change in changes:
        change()
        assert_like_eager(run(x), model, x)
    assert_like_eager(compiled(other)(x), other, x)


@every_layout
def test_any_layout(layout):
    check(lambda x, w: F.gelu(x @ w + x).softmax(-1), layout(randn(3, 5, 16)), layout(W))


@pytest.mark.parametrize("shape", [(0, 16), (2, 0, 16), (16,), (1, 1, 16)])
def test_empty_and_single_rows(shape):
    check(lambda x, w: F.layer_norm(x @ w, (16,)).softmax(-1) @ w[:, :0] @ w[:0], randn(*shape), W)


def test_the_rest_stays_with_pytorch():
    def function(x, w, ids):
        hidden = F.embedding(ids, w) @ w
        turned = torch.arange(16.0, dtype=x.dtype).cos()  # Needs nothing of the run that it is in.
        hidden = (hidden * turned).cumsum(0) @ w
        return hidden.argmax(-1), hidden.double() * 2, (x > 0).sum()

    watched = check(function, randn(5, 16), W, torch.tensor([3, 1, 4]))
    assert len(watched.programs) == 2


def test_numbers_alone_stay_with_pytorch():
    watched = check(lambda x: torch.stack([torch.full([], 3.0) * 2, -torch.tensor(1.0)]), W)
    assert "it has only numbers" in watched.reasons


def test_data_dependent_sizes_and_graph_breaks(no_grad):
    def function(x, w):
        y = x @ w
        y = y[y[:, 0] > 0] @ w
        return y.relu() @ w if y.sum() > 0 else y @ w

    for capture in (False, True):
        torch.compiler.reset()
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=capture):
            assert_like_eager(compiled(function)(W, W), function, W, W)


def test_a_branch_in_the_graph(no_grad):
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x @ w,)) @ w

    assert_close(compiled(function)(W, W), function(W, W), 4)


def test_results_alias_as_in_eager(no_grad):
    def function(x, w):
        y = x @ w
        return y, y[0], y.clone(), x @ w, x.view(-1), x * 1

    x = W.clone()
    y, row, copied, twin, flat, same = compiled(function)(x, W)
    y.zero_()
    flat.zero_()
    assert not row.any()
    assert not x.any()
    assert_close(copied, W @ W)
    assert_close(twin, W @ W)
    assert torch.equal(same, W)


def write_slice(cache, k, at):
    cache[1, :, 3:5] = k
    return cache[1] @ k.mT


def write_index(cache, k, at):
    cache[0][:, at] = k
    cache[1].index_copy_(1, at, 2 * k)
    return cache[0] @ k.mT + cache[1] @ k.mT


def read_then_write(cache, k, at):
    before = cache[0, 0] @ k[0].T
    cache[0, :, :2] = k
    return before, cache[0, 0] @ k[0].T


def keep_the_old(cache, k, at):
    changed = cache.index_copy(2, at, k.expand(2, -1, -1, -1))
    old = cache[0, 0] @ k[0].T
    cache.copy_(changed)
    return old


def return_the_new(cache, k, at):
    changed = cache.index_copy(2, at, k.expand(2, -1, -1, -1))
    cache.copy_(changed)
    return changed


def shift(cache, k, at):
    cache[:, :, 1:] = cache[:, :, :-1].clone()
    return cache[0] @ k.mT


def scale_between(cache, k, at):
    product = cache[0, 0] @ k[0].T
    cache.mul_(2)
    return product.relu() + cache[0, 0, :, :2]


@pytest.mark.parametrize(
    ("function", "is_in_place"),
    [
        (write_slice, True),
        (write_index, True),
        (read_then_write, True),
        (shift, True),
        (keep_the_old, False),
        (return_the_new, False),
        (scale_between, False),
    ],
)
def test_mutation(function, is_in_place, no_grad):
    ours, stock, k, at = (
        randn(2, 3, 8, 16),
        randn(2, 3, 8, 16),
        randn(3, 2, 16),
        torch.tensor([6, 1]),
    )
    watched = Watched(function, fullgraph=True)
    actual, expected = watched.run(ours, k, at), function(stock, k, at)
    assert torch.equal(ours, stock)
    ours.zero_()
    torch.testing.assert_close(actual, expected)
    copying = ("scatter", "index_put.", "index_copy.")
    assert not is_in_place or not any(op in watched.graphs[0].code for op in copying)


def test_our_paged_cache_is_not_copied(no_grad):
    def step(q, k_cache, v_cache, table, lengths):
        new = q @ W
        return (
            tilefuse.paged_attention(q, k_cache, v_cache, table, lengths, k_new=new, v_new=new) @ W
        )

    caches = [randn(4, 2, 4, 16, seed=seed % 2) for seed in range(4)]
    q, rest = randn(1, 2, 16), (torch.tensor([[2, 0]]), torch.tensor([6]))
    run = compiled(step, fullgraph=True)
    assert_close(run(q, *caches[:2], *rest), step(q, *caches[2:], *rest), 4)
    torch.testing.assert_close(caches[:2], caches[2:])
    with torch.profiler.profile() as profile:
        run(q, *caches[:2], *rest)
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in profile.events()}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(32), nn.Linear(32, 96)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(
            2
        )


@pytest.mark.parametrize("name", [*MODELS, "encoder"])
def test_training_follows_eager(name):
    make, shape = MODELS.get(name, (Encoder, (2, 9, 32)))
    model = make()
    stock, watched = copy.deepcopy(model).double(), Watched(model, dynamic=True)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, fused=True) for m in (model, stock)]
    for batch in (2, 5, 6):
        x = randn(batch, *shape[1:])
        watched.run(x).square().mean().backward()
        stock(x.double()).square().mean().backward()
        assert_close(
            *(torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, stock)), 4
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert all("tilefuse_0" in graph.code for graph in watched.graphs)
    assert name != "encoder" or "attention_backward" in watched.graphs[1].code


@pytest.mark.parametrize("grad", [False, True])
def test_autocast(grad):
    model, x = nn.Sequential(Encoder(), MODELS["gpt"][0]()), randn(2, 9, 32)
    with torch.set_grad_enabled(grad), torch.autocast("cpu"):
        ours, stock = compiled(model)(x), model(x)
    assert ours.dtype == stock.dtype
    assert_close(ours.detach(), model(x).detach(), limit=8e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_models_of_transformers(family, attention, no_grad):
    model, ids = DECODERS[family](), torch.randint(50, (2, 9))
    model.set_attn_implementation(attention)
    watched = Watched(model)
    assert_close(watched.run(ids, use_cache=False).logits, model(ids).logits, 4)
    assert "attention" in watched.kernels
    assert "softmax" not in watched.kernels or family == "qwen3_moe"
