"""The operators of plug-ins, in `torch.ops.tilefuse_plugins`. They have no gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from tilefuse import _native
from tilefuse._registry import Definition, TensorSpec, definitions
from tilefuse._torch.library import define, native

NAMESPACE = "tilefuse_plugins"
DEFINED: dict[str, Definition] = {}

_LIBRARY = torch.library.Library(NAMESPACE, "DEF")


def _one_or_all(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _symbols_of(spec: TensorSpec) -> set[str]:
    return {symbol for size in spec.sizes for symbols, _ in size for symbol in symbols}


def _empty_results(op: Definition, tensors: tuple[Any, ...], values: tuple[Any, ...]) -> Any:
    """Only a length from the operator's `infer` makes a compiler fix the others."""
    lengths = {key: v for key, v in zip(op.kinds, values, strict=True) if op.kinds[key] is int}
    types: dict[str, Any] = {}
    leads = []
    for spec, tensor in zip(op.inputs, tensors, strict=True):
        if tensor is None:
            continue
        split = tensor.ndim - len(spec.sizes)
        if split < 0 or (split > 0 and not spec.has_lead):
            raise ValueError(
                f"{op.name}: {spec.name} has {tensor.ndim} axes; expected {len(spec.sizes)}"
            )
        types.setdefault(spec.type, tensor.dtype)
        leads += [tensor.shape[:split]] * spec.has_lead
        for size, length in zip(spec.sizes, tensor.shape[split:], strict=True):
            match size:
                case [([symbol], 1), ([], 0)]:
                    lengths.setdefault(symbol, length)
    if any(_symbols_of(spec) - lengths.keys() for spec in op.outputs):
        lengths = _native.inferred_lengths(
            op.name, {key: int(n) for key, n in lengths.items()}, values
        )

    def empty(spec: TensorSpec) -> Tensor:
        sizes = (
            sum(n * math.prod(lengths[s] for s in symbols) for symbols, n in size)
            for size in spec.sizes
        )
        dtype = types.get(spec.type) or getattr(torch, spec.type)
        return tensors[0].new_empty([*(leads[0] if spec.has_lead else ()), *sizes], dtype=dtype)

    return _one_or_all([*map(empty, op.outputs)])


def _define(op: Definition) -> None:
    count = len(op.inputs)
    formals = [f"Tensor{'?' * spec.optional} {spec.name}" for spec in op.inputs]
    formals += (f"{kind.__name__} {name}" for name, kind in op.kinds.items())
    results = ", ".join(["Tensor"] * len(op.outputs))
    define(
        f"{op.name}({', '.join(formals)}) -> ({results})",
        kernel=lambda *given: _one_or_all(
            native("custom", op.name, given[:count], given[count:], None)
        ),
        shape=lambda *given: _empty_results(op, given[:count], given[count:]),
        recorded=None,
        library=_LIBRARY,
    )


def define_new_operators() -> None:
    for name, op in definitions().items():
        if not op.is_built_in and name not in DEFINED:
            _define(op)
            DEFINED[name] = op


define_new_operators()
