"""`tcsched pack`."""

import shlex
from pathlib import Path
from typing import Any

import click

from tcsched._base.text import counts_text, number_of
from tcsched._tools.cli import common
from tcsched._tools.cli.tune import seed_option, space_option, template_option


@click.command("pack")
@click.argument("targets", metavar="[TARGET]...", nargs=-1)
@common.gpu_option
@click.option("-o", "--output", type=common.FILE, default="pack.pyz", help="The file to write.")
@click.option(
    "--trials", type=click.IntRange(min=1), default=16, show_default=True, help="Candidates for each workload."
)
@click.option("--log", type=common.FILE, help="Earlier measurements, from which the search picks other candidates.")
@seed_option
@space_option
@template_option
@common.request_options
def command(
    output: Path, trials: int, seed: int, space: tuple[Path, ...], template: str | None, as_json: bool, **options: Any
) -> None:
    """Compile candidates into one file, for a GPU elsewhere.

    With no TARGET, every suite that the GPU runs is packed. On the other machine,
    `python3 pack.pyz --time 480 --out DIR` needs only Python 3.10, NumPy and cuda-bindings.
    """
    from tcsched._base.versions import require_pinned_tvm
    from tcsched._cuda.driver import needed_driver
    from tcsched._kernels.configs.space_files import spaces_to_search
    from tcsched._kernels.toolchain.choice import choose_cuda_for_file
    from tcsched._search.log.read import open_log
    from tcsched._search.pack.write import write_pack
    from tcsched._search.tuner.compiler import Compiler
    from tcsched._tools.targets import suites_for
    from tcsched._tools.tune import grouped_workloads

    require_pinned_tvm()
    request = common.Request(**options)
    device, targets = request.hardware, request.targets
    spaces, known = spaces_to_search(space, template), open_log(request.log) if request.log else None
    listed = list(targets or suites_for(device))
    groups = grouped_workloads(
        listed, device, request.shapes, request.cast, request.profiles, template, request.weights_apart, request.state
    )
    workloads = [pair for group in groups for pair in group]
    position = {workload: index for index, (workload, _) in enumerate(workloads, 1)}
    report = write_pack(
        output,
        workloads,
        device,
        Compiler(device, cuda=choose_cuda_for_file(request.cuda, device.arch)),
        candidates=trials,
        seed=seed,
        spaces=spaces,
        log=known,
        sources=(*targets, *space, request.log),
        on_workload=lambda workload, packed: common.echo(
            f"[{position[workload]}/{len(workloads)}] {workload}  {number_of(packed, 'candidate')}", err=True
        ),
    )
    if as_json:
        common.print_json(report)
        return
    dropped = f" Candidates left out: {counts_text(report['dropped'])}." if report["dropped"] else ""
    common.echo(
        f"Wrote {output}: {number_of(report['candidates'], 'candidate')} of "
        f"{number_of(len(workloads), 'workload')} for {device} and "
        f"{needed_driver(report['cuda'])}, {report['bytes'] / 1e6:.1f} MB.{dropped}\n"
        f"On the GPU's machine, run: python3 {shlex.quote(output.name)} --time 480 --out results"
    )
