"""`tcsched compile`."""

import functools
import shlex
from pathlib import Path
from typing import Any

import click

from tcsched._cli.common import cast_option, gpu_option, json_option, log_option, print_json, print_table, shape_option
from tcsched._cli.main import EXIT_FAILED
from tcsched._errors import Refused


@click.command("compile")
@click.argument("model", type=click.Path(path_type=Path))
@gpu_option
@click.option("-o", "--output", type=click.Path(path_type=Path), default="model.so", show_default=True)
@log_option
@shape_option
@cast_option
@click.option("--check", is_flag=True, help="Run the result, and compare it with the source model.")
@click.option("--inputs", type=click.Path(path_type=Path), help="An .npz file for --check, in place of random inputs.")
@click.option("--host", help="The processor that will run the model: x86_64 or aarch64. This machine's by default.")
@json_option
def command(
    model: Path, shapes: tuple[str, ...], check: bool, inputs: Path | None, as_json: bool, **options: Any
) -> int:
    """Compile an ONNX or .pt2 MODEL into a library. No GPU is needed."""
    if inputs and not check:
        raise Refused("--inputs gives the inputs for --check, which was not asked for.")
    from tcsched._frontend.shapes import parse_shapes
    from tcsched._model.compile import Disagreement, compile
    from tcsched._model.npz import read_tensors

    show = (
        print_json if as_json else functools.partial(print_report, tune_command=_tune_command(model, shapes, options))
    )
    try:
        show(
            compile(
                model, shapes=parse_shapes(shapes), check=read_tensors(inputs) if inputs else check, **options
            ).report
        )
    except Disagreement as error:
        show(error.report)
        click.echo(f"tcsched: {error}", err=True)
        return EXIT_FAILED
    return 0


def _tune_command(model: Path, shapes: tuple[str, ...], options: dict[str, Any]) -> str:
    """The command that tunes exactly this model's kernels."""
    words = [
        "tcsched",
        "tune",
        model,
        "--gpu",
        options["gpu"],
        *(word for each in shapes for word in ("--shape", each)),
    ]
    words += ["--cast", options["cast"]] if options["cast"] else []
    return shlex.join(map(str, [*words, "--log", options["log"] or "tuned.jsonl"]))


def print_report(report: dict[str, Any], tune_command: str) -> None:
    from tcsched._model.report import TABLE_COLUMNS, table_rows

    if report["ops"]:
        print_table(TABLE_COLUMNS, table_rows(report["ops"]))
        click.echo(f"\nOn tensor cores: {_percent(report['tensor_core_share'])} of the multiply-accumulates.")
    else:
        click.echo("The model has no matmul and no convolution.")
    if report["cast"]:
        click.echo(f"Narrowed by --cast {report['cast']}: the operands of {report['narrowed']} GEMMs.")
    if report["kernels"]:
        click.echo(_tuning_summary(report["kernels"], report["log"], tune_command))
    if check := report["check"]:
        for output in check["outputs"]:
            verdict = "agrees" if output["ok"] else "DISAGREES"
            figures = "" if output["cosine"] is None else _figures(output, check["tolerance"])
            click.echo(
                f"Check on the {check['device']}: {output['name']!r} {verdict} with {check['reference']}{figures}."
            )
    if report["output"]:
        click.echo(f"Wrote {report['output']}, for {report['gpu']} on {report['host']}.")


def _tuning_summary(kernels: int, counts: dict[str, int], tune_command: str) -> str:
    text = (
        f"Kernels: {kernels}, with {counts['hits']} from your log and {counts['shipped_hits']} from the shipped logs."
    )
    if untuned := counts["misses"]:
        subject, pronoun = ("kernel is", "it") if untuned == 1 else ("kernels are", "them")
        text += f"\n{untuned} {subject} untuned. Run `{tune_command}` on the GPU to tune {pronoun}."
    return text


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(share * 1000) / 10:g}%"


def _figures(output: dict[str, Any], tolerance: float) -> str:
    return f" (relative error {output['relative_error']:.1e}, allowed {tolerance:.0e}; cosine {output['cosine']:.6f})"
