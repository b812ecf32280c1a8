"""Judging a workload's timings against its target, and showing them."""

import math
from pathlib import Path
from typing import Any

from tilefuse._cli.bench.workloads import Workload
from tilefuse._cli.info import describe
from tilefuse._cli.output import print_table
from tilefuse._files.access import in_place_of
from tilefuse._text import format_bytes, format_seconds

Row = dict[str, Any]


def judge(workload: Workload, timings: dict[str, Any], isa: str) -> Row:
    contenders = timings["contenders"]
    ours = contenders["tilefuse"]["best"] if contenders else math.nan
    peers = {name: c["best"] for name, c in contenders.items() if c["library"] != "tilefuse"}
    best_peer = min(peers, key=peers.__getitem__, default=None)
    share = timings["floor"] / ours if timings["floor"] else None

    if workload.variant and workload.must_multiple:
        rival = contenders[workload.rival]
        multiple = rival["best"] / rival["work"] / ours
        must, reached = f"{workload.must_multiple:.2f}x {workload.rival}", f"{multiple:.2f}x"
        met = multiple >= workload.must_multiple
    elif workload.must_share:
        must, reached = f"{workload.must_share:.0%} of ceiling", f"{share:.0%}"
        met = timings["floor"] / ours >= workload.must_share and ours <= min(
            peers.values(), default=ours
        )
    elif workload.must_multiple:
        # The multiples were set on AVX2. Elsewhere the must is to be no slower than the best peer.
        wanted, rival = (workload.must_multiple, workload.rival) if isa == "avx2" else (1, "")
        multiple = min((t for n, t in peers.items() if n.startswith(rival)), default=0) / ours
        must = f"{wanted}x {rival or 'best peer'}"
        reached = f"{multiple:.2f}x" if multiple else "no such peer"
        met = multiple >= wanted
    elif workload.must_seconds:
        must, reached = f"under {format_seconds(workload.must_seconds)}", format_seconds(ours)
        met = ours < workload.must_seconds
    elif workload.must_ratio:
        must, reached = (
            f"at most {workload.must_ratio}x {workload.rival}",
            f"{timings['ratio']:.3f}x",
        )
        met = timings["ratio"] <= workload.must_ratio
    elif "peak_bytes" in timings:
        must = f"PyTorch's peak, {format_bytes(timings['peer_peak_bytes'])}"
        reached, met = format_bytes(timings["peak_bytes"]), timings["extra_bytes"] <= 0
    else:
        limit = workload.must_extra_bytes or 0
        must, reached = f"{limit // 10**6} MB more memory", format_bytes(timings["extra_bytes"])
        met = timings["extra_bytes"] <= limit
    return {
        "workload": workload.name,
        "tokens": workload.tokens,
        "counted": workload.counted,
        "unit": workload.unit,
        **timings,
        "share_of_ceiling": share,
        "best_peer": best_peer,
        "speedup": peers[best_peer] / ours if best_peer else None,
        "must": must,
        "reached": reached,
        "met": met,
    }


def _times(row: Row, name: str) -> str:
    best, median = (row["contenders"][name][key] for key in ("best", "median"))
    if row["tokens"]:
        return f"{row['tokens'] / best:.1f} ({row['tokens'] / median:.1f}) {row['counted']}/s"
    return f"{format_seconds(best)} ({format_seconds(median)})"


def print_rows(machine: dict[str, Any], rows: list[Row]) -> None:
    print_table(
        "Every contender",
        (
            (
                row["workload"] if name == "tilefuse" else "",
                name,
                _times(row, name),
                f"{entry['error']:.0e}",
                format_seconds(entry["packing_seconds"]) if entry["packing_seconds"] else "",
                format_bytes(entry["bytes_written"]) if entry["bytes_written"] else "",
            )
            for row in rows
            for name, entry in row["contenders"].items()
        ),
        ("workload", "contender", "best (median)", "error", "preparing", "writes"),
    )
    rates = {
        row["unit"]: row["flops_per_second"]
        for row in sorted(rows, key=lambda row: row["flops_per_second"])
    }
    ceilings = ", ".join(f"{rate / 1e9:.0f} GOP/s in {unit}" for unit, rate in rates.items())
    bandwidth = max(row["bytes_per_second"] for row in rows)
    print_table(
        f"{describe(machine)}: up to {ceilings}, and {bandwidth / 1e9:.0f} GB/s",
        (
            (
                row["workload"],
                f"{row['share_of_ceiling']:.0%}" if row["share_of_ceiling"] else "",
                f"{row['speedup']:.2f}x" if row["speedup"] else "",
                row["must"],
                f"{row['reached']}, {'met' if row['met'] else 'MISSED'}",
            )
            for row in rows
        ),
        ("workload", "of ceiling", "over best peer", "must", "result"),
    )


def draw_chart(machine: dict[str, Any], rows: list[Row], path: Path) -> None:
    """Each library's best entry, as a share of the ceiling."""
    from matplotlib.figure import Figure

    styles = {
        "tilefuse": ("tilefuse", "#d1495b"),
        "torch": ("PyTorch", "#00798c"),
        "onnxruntime": ("ONNX Runtime", "#edae49"),
        "llama_cpp": ("llama.cpp", "#8d96a3"),
    }
    rows = [row for row in rows if row["floor"] and "unfused" not in row["workload"]]
    figure = Figure(figsize=(9, 1.4 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (library, (label, color)) in enumerate(styles.items()):
        bars = {
            index + (place - 1.5) * 0.21: 100 * row["floor"] / min(times)
            for index, row in enumerate(rows)
            if (times := [c["best"] for c in row["contenders"].values() if c["library"] == library])
        }
        if bars:
            axes.barh(list(bars), list(bars.values()), height=0.21, label=label, color=color)
    axes.set_yticks(range(len(rows)), [row["workload"] for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set_xlabel("% of the machine's ceiling (longer is faster)")
    axes.set_title(describe(machine), fontsize=10, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    with in_place_of(path) as draft:
        figure.savefig(draft, dpi=100)
