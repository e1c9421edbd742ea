"""`tcsched log`."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tcsched._base.errors import TcschedWarning
from tcsched._base.text import microseconds, number_of
from tcsched._tools.cli import common

if TYPE_CHECKING:
    from tcsched._search.log.audit import Series
    from tcsched._search.log.read import Log

_gpu_filter = click.option("--gpu", help="Only this GPU's records, or only this arch's.")
_workload_filter = click.option("--workload", metavar="SPEC", help="Only this workload's records.")


@click.group("log")
def command() -> None:
    """Read, check and merge tuning logs."""


@command.command("show")
@click.argument("log", type=common.FILE)
@_gpu_filter
@_workload_filter
@click.option("--plot", type=common.FILE, help="Also draw the best time against trials, as .png, .svg or .pdf.")
@common.json_option
def show(log: Path, gpu: str | None, workload: str | None, plot: Path | None, as_json: bool) -> None:
    """List a log's records."""
    from tcsched._kernels.configs.complete import describe
    from tcsched._search.log.plot import plot_progress

    opened, selected = _selected(log, gpu, workload)
    if plot:
        plot_progress(selected, plot)
    records = [record._replace(workload=str(one.workload)) for one in selected for record in one.records]
    records.sort(key=lambda record: record.line)
    if as_json:
        common.print_json({"records": [{"line": record.line, **record.to_json()} for record in records]})
        return
    rows = (
        (r.line, r.workload, r.gpu, describe(r.config), r.status, microseconds(r.seconds), r.origin, r.detail or "")
        for r in records
    )
    common.print_table(("line", "workload", "gpu", "config", "status", "time", "origin", "detail"), rows)
    _explain_if_empty(selected, opened)


@command.command("best")
@click.argument("log", type=common.FILE)
@_gpu_filter
@_workload_filter
@common.json_option
def best(log: Path, gpu: str | None, workload: str | None, as_json: bool) -> None:
    """Show the record that is used for each workload on each GPU."""
    from tcsched._kernels.configs.complete import describe

    opened, selected = _selected(log, gpu, workload)
    _warn_of_unusable(opened, selected if gpu or workload else None)
    rows = [_best_row(series, opened) for series in selected]
    if as_json:
        common.print_json({"best": rows})
        return
    cells = (
        (
            *(row[key] for key in ("workload", "gpu", "records")),
            describe(row["config"]) if row["config"] else "-",
            microseconds(row["seconds"]),
            row["origin"] or "-",
        )
        for row in rows
    )
    common.print_table(("workload", "gpu", "records", "config", "time", "origin"), cells)
    _explain_if_empty(selected, opened)


@command.command("merge")
@click.argument("sources", metavar="LOG...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("-o", "--output", required=True, type=common.FILE, help="The log to append to, made if it is missing.")
@common.json_option
def merge(sources: tuple[Path, ...], output: Path, as_json: bool) -> None:
    """Append other logs' records to one, without duplicates.

    A LOG may also be the folder that a pack wrote.
    """
    from tcsched._search.log.merge import RECORDS_FILE, merge_logs

    merged = merge_logs([source / RECORDS_FILE if source.is_dir() else source for source in sources], output)
    if as_json:
        common.print_json({"log": str(output), **merged._asdict()})
    else:
        common.echo(
            f"Added {merged.added} records to {output}. "
            f"Left out: {merged.duplicates} duplicates, {merged.bad_lines} unreadable lines."
        )


@command.command("check")
@click.argument("log", type=common.FILE)
@common.json_option
def check(log: Path, as_json: bool) -> int:
    """Name the lines that are unreadable or no longer legal. Exits 1 if there is one."""
    from tcsched._search.log.audit import problems_of
    from tcsched._search.log.read import read_log

    opened = read_log(log)
    problems, older = problems_of(opened)
    if as_json:
        listed = [problem._asdict() for problem in problems]
        common.print_json({"records": len(opened.records), "on_older_templates": older, "problems": listed})
    else:
        for line, reason in problems:
            common.echo(f"{log}:{line}: {reason}")
        common.echo(f"{len(opened.records)} records, {older} of them on older templates. {len(problems)} problems.")
    return 1 if problems else 0


def _selected(path: Path, gpu: str | None, workload: str | None) -> "tuple[Log, list[Series]]":
    from tcsched._cuda.gpus import is_named, resolve_gpu
    from tcsched._search.log.audit import series_of
    from tcsched._search.log.read import open_log
    from tcsched._workloads.spec import as_workload

    log = open_log(path)
    selected = series_of(log)
    if gpu is not None:
        named = [series for series in selected if series.gpu.name == gpu.strip().lower()]
        named = named or [series for series in selected if is_named(series.gpu.name, gpu)]
        if not named or gpu.startswith("sm"):
            wanted = resolve_gpu(gpu)
            same = "arch" if wanted.name.startswith("sm_") else "name"
            named = [series for series in selected if getattr(series.gpu, same) == getattr(wanted, same)]
        selected = named
    if workload is not None:
        selected = [series for series in selected if series.workload == as_workload(workload)]
    return log, selected


def _warn_of_unusable(log: "Log", selected: "list[Series] | None") -> None:
    """Of records that read well but cannot be used, such as those of a template that this release lacks."""
    from tcsched._search.log.audit import problems_of

    records = log.records if selected is None else [record for series in selected for record in series.records]
    lines = {record.line for record in records}
    if unusable := [problem for problem in problems_of(log)[0] if problem.line in lines]:
        (line, reason), more = unusable[0], len(unusable) - 1
        rest = f" `tcsched log check` lists {more} more." if more else ""
        warnings.warn(f"{log.path}: passed over line {line}: {reason}{rest}", TcschedWarning, stacklevel=1)


def _explain_if_empty(selected: "list[Series]", log: "Log") -> None:
    if log.records and not selected:
        gpus = ", ".join(sorted({record.gpu for record in log.records}))
        common.echo(f"No record matches. The log has {number_of(len(log.records), 'record')}, for {gpus}.")


def _best_row(series: "Series", log: "Log") -> dict[str, Any]:
    from tcsched._search.strategy.choice import best_in_log

    choice = best_in_log(series.workload, series.gpu, log)
    chosen = {key: getattr(choice, key, None) for key in ("config", "origin", "seconds", "reason")}
    return {"workload": str(series.workload), "gpu": series.records[-1].gpu, "records": len(series.records), **chosen}
