"""A model's summary and its table of launches."""

from collections.abc import Callable

from tcsched._bench.cells import NO_VALUE, Table, microseconds, shown
from tcsched._bench.results import MEASURED, LaunchRow, ModelResults
from tcsched._configs.complete import describe
from tcsched._text import memory_text, printable

_MOST_INPUTS = 4
_FIGURES_WIDTH = 33  # of the three columns of numbers, and the gaps between all five


def launches_table(results: ModelResults) -> Table:
    mark = "" if results.timing == MEASURED else "est. "
    columns: dict[str, Callable[[LaunchRow], str]] = {
        f"{mark or 'device '}µs": lambda row: microseconds(row.seconds, row.spread),
        "share": lambda row: f"{row.share:.1%}",
        "workload": lambda row: row.workload,
        "layers": lambda row: printable(", ".join(row.layers)) or NO_VALUE,
        "order": lambda row: str(row.position),
        "launches": lambda row: shown(row.launches, "d"),
        f"{mark}TFLOP/s": lambda row: shown(row.tflops, ",.1f"),
        f"{mark}roofline": lambda row: shown(row.roofline_share, ".0%"),
        "bound": lambda row: row.bound or NO_VALUE,
        "config": lambda row: describe(row.config) if row.config else NO_VALUE,
    }
    return Table(list(columns), [[cell(row) for cell in columns.values()] for row in results.ops])


def slowest_table(results: ModelResults, count: int, width: int) -> Table:
    """For a terminal: a line for each of the workloads that take the most time, since a model repeats its blocks."""
    groups: dict[str, list[LaunchRow]] = {}
    for row in sorted(results.ops, key=lambda row: row.position):
        groups.setdefault(row.workload, []).append(row)
    slowest = sorted(groups.values(), key=lambda rows: -sum(row.seconds for row in rows))[:count]
    room = max(width - _FIGURES_WIDTH, 30)
    workload_room = min(max((len(rows[0].workload) for rows in slowest), default=0), room // 2)
    cells = [
        [
            microseconds(sum(row.seconds for row in rows)),
            f"{sum(row.share for row in rows):.1%}",
            str(len(rows)),
            _cut(rows[0].workload, workload_room),
            _layers(rows, room - workload_room),
        ]
        for rows in slowest
    ]
    return Table(["µs" if results.timing == MEASURED else "est. µs", "share", "calls", "workload", "layers"], cells)


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 1] + "…"


def _layers(rows: list[LaunchRow], room: int) -> str:
    """The first call's middle one, since its ends are often casts and reshapes, and how many more there are."""
    names, others = rows[0].layers, sum(len(row.layers) for row in rows) - 1
    text = printable(names[(len(names) - 1) // 2]) + f" +{others}" * (others > 0) if names else NO_VALUE
    return text if len(text) <= room else "…" + text[1 - room :]


def model_summary(results: ModelResults) -> list[str]:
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
            f"Throughput: {shown(model.calls_per_second, ',.1f')} calls a second.",
        ]
    else:
        lines += [
            f"Latency: {_ms(model.seconds)}, estimated. A median and a 99th percentile need a GPU.",
            f"Throughput: {shown(model.calls_per_second, ',.1f')} calls a second, estimated.",
        ]
    lines.append(f"Memory: {memory_text(model.memory)}.")
    if model.launches is not None:
        fallback = [row for row in results.ops if not row.config]
        count, share = sum(row.launches or 0 for row in fallback), sum(row.share for row in fallback)
        lines.append(f"Launches: {model.launches:,}. The fallback has {count:,}, and {share:.0%} of their time.")
    return lines


def _ms(seconds: float | None) -> str:
    return NO_VALUE if seconds is None else f"{seconds * 1e3:,.3f} ms"
