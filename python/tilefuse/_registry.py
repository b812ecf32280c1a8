"""The registered operators, and plug-ins that add to them."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from tilefuse import _native
from tilefuse._dispatch import dispatch
from tilefuse._files.access import as_path

_KINDS = (float, int, bool, str)


class TensorSpec(NamedTuple):
    name: str
    type: str
    optional: bool
    has_lead: bool
    sizes: list[list[tuple[list[str], int]]]
    """Each a sum of products of symbols, with their coefficients."""


class Definition:
    def __init__(self, name: str, summary: str, is_built_in: bool, *specs: Any) -> None:
        self.name, self.summary, self.is_built_in = name, summary, is_built_in
        self.inputs, self.outputs = ([TensorSpec(*spec) for spec in some] for some in specs[:2])
        self.kinds: dict[str, type] = {name: _KINDS[kind] for name, kind, _ in specs[2]}
        self.defaults = {
            name: None if is_built_in and value == "" else self.kinds[name](value)
            for name, _, value in specs[2]
        }


def definitions() -> dict[str, Definition]:
    return {fields[0]: Definition(*fields) for fields in _native.describe_operators()}


@dataclass(frozen=True)
class Operator:
    """Its arguments as C and C++ name them. A custom operator has the same ones in Python."""

    name: str
    summary: str
    is_built_in: bool
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    optional: frozenset[str]
    """Those of the inputs and outputs that need not be given."""
    attributes: dict[str, Any]
    """With their defaults. None is the operator's own choice, or off."""


def operators() -> dict[str, Operator]:
    """Every registered operator: the built-in ones, then those of plug-ins."""
    return {
        name: Operator(
            name,
            op.summary,
            op.is_built_in,
            tuple(spec.name for spec in op.inputs),
            tuple(spec.name for spec in op.outputs),
            frozenset(spec.name for spec in op.inputs + op.outputs if spec.optional),
            op.defaults,
        )
        for name, op in definitions().items()
    }


def _function_for(op: Definition) -> Callable[..., Any]:
    name, defaults, has_one_result = op.name, op.defaults, len(op.outputs) == 1
    inputs = tuple(spec.name for spec in op.inputs)
    keywords = (*inputs, *defaults, *["out"] * has_one_result)

    def function(*given: Any, **named: Any) -> Any:
        if len(given) > len(inputs):
            raise TypeError(f"{name}: it got {len(given)} inputs; expected {', '.join(inputs)}")
        for key in named:
            if key not in keywords[len(given) :]:
                raise TypeError(
                    f"{name}: it got {key}=; expected any of {', '.join(keywords[len(given) :])}"
                )
        tensors = (*given, *[named.get(key) for key in inputs[len(given) :]])
        values = tuple([named.get(key, default) for key, default in defaults.items()])
        results = dispatch("custom", name, tensors, values, named.get("out"))
        return results[0] if has_one_result else tuple(results)

    settings = (f"{key}={default!r}" for key, default in defaults.items())
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{name}({', '.join([*inputs, *settings])})\n\n{op.summary}"
    return function


def load_plugin(path: str | os.PathLike[str]) -> SimpleNamespace:
    """Registers the operators of a plug-in, and returns an object that has a function for each.

    They take inputs by position or name, attributes by name and, with one result, `out=`. A plug-in
    is native code, so load only one that you trust.
    """
    file = as_path("load_plugin", "path", path)
    if not file.is_file():
        raise FileNotFoundError(f"load_plugin: {file} is no file; expected a shared library")
    names, known = _native.load_plugin(os.fsencode(file.absolute())), definitions()
    if "torch" in sys.modules:
        from tilefuse._torch import custom

        custom.define_new_operators()
    return SimpleNamespace(**{name: _function_for(known[name]) for name in names})
