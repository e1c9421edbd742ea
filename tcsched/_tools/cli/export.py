"""`tcsched export`."""

from pathlib import Path
from typing import Any

import click

from tcsched._tools.cli import common


@click.command("export")
@common.targets_argument
@common.gpu_option
@common.log_option
@click.option(
    "-o", "--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder to write into."
)
@click.option("--name", default="tcsched", show_default=True, help="Names the two files, and starts every function.")
@common.request_options
def command(output: Path, name: str, as_json: bool, **options: Any) -> int:
    """Write kernels as C source and a header, for any runtime to link.

    A TARGET is a spec, a suite's name, a file of workloads or a model. Each workload becomes a plain C function, and a
    packed function for TVM. They need only the CUDA driver.
    """
    from tcsched._cuda.driver import needed_driver
    from tcsched._tools.export.write import export

    request = common.Request(**options)
    report = export(list(request.counts()), request.hardware, request.log, output, name, request.cuda)
    if as_json:
        common.print_json(report)
        return 0
    columns = {"function": "function", "template": "implementation", "origin": "origin", "workspace": "workspace_bytes"}
    rows = ([kernel[key] for key in columns.values()] for kernel in report["kernels"])
    common.print_table(list(columns), (["grows with m" if cell is None else cell for cell in row] for row in rows))
    common.echo(
        f"Wrote {report['header']} and {report['source']} for {report['gpu']} ({report['arch']}) "
        f"and {needed_driver(report['cuda'])}."
    )
    return 0
