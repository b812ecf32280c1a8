"""The workloads of torch.compile: hand-written models, and the cost and gain of the passes."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tilefuse import _native
from tilefuse._ceilings import seconds_of
from tilefuse._cli.bench import by_hand, cases
from tilefuse._cli.bench.cases import Entry
from tilefuse._cli.bench.workloads import Workload
from tilefuse._graph import backend
from tilefuse._graph.programs import NativeCall

_MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "GPT block": (lambda: by_hand.GptBlock(768, 12, 1024), (1, 512, 768)),
    "Llama block": (lambda: by_hand.LlamaBlock(576, 9, 3, 1536, 1024), (1, 512, 576)),
    "ViT": (lambda: by_hand.Vit(768, 12, 12, 224), (1, 3, 224, 224)),
}


@functools.lru_cache(1)
def _case(name: str) -> tuple[Any, Any, Any]:
    """A model, its input and its answer. All types can hold its weights."""
    torch.manual_seed(0)
    make, shape = _MODELS[name]
    model, x = make().eval().bfloat16().double(), torch.randn(shape).bfloat16().double()
    return model, x, cases.last_rows(model(x))


def entry(name: str, workload: Workload, dtype: Any, prepare: Callable[[Any], Any]) -> Entry:
    model, x, right = _case(workload.model)
    run, x = prepare(copy.deepcopy(model).to(dtype)), x.to(dtype)
    seconds = seconds_of(lambda: run(x))
    return replace(cases.timed(name, lambda _: run(x)), right=right, packing_seconds=seconds)


def _traced(layers: int) -> tuple[Any, Any, Any, list[Any]]:
    """Llama's blocks, an input, their compiled form, and their graph before and after."""
    torch.manual_seed(0)
    model = nn.Sequential(*(by_hand.LlamaBlock(576, 9, 3, 1536, 64) for _ in range(layers)))
    graphs: list[Any] = []

    def compiler(graph: Any) -> Any:
        graphs.extend((graph, backend.compile_aten(graph)[0]))
        return graphs[-1].forward

    run = torch.compile(
        model, backend=functools.partial(backend.lower, compiler=compiler), dynamic=True
    )
    x = torch.randn(1, 48, 576)
    run(x)
    return model, x, run, graphs


def passes_entry(name: str, layers: int) -> Entry:
    """From PyTorch's graph to native programs, with a symbolic length."""
    model, x, run, (graph, _) = _traced(layers)
    sample = functools.partial(seconds_of, lambda: backend.compile_aten(graph))
    return Entry(name, sample, run(x), right=cases.last_rows(model(x)))


def _allocations(call: Callable[[], object]) -> int:
    """PyTorch's, and those of our pool."""
    before = _native.pool_allocations()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    taken = sum(event.name() == "[memory]" and event.nbytes() > 0 for event in events)
    return int(taken + _native.pool_allocations() - before)


def _native_calls(module: Any) -> list[NativeCall]:
    return [call for call in module.children() if isinstance(call, NativeCall)]


def allocations_to_eager(layers: int) -> float:
    """Arenas and results count, though a steady run finds them in the pool."""
    model, x, run, (_, compiled) = _traced(layers)
    pooled = sum(1 + len(call.orders) for call in _native_calls(compiled))
    return (_allocations(lambda: run(x)) + pooled) / _allocations(lambda: model(x))


def arena_to_live_set() -> float:
    """The worst of the models."""
    ratios = []

    def weigh(call: NativeCall, arguments: Any) -> None:
        arena, live, _ = call.memory_use(*arguments)
        ratios.append(arena / live)

    def compiler(graph: Any) -> Any:
        compiled = backend.compile_aten(graph)[0]
        for call in _native_calls(compiled):
            call.register_forward_pre_hook(weigh)
        return compiled.forward

    for make, shape in _MODELS.values():
        torch.compile(make(), backend=functools.partial(backend.lower, compiler=compiler))(
            torch.randn(shape)
        )
    return max(ratios)
