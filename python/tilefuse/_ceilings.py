"""Measuring what this machine can do at most, on the threads and the kernels that are in use."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tilefuse import _native


def seconds_of(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def operations_per_second(unit: str) -> float:
    """On the fastest multiply-add for "float32", "bfloat16", "int8" or "int4"."""
    parts = 16 * int(_native.host()["threads"])
    flops = 160_000_000 if unit.startswith("int") else 40_000_000
    probe = functools.partial(_native.probe_multiply_adds, parts, flops, unit)
    return parts * flops / min(seconds_of(probe) for _ in range(8))


def memory_past_the_caches() -> Any:
    return np.ones(max(4 * _native.host()["l3"], 256 << 20) // 4, np.float32)


def bytes_per_second(memory: Any) -> float:
    read = functools.partial(_native.probe_reads, memory, 4 * _native.host()["threads"])
    return int(memory.nbytes) / min(
        seconds_of(functools.partial(read, runs)) for runs in (1, 2, 4, 8) * 2
    )
