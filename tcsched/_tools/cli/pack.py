"""`tcsched pack`."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from tcsched._base.errors import Refused
from tcsched._base.text import counts_text, number_of, percent
from tcsched._tools.cli import common
from tcsched._tools.cli.tune import seed_option, space_option, template_option


@click.command("pack")
@click.argument("targets", metavar="[TARGET]...", nargs=-1)
@common.gpu_option
@click.option("-o", "--output", type=common.FILE, default="pack.pyz", help="The file to write.")
@click.option(
    "--model",
    "models",
    multiple=True,
    type=common.FILE,
    metavar="FILE.pt2",
    help="A whole model, to check against PyTorch and to time beside it. May be repeated.",
)
@click.option(
    "--trials", type=click.IntRange(min=1), default=16, show_default=True, help="Candidates for each workload."
)
@click.option("--log", type=common.FILE, help="Earlier measurements, from which the search picks other candidates.")
@seed_option
@space_option
@template_option
@common.request_options
def command(
    output: Path,
    models: tuple[Path, ...],
    trials: int,
    seed: int,
    space: tuple[Path, ...],
    template: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compile candidates and whole models into one file, for a GPU elsewhere.

    With no TARGET and no --model, every suite that the GPU runs is packed. On the other machine,
    `python3 pack.pyz --time 480 --out DIR` needs only Python 3.10, NumPy and cuda-bindings.
    """
    from tcsched._base.versions import require_pinned_tvm
    from tcsched._cuda.driver import needed_driver
    from tcsched._kernels.configs.space_files import spaces_to_search
    from tcsched._kernels.toolchain.choice import choose_cuda_for_file
    from tcsched._search.log.read import open_log
    from tcsched._search.pack.write import write_pack
    from tcsched._search.tuner.compiler import Compiler
    from tcsched._tools.targets import ModelOptions, is_model, suites_for
    from tcsched._tools.tune import grouped_workloads

    require_pinned_tvm()
    request = common.Request(**options)
    device, targets = request.hardware, request.targets
    spaces, known = spaces_to_search(space, template), open_log(request.log) if request.log else None
    cuda = choose_cuda_for_file(request.cuda, device.arch)
    listed = list(targets or ([] if models else suites_for(device)))
    for_targets = request.model_options
    if models and not any(map(is_model, listed)):
        for_targets = ModelOptions(weights_apart=request.weights_apart, state=request.state)
    groups = grouped_workloads(listed, device, for_targets, template) if listed else []
    workloads = [pair for group in groups for pair in group]
    position = {workload: index for index, (workload, _) in enumerate(workloads, 1)}
    report = write_pack(
        output,
        workloads,
        device,
        Compiler(device, cuda=cuda),
        candidates=trials,
        seed=seed,
        spaces=spaces,
        log=known,
        models=_compiled(models, request, cuda) if models else (),
        sources=(*targets, *models, *space, request.log),
        on_workload=lambda workload, packed: common.echo(
            f"[{position[workload]}/{len(workloads)}] {workload}  {number_of(packed, 'candidate')}", err=True
        ),
    )
    if as_json:
        common.print_json(report)
        return
    dropped = f" Candidates left out: {counts_text(report['dropped'])}." if report["dropped"] else ""
    contents = [number_of(len(models), "model")] if models else []
    if workloads:
        contents.append(f"{number_of(report['candidates'], 'candidate')} of {number_of(len(workloads), 'workload')}")
    common.echo(
        f"Wrote {output}: {' and '.join(contents)} for {device} and "
        f"{needed_driver(report['cuda'])}, {report['bytes'] / 1e6:.1f} MB.{dropped}\n"
        f"On the GPU's machine, run: python3 {shlex.quote(output.name)} --time 480 --out results"
    )


def _compiled(paths: tuple[Path, ...], request: common.Request, cuda: int) -> Iterator[Any]:
    from tcsched._cuda.driver import DEFAULT_CUDA
    from tcsched._tools.pack_models import compile_models

    if cuda != DEFAULT_CUDA:
        raise Refused(f"a compiled model needs CUDA {DEFAULT_CUDA}, so a pack for CUDA {cuda} cannot hold one.")
    for model, files in compile_models(paths, request.hardware, request.log, request.model_options):
        common.echo(f"{model.name}  {percent(model.tensor_core_share)} on tensor cores", err=True)
        yield model, files
