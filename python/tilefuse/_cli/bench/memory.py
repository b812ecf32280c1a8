"""The workloads that measure memory. Each gives bytes, those and a peer's, or a ratio."""

import functools
import gc
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import tilefuse
from tilefuse import _native
from tilefuse._cli.bench import cases, compiled, training
from tilefuse._cli.bench.workloads import Workload
from tilefuse._cli.models import random_llama


def _resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _rise_of_peak(call: Callable[[], object]) -> int:
    gc.collect()
    tilefuse.empty_pool()
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = _resident("VmRSS")
    call()
    return _resident("VmHWM") - before


def attention(workload: Workload) -> int:
    """Beyond its inputs and output."""
    q, k, v = cases.inputs(workload)
    out = torch.zeros_like(q)
    return _rise_of_peak(
        lambda: tilefuse.attention(q, k, v, causal=bool(workload.sizes[-1]), out=out)
    )


def attention_gradients(workload: Workload) -> int:
    """Beyond its inputs, its output and the gradients."""
    operands = training.attention_operands(workload, getattr(torch, workload.dtype))
    attend = functools.partial(tilefuse.attention, causal=True)
    peak = _rise_of_peak(lambda: training.differentiate(attend, *operands))
    return peak - int(sum(tensor.nbytes for tensor in operands))


def _peak_of_steps(workload: Workload, is_optimized: bool, threads: int) -> int:
    torch.set_num_threads(threads)
    model = random_llama(getattr(torch, workload.dtype))
    step = training.stepper(
        tilefuse.optimize(model, verbose=False) if is_optimized else model, workload
    )
    step()  # Makes the optimizer's state.
    Path("/proc/self/clear_refs").write_text("5")
    step()
    return _resident("VmHWM")


def training_peak(workload: Workload) -> tuple[int, int]:
    """Of a whole process, fresh for each: optimized, and stock."""

    def peak(is_optimized: bool) -> int:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            threads = torch.get_num_threads()
            return process.submit(_peak_of_steps, workload, is_optimized, threads).result()

    return peak(True), peak(False)


def converting(workload: Workload) -> int:
    """Beyond the model, through `optimize` and a first call."""

    def convert(model: torch.nn.Module) -> None:
        tilefuse.optimize(model, quantize=workload.scheme or None, verbose=False)
        model(torch.zeros(1, 1, dtype=torch.int64))

    first, second = random_llama(torch.bfloat16), random_llama(torch.bfloat16)
    convert(first)  # Loads the code.
    return _rise_of_peak(lambda: convert(second))


def steady_steps(workload: Workload) -> int:
    """Of scratch that the pool takes from the system."""
    model = tilefuse.optimize(random_llama(torch.bfloat16), verbose=False)
    taken: list[int] = []
    prompt, steps = workload.sizes
    tilefuse.generate(
        model,
        [list(range(prompt))],
        max_new_tokens=steps + 3,
        on_token=lambda *_: taken.append(_native.pool_allocated_bytes()),
    )
    return taken[-1] - taken[2]


def allocations(workload: Workload) -> float:
    return compiled.allocations_to_eager(workload.sizes[0])


def arena(workload: Workload) -> float:
    return compiled.arena_to_live_set()
