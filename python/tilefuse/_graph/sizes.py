"""PyTorch's symbolic sizes, as the polynomials that a native graph takes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch.fx import Node


class DeclinedError(Exception):
    """An operator stays with PyTorch. The message says why."""


def exact(size: Any) -> Any:
    """As a sympy expression. Comparing those adds no guard, where comparing sizes would."""
    size = size.meta["val"] if isinstance(size, Node) else size
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def shape_of(node: Node) -> list[Any]:
    return [exact(size) for size in node.meta["val"].shape]


def example(size: Any) -> int:
    """Its value in the call that is being compiled."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    if hint is None:
        raise DeclinedError("a size depends on a tensor's values")
    return int(hint)


class Sizes:
    """A part of a size that is no polynomial, such as a quotient, becomes a symbol of its own."""

    def __init__(self, placeholders: Iterable[Node]) -> None:
        self.sources: dict[Any, tuple[Node, int | None]] = {}
        """For each symbol, the input that is it, or that has it as this axis."""
        for node in placeholders:
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt):
                self.sources[exact(value)] = (node, None)
            for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                self.sources.setdefault(exact(size), (node, axis))
        self._names: dict[Any, str] = {}
        self._texts: dict[Any, tuple[str, frozenset[Any]]] = {}

    def text(self, size: Any, atoms: set[Any]) -> int | str:
        """`atoms` gets the parts whose values a run needs."""
        if size.is_Integer:
            return int(size)
        if size not in self._texts:
            found: set[Any] = set()
            terms = sympy.Add.make_args(sympy.expand(size, deep=False))
            text = " ".join(self._term(term, found) for term in terms).removeprefix("+ ")
            self._texts[size] = (text, frozenset(found))
        atoms |= self._texts[size][1]
        return self._texts[size][0]

    def _term(self, term: Any, atoms: set[Any]) -> str:
        coefficient, rest = term.as_coeff_Mul()
        if not coefficient.is_Integer:
            coefficient, rest = 1, term
        factors = [str(abs(coefficient))]
        for factor in () if rest == 1 else sympy.Mul.make_args(rest):
            base, power = factor.as_base_exp()
            if not (power.is_Integer and power > 0):
                base, power = factor, 1
            if not base.is_integer or not base.free_symbols <= self.sources.keys():
                raise DeclinedError("a size does not follow from the inputs' sizes")
            atoms.add(base)
            name = self._names.setdefault(
                base, base.name if base.is_Symbol else f"n{len(self._names)}"
            )
            factors += [name] * power
        return ("- " if coefficient < 0 else "+ ") + " * ".join(factors)

    def evaluator(self, atoms: set[Any]) -> tuple[list[Any], Callable[..., dict[str, int]]]:
        """The symbols that the atoms have, and a function from their values to the atoms'."""
        symbols = sorted({symbol for atom in atoms for symbol in atom.free_symbols}, key=str)
        named = {self._names[atom]: atom for atom in atoms}

        @functools.lru_cache(64)
        def lengths(*values: int) -> dict[str, int]:
            known = dict(zip(symbols, map(sympy.Integer, values), strict=True))
            return {name: int(atom.xreplace(known)) for name, atom in named.items()}

        return symbols, lengths
