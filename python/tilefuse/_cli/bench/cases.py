"""The inputs and right answers that all contenders share, and the form of an entry."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from tilefuse import _native
from tilefuse._ceilings import seconds_of
from tilefuse._cli.bench.workloads import Workload

CHECKED_ROWS = 8
MIN_SAMPLE_SECONDS = 0.004


@dataclass
class Entry:
    name: str
    sample: Callable[[], float]
    """Runs it, and returns the seconds per call."""
    answer: Any
    """To be compared with `right_answer`."""
    packing_seconds: float | None = None
    right: Any = None
    """In place of `right_answer`."""
    work: float = 1
    """As a multiple of the workload's."""
    bytes_written: int | None = None
    """To tensors, by all of its steps."""


Entries = Iterator[Entry]


def timed(name: str, call: Callable[[Any], Any], operands: Sequence[Any] = (None,)) -> Entry:
    """An entry whose calls take the operands in turn, so that each is out of the cache again."""
    turns = itertools.cycle(operands)
    answer = call(next(turns))
    # Short calls are timed in batches, to rise above the clock's own cost.
    count = math.ceil(MIN_SAMPLE_SECONDS / seconds_of(lambda: call(next(turns))))

    def sample() -> float:
        batch = list(itertools.islice(turns, count))
        start = time.perf_counter()
        for operand in batch:
            call(operand)
        return (time.perf_counter() - start) / count

    return Entry(name, sample, answer)


def cold_copies(nbytes: int) -> int:
    """How many copies total twice the last-level cache."""
    return math.ceil(2 * int(_native.host()["l3"]) / nbytes)


def inputs(workload: Workload) -> list[Any]:
    shapes: list[tuple[int, ...]]
    match workload.kind, workload.sizes:
        case "linear" | "quantized", (rows, depth, columns):
            shapes = [(rows, depth), (columns, depth), (columns,)]
        case "conv", (channels, outputs, size, taps, _, axes):
            shapes = [
                (1, channels, *[size] * axes),
                (outputs, channels, *[taps] * axes),
                (outputs,),
            ]
        case "attention", (batch, heads, kv_heads, queries, keys, dim, _):
            shapes = [(batch, heads, queries, dim), *[(batch, kv_heads, keys, dim)] * 2]
        case "norm", (rows, width):
            shapes = [(rows, width), (rows, width), (width,)]
        case "tiny_rms_norm", _:
            shapes = [(1, 16), (16,)]
        case "tiny_linear", _:
            shapes = [(1, 16), (16, 16)]
        case "tiny_attention", _:
            shapes = [(1, 1, 1, 16)] * 3
        case _:
            raise ValueError(f"{workload.name} has no tensors of its own")
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in shapes]
    if workload.kind in ("linear", "quantized", "conv"):
        tensors[1] /= math.sqrt(tensors[1][0].numel())
    return [tensor.to(getattr(torch, workload.dtype)) for tensor in tensors]


def last_rows(tensor: Any) -> Any:
    return torch.as_tensor(tensor)[..., -CHECKED_ROWS:, :].double()


def right_with(workload: Workload, dequantized: Any) -> Any:
    """Each library rounds weights in its own way, and is checked against what it made of them."""
    x, _, bias = inputs(workload)
    weight = torch.as_tensor(dequantized).double()
    return functional.gelu(functional.linear(last_rows(x), weight, bias.double()))


def torch_conv(workload: Workload, x: Any, weight: Any, bias: Any) -> Any:
    *_, stride, axes = workload.sizes
    if axes == 1:
        return functional.gelu(functional.conv1d(x, weight, bias, stride, 1))
    return functional.conv2d(x, weight, bias, stride)


def round_to_nearest(weight: Any, levels: int, group: int) -> tuple[Any, Any, Any]:
    """For peers: signed codes, scales [out, groups], and the values that they stand for."""
    padded = functional.pad(weight.float(), (0, -weight.shape[1] % group)).unflatten(1, (-1, group))
    scales = (padded.abs().amax(2, True) / levels).bfloat16().float()
    codes = (padded / scales).round().clamp(-levels, levels)
    return codes.flatten(1).int(), scales[..., 0], (codes * scales).flatten(1)[:, : weight.shape[1]]


@functools.cache
def right_answer(workload: Workload) -> Any:
    """The last rows of the result in float64."""
    first, *others = inputs(workload)
    if workload.kind == "conv":
        return last_rows(torch_conv(workload, *(tensor.double() for tensor in (first, *others))))
    x, rest = last_rows(first), [tensor.double() for tensor in others]
    if workload.kind == "linear":
        return functional.gelu(functional.linear(x, *rest))
    if workload.kind == "tiny_linear":
        return functional.linear(x, *rest)
    if workload.kind.endswith("attention"):
        keep = torch.ones(x.shape[2], rest[0].shape[2], dtype=torch.bool)
        if workload.sizes and workload.sizes[-1]:
            keep = keep.tril(keep.shape[1] - keep.shape[0])
        return functional.scaled_dot_product_attention(x, *rest, keep, enable_gqa=True)
    if workload.kind == "norm":
        x = x + last_rows(rest[0])
    return functional.rms_norm(x, x.shape[-1:], rest[-1], 1e-6)
