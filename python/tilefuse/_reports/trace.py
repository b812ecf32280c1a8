"""Records in the JSON format of Chrome's tracer, which Perfetto reads."""

import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tilefuse._files.access import in_place_of, output_file

if TYPE_CHECKING:
    from tilefuse._profile import Record


def _events(records: list["Record"]) -> Iterator[dict[str, Any]]:
    workers = sorted({span[0] for record in records for span in record.spans})
    for track, name in [(1, "calls"), *((worker + 2, f"worker {worker}") for worker in workers)]:
        yield {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}
    origin = min((record.start for record in records), default=0)
    for record in records:
        name = f"{record.label}: {record.op}" if record.label else record.op
        facts = {
            "flops": record.flops,
            "bytes": record.bytes,
            "plan": record.plan,
            "unit": record.unit,
        }
        for worker, start, seconds in [(-1, 0.0, record.seconds), *record.spans]:
            times = {"ts": (record.start - origin + start) * 1e6, "dur": seconds * 1e6}
            yield {
                "ph": "X",
                "name": name,
                "tid": worker + 2,
                **times,
                "args": facts if worker < 0 else {},
            }


def save(records: list["Record"], given: object) -> None:
    path = output_file("save_trace", given, (".json",))
    events = [{**event, "pid": os.getpid()} for event in _events(records)]
    with in_place_of(path) as draft:
        draft.write_text(json.dumps({"traceEvents": events}))
