"""One record for each operator call, and what they add up to."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilefuse import _native
from tilefuse._reports import roofline, summaries, trace
from tilefuse._reports.summaries import Ceilings, Summary


@dataclass(frozen=True)
class Record:
    op: str
    seconds: float
    flops: int
    """What the mathematics needs: a multiply-add is two, and causal attention is a triangle."""
    bytes: int
    """Each input and output counted once."""
    start: float = 0.0
    """On the clock of `time.monotonic`."""
    unit: str = "float32"
    """The multiply-add that it ran on."""
    plan: str = ""
    threads: int = 1
    spans: tuple[tuple[int, float, float], ...] = ()
    """Of work that was shared out: the worker, its start within the call, and its seconds."""
    label: str = ""


class Profile:
    """Records the calls that this thread makes inside a `with` block. Profiles may nest."""

    def __init__(self) -> None:
        self._recorder: _native.Recorder | None = None
        self._finished: list[Record] = []
        self._labels: list[tuple[int, int, str]] = []
        self._ceilings = Ceilings()

    @property
    def records(self) -> list[Record]:
        """The calls so far, in order."""
        running = self._recorder.records() if self._recorder else []
        records = self._finished + [Record(*fields) for fields in running]
        for first, end, text in self._labels:  # Inner ones first.
            records[first:end] = (
                replace(r, label=f"{text}/{r.label}" if r.label else text)
                for r in records[first:end]
            )
        return records

    def _count(self) -> int:
        return len(self._finished) + (self._recorder.count() if self._recorder else 0)

    @contextlib.contextmanager
    def label(self, text: str) -> Iterator[None]:
        """Labels the calls of a `with` block, when it ends. Nested labels are joined by /."""
        if not isinstance(text, str):
            raise TypeError(f"label: text is a {type(text).__name__}; expected a str")
        first = self._count()
        try:
            yield
        finally:
            self._labels.append((first, self._count(), text))

    def summary(self) -> list[Summary]:
        """By label, operator and plan, the slowest first. It takes a moment to measure ceilings."""
        if self._recorder:
            raise RuntimeError("profile: it is still recording; sum it up after the with block")
        return summaries.summarize(self.records, self._ceilings)

    def table(self) -> str:
        """The summary as text."""
        return summaries.as_table(self.summary())

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a .json file that Perfetto opens, with a track for each worker."""
        trace.save(self.records, path)

    def draw_roofline(self, path: str | os.PathLike[str]) -> None:
        """Draws the summary under the machine's ceilings, as a .png, .svg or .pdf file."""
        roofline.draw(self.summary(), self._ceilings, path)

    def __enter__(self) -> "Profile":
        if self._recorder:
            raise RuntimeError("profile: this profile is already recording; nest a new one")
        self._recorder = _native.Recorder()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._recorder:
            self._finished += (Record(*fields) for fields in self._recorder.records())
        self._recorder = None


def profile() -> Profile:
    """Use as `with tilefuse.profile() as p:`, then read `p.records` or print `p.table()`."""
    return Profile()
