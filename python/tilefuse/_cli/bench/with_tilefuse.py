"""tilefuse's entries. The first for each workload is the one that the targets are about."""

import copy
import functools
import time
from dataclasses import replace
from typing import Any

import torch

import tilefuse
from tilefuse import _native
from tilefuse._ceilings import seconds_of
from tilefuse._cli.bench import compiled as hand_written
from tilefuse._cli.bench import experts as expert_layer
from tilefuse._cli.bench import fusions, training, whole_models, with_torch
from tilefuse._cli.bench.cases import (
    Entries,
    Entry,
    cold_copies,
    inputs,
    right_answer,
    right_with,
    timed,
)
from tilefuse._cli.bench.variants import VARIANTS
from tilefuse._cli.bench.workloads import EXPERTS, Workload
from tilefuse._cli.models import random_llama


def linear(workload: Workload) -> Entries:
    x, weight, bias = inputs(workload)
    copies = range(cold_copies(weight.nbytes))
    start = time.perf_counter()
    packed = [tilefuse.pack(weight) for _ in copies]
    packing_seconds = (time.perf_counter() - start) / len(packed)
    entry = timed("tilefuse", lambda w: tilefuse.linear(x, w, bias, activation="gelu"), packed)
    entry.packing_seconds = packing_seconds
    yield entry
    plain = [weight.clone() for _ in copies]
    yield timed(
        "tilefuse, unpacked", lambda w: tilefuse.linear(x, w, bias, activation="gelu"), plain
    )


def quantized(workload: Workload) -> Entries:
    x, weight, bias = inputs(workload)
    start = time.perf_counter()
    first = tilefuse.quantize(weight, workload.scheme)
    seconds = time.perf_counter() - start
    copies = [copy.copy(first) for _ in range(cold_copies(first.nbytes))]
    entry = timed("tilefuse", lambda w: tilefuse.linear(x, w, bias, activation="gelu"), copies)
    right = right_with(workload, first.dequantize(out=torch.empty(first.shape)))
    yield replace(entry, packing_seconds=seconds, right=right)


def fusion(workload: Workload) -> Entries:
    case, tensors = (
        fusions.FUSIONS[workload.variant],
        fusions.tensors(torch.bfloat16, tilefuse.pack),
    )
    yield fusions.entry("tilefuse", case, lambda note: case.fused(tensors, note))
    yield fusions.entry(workload.rival, case, lambda note: case.steps(tilefuse, tensors, note))


def conv(workload: Workload) -> Entries:
    x, weight, bias = inputs(workload)
    *_, stride, axes = workload.sizes
    options: dict[str, Any] = {"padding": 1, "activation": "gelu"} if axes == 1 else {}
    yield timed("tilefuse", lambda _: tilefuse.conv(x, weight, bias, stride=stride, **options))


def attention(workload: Workload) -> Entries:
    q, k, v = inputs(workload)
    causal = bool(workload.sizes[-1])
    caches = with_torch.key_value_copies(q, k, v)
    yield timed("tilefuse", lambda kv: tilefuse.attention(q, *kv, causal=causal), caches)


def attention_gradients(workload: Workload) -> Entries:
    attend = functools.partial(tilefuse.attention, causal=True)
    for name, dtype in (("tilefuse", torch.bfloat16), ("tilefuse, float32", torch.float32)):
        yield training.attention_entry(name, workload, dtype, attend)


def training_step(workload: Workload) -> Entries:
    for name, dtype in (("tilefuse", torch.bfloat16), ("tilefuse, float32", torch.float32)):
        model = tilefuse.optimize(random_llama(dtype), verbose=False)
        yield training.step_entry(name, model, workload)


def variant(workload: Workload) -> Entries:
    case = VARIANTS[workload.variant]()
    yield replace(timed("tilefuse", lambda _: case.ours()), right=case.right)
    right = case.right if case.baseline_right is None else case.baseline_right
    yield replace(
        timed(workload.rival, lambda _: case.baseline()), right=right, work=case.baseline_work
    )


def norm(workload: Workload) -> Entries:
    x, residual, weight = inputs(workload)
    yield timed("tilefuse", lambda _: tilefuse.add_rms_norm(x, residual, weight)[0])


