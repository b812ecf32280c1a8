"""Tables and JSON go to standard output; progress and remarks go to standard error."""

import json
import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """Shows control characters instead of letting a prompt or a model drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: object) -> None:
    """NaN and infinity, which JSON lacks, become null."""
    print(json.dumps(_finite(value), indent=2))


def print_table(
    title: str, rows: Iterable[Sequence[object]], header: Sequence[str] | None = None
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=header is not None, show_edge=False)
    for index, name in enumerate(header or ("", "")):
        table.add_column(name, justify="right" if header and index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 140)
    console.print(Text(printable(title), style="bold"), table, "")


def progress_bar() -> Progress:
    # Redrawn only when told: a thread that redraws by the clock would disturb the timings.
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        disable=not sys.stderr.isatty(),
    )
