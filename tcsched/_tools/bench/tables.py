"""The tables and summary that the terminal, Markdown and the HTML page all show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tcsched._base.text import memory_text, microseconds, printable
from tcsched._kernels.configs.complete import describe
from tcsched._search.log.record import MEASURED
from tcsched._tools.bench.compare import Change
from tcsched._tools.bench.results import AnyResults, LaunchRow, ModelResults, Results, Row

TEXT_COLUMNS = frozenset({"workload", "layers", "check", "bound", "config", "origin", "library", "verdict"})
_DESCRIPTION = ("workload", "count", "check", "config", "origin")
_NO_VALUE = "-"
_MOST_INPUTS = 4
_FIGURES_WIDTH = 33  # of the three columns of numbers in `slowest_table`, and the gaps between all five

_Columns = dict[str, Callable[[Any], str]]  # each heading, with the cell that it makes of a row


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str]]


def _table(columns: _Columns, rows: Sequence[Any]) -> Table:
    return Table(list(columns), [[cell(row) for cell in columns.values()] for row in rows])


def results_table(results: AnyResults) -> Table:
    """An estimate is marked in its heading, so that the mark stays with a copied column."""
    mark = "" if results.timing == MEASURED else "est. "
    time: _Columns = {f"{mark or 'device '}µs": lambda row: _time(row.seconds, row.spread)}
    rates: _Columns = {
        f"{mark}TFLOP/s": lambda row: _shown(row.tflops, ",.1f"),
        f"{mark}roofline": lambda row: _shown(row.roofline_share, ".0%"),
        "bound": lambda row: row.bound or _NO_VALUE,
    }
    if isinstance(results, ModelResults):
        return _table(_launch_columns(time, rates), results.ops)
    return _table(_workload_columns(results, time, rates), results.ops)


def _launch_columns(time: _Columns, rates: _Columns) -> _Columns:
    return {
        **time,
        "share": lambda row: f"{row.share:.1%}",
        "workload": lambda row: row.workload,
        "layers": lambda row: printable(", ".join(row.layers)) or _NO_VALUE,
        "order": lambda row: str(row.position),
        "launches": lambda row: _shown(row.launches, "d"),
        **rates,
        "config": lambda row: describe(row.config) if row.config else _NO_VALUE,
    }


def _workload_columns(results: Results, time: _Columns, rates: _Columns) -> _Columns:
    columns: _Columns = {
        "workload": lambda row: row.workload,
        "count": lambda row: str(row.count),
        "check": lambda row: ("ok, sampled" if row.sampled else "ok") if row.passed else "FAILED",
        **time,
    }
    if results.timing == MEASURED:
        columns["wall µs"] = lambda row: _time(row.wall_seconds, row.wall_spread)
    columns |= rates
    if any(row.vendor for row in results.ops):
        columns["library"] = lambda row: row.vendor or _NO_VALUE
        columns["library µs"] = lambda row: _time(row.vendor_seconds, row.vendor_spread)
        columns["no epilogue µs"] = lambda row: _time(row.vendor_product_seconds)
        columns["speed-up"] = lambda row: _speed_up([row])
        columns["bare speed-up"] = lambda row: _bare_speed_up([row])
    columns["MB"] = lambda row: f"{row.memory_bytes / 1e6:,.1f}"
    if results.timing != MEASURED:
        columns["regs"] = lambda row: str(row.registers)
        columns["shared KiB"] = lambda row: f"{row.shared_bytes / 1024:.0f}"
        columns["blocks"] = lambda row: f"{row.blocks:,}"
        columns["waste"] = lambda row: f"{row.padding_waste:.0%}"
    columns["config"] = lambda row: describe(row.config)
    columns["origin"] = lambda row: row.origin
    return columns


def narrow_tables(results: Results) -> list[Table]:
    """For a terminal: what each workload is, and then its figures, under the same numbers."""
    whole = results_table(results)

    def part(*, described: bool) -> Table:
        indices = [index for index, column in enumerate(whole.columns) if (column in _DESCRIPTION) == described]
        rows = [[str(number), *(row[index] for index in indices)] for number, row in enumerate(whole.rows, start=1)]
        return Table(["#", *(whole.columns[index] for index in indices)], rows)

    return [part(described=True), part(described=False)]


def slowest_table(results: ModelResults, count: int, width: int) -> Table:
    """For a terminal: a line for each of the workloads that take the most time, since a model repeats its blocks."""
    groups: dict[str, list[LaunchRow]] = {}
    for row in sorted(results.ops, key=lambda row: row.position):
        groups.setdefault(row.workload, []).append(row)
    slowest = sorted(groups.values(), key=lambda rows: -sum(row.seconds for row in rows))[:count]
    room = max(width - _FIGURES_WIDTH, 30)
    workload_room = min(max((len(rows[0].workload) for rows in slowest), default=0), room // 2)
    columns: _Columns = {
        "µs" if results.timing == MEASURED else "est. µs": lambda rows: _time(sum(row.seconds for row in rows)),
        "share": lambda rows: f"{sum(row.share for row in rows):.1%}",
        "calls": lambda rows: str(len(rows)),
        "workload": lambda rows: _cut(rows[0].workload, workload_room),
        "layers": lambda rows: _layers(rows, room - workload_room),
    }
    return _table(columns, slowest)


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 1] + "…"


def _layers(rows: list[LaunchRow], room: int) -> str:
    """The first call's middle one, since its ends are often casts and reshapes, and how many more there are."""
    names, others = rows[0].layers, sum(len(row.layers) for row in rows) - 1
    text = printable(names[(len(names) - 1) // 2]) + f" +{others}" * (others > 0) if names else _NO_VALUE
    return text if len(text) <= room else "…" + text[1 - room :]


def changes_table(results: AnyResults, changes: Sequence[Change]) -> Table:
    unit = "µs" if results.timing == MEASURED else "est. µs"
    columns: _Columns = {
        "workload": lambda change: change.workload,
        f"old {unit}": lambda change: _time(change.old_seconds),
        f"new {unit}": lambda change: _time(change.new_seconds),
        "change": lambda change: _shown(change.change, "+.1%"),
        "noise": lambda change: _shown(change.noise, ".1%"),
        "verdict": lambda change: change.verdict,
    }
    return _table(columns, changes)


def title(results: AnyResults) -> str:
    subject = f" of {results.model.path}" if isinstance(results, ModelResults) else ""
    return f"tcsched bench: {results.timing} times{subject} for {results.gpu}"


def summary(results: AnyResults) -> list[str]:
    if isinstance(results, ModelResults):
        return _model_summary(results)
    lines = [results.note]
    if results.passed:
        total = sum(row.count * (row.seconds or 0) for row in results.ops)
        calls = sum(row.count for row in results.ops)
        if calls > 1:
            lines.append(f"All {calls:,} calls together: {microseconds(total)}, {results.timing}.")
    compared = [row for row in results.ops if row.vendor]
    if compared:
        lines.append(
            f"Against PyTorch, over the {len(compared)} of {len(results.ops)} workloads that it ran: "
            f"{_speed_up(compared)} with fused epilogues, {_bare_speed_up(compared)} bare."
        )
    notes = dict.fromkeys(row.vendor_note for row in results.ops if row.vendor_note)
    lines += [f"No library time where {note}." for note in notes]
    return lines + [f"{row.workload} {row.check}" for row in results.ops if not row.passed]


def _bare_speed_up(rows: Sequence[Row]) -> str:
    timed = [row for row in rows if row.product_seconds]
    return _speed_up(
        [replace(row, seconds=row.product_seconds, vendor_seconds=row.vendor_product_seconds) for row in timed]
    )


def _speed_up(rows: Sequence[Row]) -> str:
    ours = sum(row.count * (row.seconds or 0) for row in rows)
    theirs = sum(row.count * (row.vendor_seconds or 0) for row in rows)
    return f"{theirs / ours:.2f}×" if ours and theirs else _NO_VALUE


def _model_summary(results: ModelResults) -> list[str]:
    model = results.model
    more = len(model.inputs) - _MOST_INPUTS
    inputs = printable(", ".join(model.inputs[:_MOST_INPUTS])) + f" and {more} more" * (more > 0)
    lines = [results.note, f"Inputs: {inputs or 'none'}."]
    if results.timing == MEASURED:
        graph = "with" if model.cuda_graph else "without"
        lines += [
            f"Timed {model.samples:,} calls {graph} a CUDA graph, after {model.warm_up_calls:,} to warm up.",
            f"Latency: median {_ms(model.seconds)}, 99th percentile {_ms(model.p99_seconds)}; "
            f"{_ms(model.wall_seconds)} with the host's part.",
            f"Throughput: {_shown(model.calls_per_second, ',.1f')} calls a second.",
        ]
    else:
        lines += [
            f"Latency: {_ms(model.seconds)}, estimated. A median and a 99th percentile need a GPU.",
            f"Throughput: {_shown(model.calls_per_second, ',.1f')} calls a second, estimated.",
        ]
    lines.append(f"Memory: {memory_text(model.memory)}.")
    if model.launches is not None:
        fallback = [row for row in results.ops if not row.config]
        count, share = sum(row.launches or 0 for row in fallback), sum(row.share for row in fallback)
        lines.append(f"Launches: {model.launches:,}. The fallback has {count:,}, and {share:.0%} of their time.")
    return lines


def _ms(seconds: float | None) -> str:
    return _NO_VALUE if seconds is None else f"{seconds * 1e3:,.3f} ms"


def _time(seconds: float | None, spread: float | None = None) -> str:
    """In microseconds, which the column's heading says."""
    return _NO_VALUE if seconds is None else f"{seconds * 1e6:,.1f}" + ("" if spread is None else f" ±{spread:.1%}")


def _shown(value: Any, style: str) -> str:
    return _NO_VALUE if value is None else format(value, style)
