"""Records, summed and set against the machine's ceilings."""

import functools
import io
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilefuse import _ceilings
from tilefuse._text import format_bytes, format_seconds, on_one_line

if TYPE_CHECKING:
    from tilefuse._profile import Record

# Below this for a call, neither ceiling matters beside the cost of starting it.
_SHORTEST_WORK = 1e-6


class Ceilings:
    """Each is measured when it is first needed."""

    def __init__(self) -> None:
        self.operations = functools.cache(_ceilings.operations_per_second)

    @functools.cached_property
    def bandwidth(self) -> float:
        return _ceilings.bytes_per_second(_ceilings.memory_past_the_caches())


@dataclass(frozen=True)
class Summary:
    label: str
    op: str
    plan: str
    unit: str
    calls: int
    seconds: float
    flops: int
    bytes: int
    share_of_ceiling: float
    """The least time that its operations or bytes need, over its time. In cache it can pass 1."""
    bound: str
    """Which is the longer: "arithmetic" or "memory". "overhead" if neither takes a microsecond."""
    balance: float
    """The share of its threads' time in which they worked."""


def _thread_seconds(record: "Record") -> float:
    """Outside the parts that were shared out, one thread worked."""
    shared = end = 0.0
    for _, start, seconds in sorted(record.spans, key=lambda span: span[1]):
        shared += max(start + seconds - max(start, end), 0)
        end = max(end, start + seconds)
    return record.seconds - shared + sum(span[2] for span in record.spans)


def _summary(
    key: tuple[str, str, str, str], records: list["Record"], ceilings: Ceilings
) -> Summary:
    seconds = max(sum(record.seconds for record in records), 1e-12)
    flops, nbytes = sum(r.flops for r in records), sum(r.bytes for r in records)
    floors = {
        "memory": nbytes / ceilings.bandwidth,
        "arithmetic": flops and flops / ceilings.operations(key[3]),
    }
    bound, floor = max(floors.items(), key=lambda item: item[1])
    available = max(sum(record.seconds * record.threads for record in records), 1e-12)
    balance = sum(map(_thread_seconds, records)) / available
    bound = bound if floor >= _SHORTEST_WORK * len(records) else "overhead"
    return Summary(*key, len(records), seconds, flops, nbytes, floor / seconds, bound, balance)


def summarize(records: list["Record"], ceilings: Ceilings) -> list[Summary]:
    groups = defaultdict(list)
    for record in records:
        groups[record.label, record.op, record.plan, record.unit].append(record)
    found = (_summary(key, group, ceilings) for key, group in groups.items())
    return sorted(found, key=lambda summary: -summary.seconds)


def name_of(summary: Summary) -> str:
    return on_one_line(f"{summary.label}: {summary.op}" if summary.label else summary.op)


def as_table(summaries: list[Summary]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in (
        "operator",
        "calls",
        "time",
        "GFLOP",
        "bytes",
        "of ceiling",
        "bound by",
        "balance",
        "plan",
    ):
        table.add_column(
            name,
            justify="left" if name in ("operator", "bound by", "plan") else "right",
            overflow="fold",
        )
    for s in summaries:
        cells = (
            name_of(s),
            str(s.calls),
            format_seconds(s.seconds),
            f"{s.flops / 1e9:.3g}",
            format_bytes(s.bytes),
            f"{s.share_of_ceiling:.0%}",
            s.bound,
            f"{s.balance:.0%}",
            s.plan,
        )
        table.add_row(*map(Text, cells))
    text = io.StringIO()
    Console(file=text, width=240, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
