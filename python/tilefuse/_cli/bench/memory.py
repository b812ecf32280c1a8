"""The workloads that measure memory. Each gives a number of bytes."""

import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch

import tilefuse
from tilefuse import _native
from tilefuse._cli.bench import cases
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
