"""Graphs in Graphviz's language, and as pictures."""

import shutil
import subprocess
from collections.abc import Hashable
from dataclasses import dataclass

from tilefuse._files.access import in_place_of, output_file
from tilefuse._text import on_one_line

_COLORS = {"value": "#ffffff", "torch": "#d9e7ea", "native": "#f8e3e6", "fused": "#eeb1b9"}
_FORMATS = (".dot", ".svg", ".png", ".pdf")
_LONGEST_LINE = 120


@dataclass
class Box:
    keys: list[Hashable]
    """By which others name it as an operand."""
    operands: list[Hashable]
    lines: tuple[str, ...]
    kind: str


def _quoted(line: str) -> str:
    """Graphviz would read backslashes and HTML's entities, even between quotes."""
    line = on_one_line(line)
    line = line if len(line) <= _LONGEST_LINE else f"...{line[-_LONGEST_LINE:]}"
    return line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def as_dot(sides: dict[str, list[Box]]) -> str:
    lines = [
        "digraph tilefuse {",
        'node [shape=box style="filled,rounded" fontname=Helvetica fontsize=10]',
    ]
    for title, boxes in sides.items():
        lines.append(f"subgraph cluster_{title} {{ label={title} fontname=Helvetica color=gray")
        places = {key: place for place, box in enumerate(boxes) for key in box.keys}
        for place, box in enumerate(boxes):
            label = "\\n".join(_quoted(line) for line in box.lines if line)
            lines.append(f'{title}{place} [label="{label}" fillcolor="{_COLORS[box.kind]}"]')
            sources = dict.fromkeys(places[key] for key in box.operands if key in places)
            lines += (f"{title}{source} -> {title}{place}" for source in sources)
        lines.append("}")
    return "\n".join([*lines, "}", ""])


def draw(dot: str, given: object) -> None:
    path = output_file("draw", given, _FORMATS)
    content = dot.encode()
    if path.suffix.lower() != ".dot":
        program = shutil.which("dot")
        if program is None:
            raise FileNotFoundError(
                "draw: found no program 'dot'; install Graphviz, or draw to a .dot file"
            )
        done = subprocess.run(
            [program, f"-T{path.suffix[1:].lower()}"], input=content, capture_output=True
        )
        if done.returncode != 0:
            raise OSError(f"draw: Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
        content = done.stdout
    with in_place_of(path) as draft:
        draft.write_bytes(content)
