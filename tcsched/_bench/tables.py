"""The tables and summary that the terminal, Markdown and the HTML page all show."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tcsched._bench.cells import NO_VALUE, Table, microseconds, shown
from tcsched._bench.compare import Change
from tcsched._bench.model.tables import launches_table, model_summary
from tcsched._bench.results import MEASURED, AnyResults, ModelResults, Results, Row
from tcsched._configs.complete import describe

_DESCRIPTION = ("workload", "count", "check", "config", "origin")


def results_table(results: AnyResults) -> Table:
    """An estimate is marked in its heading, so that the mark stays with a copied column."""
    if isinstance(results, ModelResults):
        return launches_table(results)
    mark = "" if results.timing == MEASURED else "est. "
    columns: dict[str, Callable[[Row], str]] = {
        "workload": lambda row: row.workload,
        "count": lambda row: str(row.count),
        "check": lambda row: ("ok, sampled" if row.sampled else "ok") if row.passed else "FAILED",
    }
    if results.timing == MEASURED:
        columns["device µs"] = lambda row: microseconds(row.seconds, row.spread)
        columns["wall µs"] = lambda row: microseconds(row.wall_seconds, row.wall_spread)
    else:
        columns["est. µs"] = lambda row: microseconds(row.seconds)
    columns[f"{mark}TFLOP/s"] = lambda row: shown(row.tflops, ",.1f")
    columns[f"{mark}roofline"] = lambda row: shown(row.roofline_share, ".0%")
    columns["bound"] = lambda row: row.bound or NO_VALUE
    if any(row.vendor for row in results.ops):
        columns["library"] = lambda row: row.vendor or NO_VALUE
        columns["library µs"] = lambda row: microseconds(row.vendor_seconds, row.vendor_spread)
        columns["no epilogue µs"] = lambda row: microseconds(row.vendor_product_seconds)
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
    return Table(list(columns), [[cell(row) for cell in columns.values()] for row in results.ops])


def narrow_tables(results: Results) -> list[Table]:
    """For a terminal: what each workload is, and then its figures, under the same numbers."""
    whole = results_table(results)

    def part(*, described: bool) -> Table:
        indices = [index for index, column in enumerate(whole.columns) if (column in _DESCRIPTION) == described]
        rows = [[str(number), *(row[index] for index in indices)] for number, row in enumerate(whole.rows, start=1)]
        return Table(["#", *(whole.columns[index] for index in indices)], rows)

    return [part(described=True), part(described=False)]


def changes_table(results: AnyResults, changes: Sequence[Change]) -> Table:
    unit = "µs" if results.timing == MEASURED else "est. µs"
    rows = [
        [
            c.workload,
            microseconds(c.old_seconds),
            microseconds(c.new_seconds),
            shown(c.change, "+.1%"),
            shown(c.noise, ".1%"),
            c.verdict,
        ]
        for c in changes
    ]
    return Table(["workload", f"old {unit}", f"new {unit}", "change", "noise", "verdict"], rows)


def title(results: AnyResults) -> str:
    subject = f" of {results.model.path}" if isinstance(results, ModelResults) else ""
    return f"tcsched bench: {results.timing} times{subject} for {results.gpu}"


def summary(results: AnyResults) -> list[str]:
    if isinstance(results, ModelResults):
        return model_summary(results)
    lines = [results.note]
    if results.passed:
        total = sum(row.count * (row.seconds or 0) for row in results.ops)
        calls = sum(row.count for row in results.ops)
        if calls > 1:
            lines.append(f"All {calls:,} calls together: {microseconds(total)} µs, {results.timing}.")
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
    return f"{theirs / ours:.2f}×" if ours and theirs else NO_VALUE
