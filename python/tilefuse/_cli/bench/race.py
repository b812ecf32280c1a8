"""Runs a workload: each library in its own process, taking turns, with ceilings in between."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.util import find_spec
from typing import Any

from tilefuse._cli.bench import worker
from tilefuse._cli.bench.workloads import Workload
from tilefuse._cli.output import remark

# Library: the modules it needs.
LIBRARIES = {
    "tilefuse": (),
    "torch": (),
    "onnxruntime": ("onnx", "onnxruntime"),
    "llama_cpp": ("gguf", "llama_cpp"),
}
# Long enough for the last contender's idle threads to stop spinning.
PAUSE_SECONDS = 0.05
# A peer this many times slower than another of its library runs in only two rounds.
HOPELESS = 3


def _tolerance(workload: Workload, library: str) -> float:
    if workload.tokens:  # Thirty layers, each rounding to 16 bits, or to 8.
        return 1e-1 if workload.scheme else 5e-2
    if workload.kind in ("compiled", "passes"):
        return 1e-5 if workload.dtype == "float32" else 3e-2
    if workload.scheme.endswith("a8") or workload.variant == "int8":
        return 1e-2 if library == "tilefuse" else 4e-2
    if workload.kind in ("fusion", "experts", "attention_gradients"):
        return 8e-3 if library == "tilefuse" else 2e-2
    ours = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3}[workload.dtype]
    return ours if library == "tilefuse" else 4 * ours  # Peers round between their operators.


class Race:
    def __init__(self, threads: int | None) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.missing = [name for name, needs in LIBRARIES.items() if not all(map(find_spec, needs))]
        self._processes = {
            name: ProcessPoolExecutor(1, spawn) for name in LIBRARIES if name not in self.missing
        }
        starts = [process.submit(worker.start, threads) for process in self._processes.values()]
        self.machine, *_ = (start.result() for start in starts)

    def close(self) -> None:
        for process in self._processes.values():
            process.shutdown(cancel_futures=True)

    def _call(self, library: str, function: Callable[..., Any], *args: object) -> Any:
        time.sleep(PAUSE_SECONDS)
        try:
            return self._processes[library].submit(function, *args).result()
        except BrokenProcessPool:
            raise OSError(f"the process for {library} died; is there enough memory?") from None

    def _prepare(self, workload: Workload) -> dict[str, dict[str, Any]]:
        entries = {}
        for library in self._processes:
            for name, entry in self._call(library, worker.prepare, library, workload).items():
                if entry["error"] <= _tolerance(workload, library):
                    entries[name] = {"library": library, **entry}
                    continue
                fault = f"{name} has an error of {entry['error']:.1e} on {workload.name}"
                if library == "tilefuse":
                    raise ValueError(fault)
                remark(f"{fault}, so it is not timed")
        return entries

    def run(self, workload: Workload, rounds: int) -> dict[str, Any]:
        entries = self._prepare(workload)
        samples: dict[str, list[float]] = {name: [] for name in entries}

        def is_hopeless(name: str) -> bool:
            siblings = (n for n in entries if entries[n]["library"] == entries[name]["library"])
            return entries[name]["library"] != "tilefuse" and min(samples[name]) > HOPELESS * min(
                min(samples[n]) for n in siblings
            )

        ceilings = []
        for round_number in range(rounds):
            ceilings.append(self._call("tilefuse", worker.ceilings, workload.unit))
            for name, entry in entries.items():
                if round_number < 2 or not is_hopeless(name):
                    samples[name] += self._call(entry["library"], worker.take_turn, name)
        for name, times in samples.items():
            entries[name].update(best=min(times), median=statistics.median(times))
        flops, bandwidth = map(max, zip(*ceilings, strict=True))
        result = {
            "contenders": entries,
            "flops_per_second": flops,
            "bytes_per_second": bandwidth,
            "floor": max(workload.flops / flops, workload.bytes / bandwidth),
        }
        if workload.must_extra_bytes is not None or workload.must_ratio:
            result |= self._call("tilefuse", worker.memory_of, workload)
        return result