def tiny_rms_norm(workload: Workload) -> Entries:
    x, weight = inputs(workload)
    yield timed("tilefuse", lambda _: tilefuse.rms_norm(x, weight))


def tiny_linear(workload: Workload) -> Entries:
    x, weight = inputs(workload)
    yield timed("tilefuse", lambda _: tilefuse.linear(x, weight))


def tiny_attention(workload: Workload) -> Entries:
    q, k, v = inputs(workload)
    yield timed("tilefuse", lambda _: tilefuse.attention(q, k, v))


def _llama(workload: Workload) -> tuple[Any, Any]:
    """The model, and the right logits for the weights as it has them."""
    model = random_llama(torch.bfloat16)
    tilefuse.optimize(model, quantize=workload.scheme or None, verbose=False)
    stock = tilefuse.restore(
        copy.deepcopy(model).float() if workload.scheme else random_llama(torch.float32)
    )
    return model, whole_models.read_prompt(workload, stock)[1]


def prompt(workload: Workload) -> Entries:
    model, right = _llama(workload)
    yield whole_models.prompt_entry("tilefuse", model, workload, right)


def _batcher_entry(model: Any, workload: Workload, right: Any) -> Entry:
    """One request goes on for each prompt, and holds it in the cache for the next to share."""
    batch, context, steps = workload.sizes
    prompts = whole_models.token_ids(workload)
    batcher = tilefuse.Batcher(model, batch_size=batch, cache_tokens=2 * batch * (context + 256))
    requests: list[tilefuse.Request] = []

    def sample() -> float:
        earlier, requests[:] = (
            list(requests),
            [batcher.add(ids, max_new_tokens=192) for ids in prompts],
        )
        for request in earlier:
            batcher.cancel(request)
        while not all(request.tokens for request in requests):
            batcher.step()
        return seconds_of(lambda: [batcher.step() for _ in range(steps)]) / steps

    # It gives tokens, not logits: each must be as good as the best.
    sample()
    chosen = right.gather(1, torch.tensor([request.tokens[:1] for request in requests]))
    return Entry("tilefuse, Batcher", sample, chosen, right=right.amax(1, True))


def decode(workload: Workload) -> Entries:
    model, right = _llama(workload)
    cache = whole_models.read_prompt(workload, model)[0]
    yield whole_models.decode_entry("tilefuse", model, workload, cache, right)
    yield _batcher_entry(model, workload, right)


def encoder(workload: Workload) -> Entries:
    model = whole_models.random_encoder(torch.float32)
    tilefuse.optimize(model, quantize=workload.scheme or None, verbose=False)
    yield whole_models.encoder_entry("tilefuse", model)


def _experts(name: str, workload: Workload, router: Any, *matrices: Any) -> Entry:
    def route(x: Any) -> Any:
        return tilefuse.moe_route(tilefuse.linear(x, router), EXPERTS[1])

    return expert_layer.entry(
        name, workload, torch.bfloat16, route, lambda *given: tilefuse.moe(*given, *matrices)
    )


def experts(workload: Workload) -> Entries:
    """`optimize` leaves weights as they are, so that is the entry that counts."""
    yield _experts("tilefuse", workload, *expert_layer.weights())
    yield _experts("tilefuse, packed", workload, *map(tilefuse.pack, expert_layer.weights()))


def compiled(workload: Workload) -> Entries:
    prepare = functools.partial(torch.compile, backend="tilefuse")
    yield hand_written.entry("tilefuse", workload, getattr(torch, workload.dtype), prepare)


def passes(workload: Workload) -> Entries:
    yield hand_written.passes_entry("tilefuse", *workload.sizes)
    if workload.rival:
        yield replace(hand_written.passes_entry(workload.rival, 4), work=4 / workload.sizes[0])


def c_call(workload: Workload) -> Entries:
    """The whole call, with its kernel."""
    count, op = 2000, workload.model
    tiny = replace(workload, kind=f"tiny_{op}")
    names = ("q", "k", "v") if op == "attention" else ("x", "weight")
    tensors = dict(zip(names, inputs(tiny), strict=True))
    tensors["out"] = torch.empty_like(tensors[names[0]])
    run = functools.partial(_native.repeat_c_call, op, tensors, count)
    run()
    yield Entry(
        "tilefuse", lambda: seconds_of(run) / count, tensors["out"], right=right_answer(tiny)
    )
