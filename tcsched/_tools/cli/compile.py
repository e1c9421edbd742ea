"""`tcsched compile`."""

import shlex
from pathlib import Path
from typing import Any

import click

from tcsched._base.errors import Refused
from tcsched._base.file_kinds import refuse_lookalike
from tcsched._base.text import shell_command
from tcsched._tools.cli.common import (
    cast_option,
    echo,
    gpu_option,
    json_option,
    keep_option,
    log_option,
    print_json,
    profile_option,
    shape_option,
    state_option,
)
from tcsched._tools.cli.compile_summary import print_summary
from tcsched._tools.cli.main import EXIT_FAILED
from tcsched._tools.cli.steps import shown_steps

_ARGUMENTS = "tcsched.arguments"


def _refuse_cuda(_context: click.Context, _option: click.Parameter, given: str | None) -> None:
    """The commands for kernels take this option, so people try it here."""
    if given is not None:
        raise Refused(
            "compile takes no --cuda: a model is always built with CUDA 13, which TVM's runtime needs. "
            "On a driver before 580, install NVIDIA's cuda-compat-13-0, or use `tcsched export --cuda 12` for kernels."
        )


class _Command(click.Command):
    """Notes its arguments as they were typed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)


@click.command("compile", cls=_Command)
@click.argument("model", type=click.Path(path_type=Path))
@gpu_option
@click.option("-o", "--output", type=click.Path(path_type=Path), default="model.so", show_default=True)
@log_option
@shape_option
@profile_option
@cast_option
@keep_option
@state_option
@click.option(
    "--weights",
    type=click.Path(path_type=Path),
    help="A safetensors file to write the weights to, apart from the library.",
)
@click.option("--check", is_flag=True, help="Run the result, and compare it with the source model.")
@click.option("--inputs", type=click.Path(path_type=Path), help="An .npz file for --check, in place of random inputs.")
@click.option("--host", help="The processor that will run the model: x86_64 or aarch64. This machine's by default.")
@click.option("--dump", type=click.Path(path_type=Path), help="A folder for the module after each stage, and the CUDA.")
@click.option("-v", "--verbose", is_flag=True, help="List every tensor, workload and fallback launch.")
@click.option("--cuda", hidden=True, expose_value=False, callback=_refuse_cuda)
@json_option
def command(
    model: Path, shapes: tuple[str, ...], check: bool, inputs: Path | None, verbose: bool, as_json: bool, **options: Any
) -> int:
    """Compile an ONNX or .pt2 MODEL into a library. No GPU is needed."""
    if inputs and not check:
        raise Refused("--inputs gives the inputs for --check, which was not asked for.")
    refuse_lookalike(model)  # before the seconds that TVM takes to load
    with shown_steps("loading TVM"):
        from tcsched._compiler.check.messages import Disagreement, failure_text, keep_of
        from tcsched._compiler.compile import compile
        from tcsched._compiler.frontend.shapes import parse_shapes
        from tcsched._runtime.model.npz import read_tensors

        try:
            given = read_tensors(inputs) if inputs else check
            report = compile(model, shapes=parse_shapes(shapes), check=given, **options).report
        except Disagreement as error:
            report = error.report
            report["check"]["command"] = _next_command(keep_of(report["check"]))
    if as_json:
        print_json(report)
    else:
        print_summary(report, _tune_command(model, shapes, options), verbose)
    if report["output"]:
        return 0
    echo(f"tcsched: {failure_text(report['check'], report['check']['command'])}", err=True)
    return EXIT_FAILED


def _next_command(keep: list[str]) -> str:
    """After a failed check: the user's own command, with these patterns or else with a dump."""
    context = click.get_current_context()
    if not keep and (folder := context.params["dump"]):
        return shell_command(["ls", "--", str(folder)])
    added = [word for pattern in keep for word in ("--keep", pattern)] or ["--dump", "dump"]
    given = context.meta[_ARGUMENTS]
    end = given.index("--") if "--" in given else len(given)  # of the options
    return shell_command(["tcsched", "compile", *given[:end], *added, *given[end:]])


def _tune_command(model: Path, shapes: tuple[str, ...], options: dict[str, Any]) -> str:
    """The command that tunes exactly this model's kernels."""
    words = [
        "tcsched",
        "tune",
        model,
        "--gpu",
        options["gpu"],
        *(word for each in shapes for word in ("--shape", each)),
        *(word for each in options["profiles"] for word in ("--profile", each)),
        *(word for each in options["state"] for word in ("--state", each)),
    ]
    words += ["--cast", options["cast"]] if options["cast"] else []
    words += [word for each in options["keep"] for word in ("--keep", each)]
    words += ["--weights-apart"] if options["weights"] else []
    return shlex.join(map(str, [*words, "--log", options["log"] or "tuned.jsonl"]))
