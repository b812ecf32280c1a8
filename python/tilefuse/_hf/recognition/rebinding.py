"""Copies of a function that see other values for some global names. The original is untouched."""

import types
from typing import Any


class _Globals(dict[str, Any]):
    def __init__(self, original: dict[str, Any], names: dict[str, Any]) -> None:
        # The interpreter looks for the names with underscores without asking `__missing__`.
        super().__init__({key: original[key] for key in original if key.startswith("__")} | names)
        self._original = original

    def __missing__(self, name: str) -> Any:
        return self._original[name]


def _holds(cell: types.CellType, value: object) -> bool:
    return cell != types.CellType() and cell.cell_contents is value


def rebound(function: Any, names: dict[str, Any]) -> Any:
    """Its decorators are copied too, and wrap the copy."""
    inner = getattr(function, "__wrapped__", None)
    scope, cells = function.__globals__, function.__closure__
    if inner is None:
        scope = _Globals(scope, names)
    else:
        new = types.CellType(rebound(inner, names))
        cells = tuple(new if _holds(cell, inner) else cell for cell in cells or ())
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def home_of(function: Any) -> str:
    """The module whose code it is, or that of its first decorator from outside the libraries."""
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return home_of(inner) if inner is not None and is_library(home) else home


def is_library(module_name: str) -> bool:
    """transformers decorates its attention with `kernels`."""
    return module_name.startswith(("torch.", "transformers.", "kernels."))
