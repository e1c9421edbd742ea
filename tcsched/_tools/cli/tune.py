"""`tcsched tune`."""

from typing import Any

import click

from tcsched._base.text import counts_text, microseconds, number_of
from tcsched._tools.cli import common

space_option = click.option(
    "--space",
    multiple=True,
    type=common.FILE,
    help="A TOML file of a template's search space, in place of the shipped ones. May be repeated.",
)
template_option = click.option(
    "--template", metavar="NAME", help="Search this template only, such as wmma, which tcsched.topi's schedules use."
)
seed_option = click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, help="The seed of the search.")


@click.command("tune")
@common.targets_argument
@common.gpu_option
@click.option("--log", required=True, type=common.FILE, help="The log to resume and append to.")
@click.option(
    "--trials",
    type=click.IntRange(min=1),
    help="Configs to try for each workload, with those already logged.  [default: 32 on a GPU, 3 without]",
)
@click.option("--time", type=float, metavar="SECONDS", help="Start no trial after this long.")
@seed_option
@space_option
@template_option
@click.option("--measure", is_flag=True, help="Refuse to estimate if there is no GPU to measure on.")
@click.option("--rpc", metavar="HOST:PORT", help="Measure on the servers of this TVM RPC tracker.")
@click.option("--key", help="The key of the servers to use, with --rpc.")
@common.shape_option
@common.profile_option
@common.cast_option
@common.keep_option
@common.state_option
@common.weights_apart_option
@common.cuda_option
@common.json_option
def command(targets: tuple[str, ...], shapes: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Search for the fastest kernels, and log them.

    TARGET is a spec, a suite's name, a file of workloads or a model. Without a GPU, the cost model's best candidates
    are compiled, checked in the emulator and logged as estimates.
    """
    from tcsched._search.tuner.session import TuningFailed
    from tcsched._tools.tune import tune

    try:
        report = tune(list(targets), shapes=shapes, progress=True, **options)
    except TuningFailed as error:
        _print({**error.report, "error": str(error), "status": 1}, as_json)
        common.echo(f"tcsched: {error}", err=True)
        return 1
    _print(report, as_json)
    return 0


def _print(report: dict[str, Any], as_json: bool) -> None:
    from tcsched._kernels.configs.complete import describe

    if as_json:
        common.print_json(report)
        return
    rows = (
        (
            row["workload"],
            row["count"],
            row["trials"],
            counts_text(row["failures"]),
            describe(row["config"]) if row["config"] else "-",
            microseconds(row["seconds"]),
            row["origin"] or "-",
        )
        for row in report["workloads"]
    )
    common.print_table(("workload", "count", "trials", "failed", "config", "time", "origin"), rows)
    common.echo(f"\n{number_of(report['trials'], 'new record')} for {report['gpu']} in {report['log']}.")
    if report["origin"] != "measured":
        common.echo("Nothing was timed: these records hold the cost model's estimates.")
    if report.get("note"):
        common.echo(f"Note: {report['note']}")
