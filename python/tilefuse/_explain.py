"""`explain` and its result. PyTorch is imported only when it is called."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tilefuse._extras import needs_extra
from tilefuse._graph import drawing
from tilefuse._text import on_one_line


@dataclass(frozen=True)
class Explanation:
    """Both tables go by an operator's module, if it has one, and its name in PyTorch's graph."""

    fused: dict[str, tuple[str, ...]]
    """For each fused kernel, the patterns that made it."""
    unfused: dict[str, str]
    """Why each of these runs by itself, or stays with PyTorch."""
    graphs: int
    """More than one if torch.compile had to break the function up."""
    native_calls: int
    bytes_saved: int
    """Of intermediate tensors that are no longer written, in one call."""
    records_gradients: bool
    dot: str = field(repr=False)
    """The graph before and after, in Graphviz's language."""

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Writes a .dot file or, with Graphviz installed, a .svg, .png or .pdf."""
        drawing.draw(self.dot, path)

    def __str__(self) -> str:
        lines = [
            f"tilefuse: graphs {self.graphs}, native calls {self.native_calls}, "
            f"fused kernels {len(self.fused)}, bytes saved {self.bytes_saved:,}"
        ]
        if self.records_gradients:
            lines.append(
                "  A gradient needs many intermediates; under torch.no_grad() more may fuse."
            )
        fused = {name: ", ".join(patterns) for name, patterns in self.fused.items()}
        for verb, table in (("fused", fused), ("unfused", self.unfused)):
            alike = Counter(
                (_in_any_layer(name), _in_any_layer(text)) for name, text in table.items()
            )
            for (name, text), count in alike.items():
                times = f" (x{count})" if count > 1 else ""
                lines.append(on_one_line(f"  {verb:8}{name}{times}: {text}"))
        return "\n".join(lines)


def _in_any_layer(text: str) -> str:
    return re.sub(r"(?<=\w)_\d+\b", "", re.sub(r"(?<=\.)\d+(?=[.:])", "*", text))


def explain(
    fn: Callable[..., Any], /, *example_inputs: Any, **example_keywords: Any
) -> Explanation:
    """What `torch.compile(fn, backend="tilefuse")` fuses for these inputs, what not, and why.

    It calls `fn` once, with gradients on or off as they are, and empties torch.compile's caches.
    """
    if not callable(fn):
        raise TypeError(f"explain: fn is a {type(fn).__name__}; expected a function or a module")
    with needs_extra("explain"):
        from tilefuse._graph import explaining

    return explaining.explain(fn, example_inputs, example_keywords)
