"""The roofline plot, as an SVG element that the page's style sheet colours."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement

from tcsched._tools.bench.results import AnyResults, Row

_WIDTH, _HEIGHT = 900, 460
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 765, 20, 405
_LABEL_ROOM = (14, 10)  # a row's number is left out if a mark or another number is this near its middle


def add(parent: Element, tag: str, text: str | None = None, kind: str | None = None, **attributes: object) -> Element:
    """A child element, with `kind` as its class. The serialiser escapes its text and attributes."""
    shown = {key: f"{value:.1f}" if isinstance(value, float) else str(value) for key, value in attributes.items()}
    child = SubElement(parent, tag, {**shown, **({"class": kind} if kind else {})})
    child.text = text
    return child


def add_plot(parent: Element, results: AnyResults) -> None:
    """Both axes are logarithmic. A point carries its row's number, and links to the row. Fallbacks have none."""
    rows: Sequence[Any] = results.ops
    points = [(number, row, row.tflops) for number, row in enumerate(rows, start=1) if row.tflops and row.accumulate]
    if not points:
        return
    slope = results.dram_gb_per_s / 1000  # TFLOP/s for each FLOP a byte
    accumulators = {row.peak_tflops: row.accumulate for _, row, _ in points}
    peaks = sorted(accumulators)
    theirs = [
        (row, tflops * (row.seconds or 0) / row.vendor_seconds)
        for _, row, tflops in points
        if isinstance(row, Row) and row.vendor_seconds
    ]
    intensities = [*(row.flops_per_byte for _, row, _ in points), peaks[0] / slope / 2, 2 * peaks[-1] / slope]
    x, x_ticks = _log_axis(intensities, _LEFT, _RIGHT)
    rates = [*(rate for _, _, rate in points), *(rate for _, rate in theirs), x_ticks[0] * slope, 1.1 * peaks[-1]]
    y, y_ticks = _log_axis(rates, _BOTTOM, _TOP)

    svg = add(parent, "svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    add(svg, "title", f"Roofline of {results.timing} times")
    for tick in x_ticks:
        add(svg, "line", kind="grid", x1=x(tick), x2=x(tick), y1=_TOP, y2=_BOTTOM)
        add(svg, "text", f"{tick:,g}", "middle", x=x(tick), y=_BOTTOM + 18)
    for tick in y_ticks:
        add(svg, "line", kind="grid", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick))
        add(svg, "text", f"{tick:,g}", "end", x=_LEFT - 8, y=y(tick) + 4)
    add(svg, "text", "FLOP for each byte of memory traffic", "middle", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 12)
    upright = f"translate(16 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    add(svg, "text", f"TFLOP/s, {results.timing}", "middle", transform=upright)

    for peak in peaks:
        corners = ((x_ticks[0], x_ticks[0] * slope), (peak / slope, peak), (x_ticks[-1], peak))
        add(svg, "polyline", kind="roof", points=" ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in corners))
        add(svg, "text", f"{accumulators[peak]} acc.: {peak:,.0f}", x=_RIGHT + 6, y=y(peak) + 4)
    for row, rate in theirs:
        mark = add(svg, "rect", kind="vendor", x=x(row.flops_per_byte) - 4, y=y(rate) - 4, width=8, height=8)
        add(mark, "title", f"{row.vendor}: {row.workload}: {rate:,.1f} TFLOP/s")
    taken = [(x(row.flops_per_byte), y(rate)) for row, rate in (*(point[1:] for point in points), *theirs)]
    for number, row, rate in points:
        center = x(row.flops_per_byte), y(rate)
        link = add(svg, "a", href=f"#row{number}")
        add(link, "title", f"{number}. {row.workload}: {rate:,.1f} TFLOP/s, {results.timing}")
        add(link, "circle", kind=results.timing, cx=center[0], cy=center[1], r=4)
        for label in ((center[0] + _LABEL_ROOM[0] + 1, center[1]), (center[0] - _LABEL_ROOM[0] - 1, center[1])):
            if not any(abs(label[0] - a) < _LABEL_ROOM[0] and abs(label[1] - b) < _LABEL_ROOM[1] for a, b in taken):
                add(link, "text", str(number), "number middle", x=label[0], y=label[1] + 4)
                taken.append(label)
                break


def _log_axis(values: Sequence[float], start: int, end: int) -> tuple[Callable[[float], float], list[float]]:
    """The coordinate of a value on an axis of whole decades that holds all of `values`, and those decades."""
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))

    def coordinate(value: float) -> float:
        return start + (end - start) * (math.log10(value) - low) / (high - low)

    return coordinate, [10.0**decade for decade in range(low, high + 1)]
