"""What runs inside a contender's process. Functions here are called through a process pool."""

import importlib
import signal
import time
from typing import Any

import torch

import tilefuse
from tilefuse import _ceilings, _native
from tilefuse._cli import info
from tilefuse._cli.bench import cases, memory
from tilefuse._cli.bench.workloads import Workload

TURN_SECONDS = 0.2

_entries: dict[str, cases.Entry] = {}
_read_buffer: Any = None


def start(threads: int | None) -> dict[str, Any]:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_grad_enabled(False)
    torch.set_num_threads(threads or _native.host()["threads"])
    return info.facts()


def prepare(library: str, workload: Workload) -> dict[str, dict[str, Any]]:
    """Sets up the library's entries for a workload, and checks their answers."""
    _entries.clear()
    tilefuse.empty_pool()
    torch.compiler.reset()
    module = importlib.import_module(f"tilefuse._cli.bench.with_{library}")
    found = {}
    for entry in getattr(module, workload.kind, lambda _: ())(workload):
        right = cases.right_answer(workload) if entry.right is None else entry.right
        error = float((cases.last_rows(entry.answer) - right).norm() / right.norm())
        entry.answer = None
        _entries[entry.name] = entry
        found[entry.name] = {
            "error": error,
            "packing_seconds": entry.packing_seconds,
            "work": entry.work,
            "bytes_written": entry.bytes_written,
        }
    return found


def take_turn(name: str) -> list[float]:
    end = time.perf_counter() + TURN_SECONDS
    samples = [_entries[name].sample()]
    while time.perf_counter() < end:
        samples.append(_entries[name].sample())
    return samples


def ceilings(unit: str) -> tuple[float, float]:
    """Operations a second on the fastest multiply-add for this type, and bytes read a second."""
    global _read_buffer
    if _read_buffer is None:
        _read_buffer = _ceilings.memory_past_the_caches()
    return _ceilings.operations_per_second(unit), _ceilings.bytes_per_second(_read_buffer)


def memory_of(workload: Workload) -> dict[str, float]:
    _entries.clear()
    torch.compiler.reset()
    found = getattr(memory, workload.kind)(workload)
    if workload.must_ratio:
        return {"ratio": found}
    if isinstance(found, int):
        return {"extra_bytes": found}
    return {"extra_bytes": found[0] - found[1], "peak_bytes": found[0], "peer_peak_bytes": found[1]}
