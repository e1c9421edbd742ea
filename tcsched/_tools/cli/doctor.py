"""`tcsched doctor`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tcsched._tools.cli import common
from tcsched._tools.cli.steps import shown_steps

if TYPE_CHECKING:
    from tcsched._tools.doctor.findings import Finding

_SECONDS, _MOST_SECONDS = 60, 86400


@click.command("doctor")
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="emulator|gpu:N",
    help="Check only there. May be repeated.  [default: the emulator and every GPU]",
)
@click.option(
    "--check",
    "patterns",
    multiple=True,
    metavar="NAME",
    help="Run only the checks of this name, in which * stands for any text. May be repeated.",
)
@click.option(
    "--timeout",
    type=click.IntRange(1, _MOST_SECONDS),
    default=_SECONDS,
    show_default=True,
    help="The seconds that one check may take on a GPU.",
)
@common.json_option
def command(devices: tuple[str, ...], patterns: tuple[str, ...], timeout: int, as_json: bool) -> int:
    """Check this installation and its GPUs, and say how to fix them.

    It looks at the versions, the driver and the cache. Then it compares kernels of every template, and a small model,
    with NumPy, each in a process of its own. Having no GPU is a note, not a fault. --json gives a bug report.
    """
    from tcsched._tools.doctor.examine import Examination

    examination = Examination(devices, patterns)
    try:
        with shown_steps("looking at the installation"):
            examination.run(timeout, [] if timeout == _SECONDS else ["--timeout", str(timeout)])
    except KeyboardInterrupt:
        _print_findings([] if as_json else examination.findings)
        raise
    if as_json:
        common.print_json(examination.report())
    else:
        _print_findings(examination.findings)
    return 0 if examination.healthy else 1


def _print_findings(findings: Sequence["Finding"]) -> None:
    width = max((len(finding.name) for finding in findings), default=0)
    margin = " " * (width + 9)
    for finding in findings:
        common.echo(f"{finding.status:<5}  {finding.name:<{width}}  {finding.detail}".replace("\n", f"\n{margin}"))
        if finding.remedy:
            common.echo(f"{margin}-> {finding.remedy}")
