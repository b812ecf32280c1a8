"""Each operator's speed against its operations for a byte, under the machine's ceilings."""

from typing import Any

from tilefuse._extras import needs_extra
from tilefuse._files.access import in_place_of, output_file
from tilefuse._reports.summaries import Ceilings, Summary, name_of

_MOST_NAMED = 10
_LONGEST_NAME = 50


def draw(summaries: list[Summary], ceilings: Ceilings, given: object) -> None:
    path = output_file("draw_roofline", given, (".png", ".svg", ".pdf"))
    with needs_extra("draw_roofline"):
        from matplotlib.figure import Figure
    points = [s for s in summaries if s.flops and s.bytes]
    if not points:
        raise ValueError("draw_roofline: no call did any arithmetic; expected one that did")
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    intensities = [s.flops / s.bytes for s in points]
    handles: list[Any] = []
    names = []
    for unit, style in zip(sorted({s.unit for s in points}), ("-", "--", ":", "-."), strict=False):
        peak = ceilings.operations(unit)
        ridge = peak / ceilings.bandwidth
        low, high = min(*intensities, ridge) / 3, max(*intensities, ridge) * 3
        heights = [rate / 1e9 for rate in (low * ceilings.bandwidth, peak, peak)]
        handles += axes.loglog([low, ridge, high], heights, style, color="gray")
        names.append(f"ceiling, {unit}")
    for place, (summary, intensity) in enumerate(zip(points, intensities, strict=True)):
        size = 20 + 300 * summary.seconds / points[0].seconds
        color = f"C{place}" if place < _MOST_NAMED else "lightgray"
        dot = axes.scatter(intensity, summary.flops / summary.seconds / 1e9, size, color, alpha=0.8)
        if place < _MOST_NAMED:
            handles.append(dot)
            names.append(name_of(summary)[-_LONGEST_NAME:])
    axes.set(
        xlabel="operations for a byte", ylabel="GOP/s", title="A dot's area grows with its time"
    )
    # Set afterwards, as matplotlib drops a label that starts with _, and reads $ as mathematics.
    legend = figure.legend(
        handles, ["-"] * len(names), loc="outside right upper", frameon=False, markerscale=0.6
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False, usetex=False)
    with in_place_of(path) as draft:
        figure.savefig(draft, dpi=100)
