"""`tcsched measure`."""

from pathlib import Path

import click

from tcsched._tools.cli import common


@click.command("measure")
@click.argument("pack", type=common.FILE)
@click.option(
    "--out",
    required=True,
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write to, or resume in.",
)
@click.option("--time", "seconds", type=float, metavar="SECONDS", help="Start no trial after this long.")
@click.option("--only", type=click.Choice(["models", "kernels"]), help="Leave the others out.")
@common.json_option
def command(pack: Path, out: Path, seconds: float | None, only: str | None, as_json: bool) -> int:
    """Check and time a pack's models and kernels on this machine's GPU.

    It does what `python3 PACK` does, with this tcsched's code in place of the pack's.
    """
    from tcsched._search.pack.main import summary_text
    from tcsched._search.pack.run import exit_status, run_pack
    from tcsched._search.tuner.progress import shown_progress

    with shown_progress(True) as progress:
        summary = run_pack(pack, out, seconds, progress, only=only)
    if as_json:
        common.print_json(summary)
    else:
        common.echo(summary_text(summary))
    return exit_status(summary)
