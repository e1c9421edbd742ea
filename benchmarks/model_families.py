"""Whether models of other families come out right, from a half-precision .pt2 and from both ONNX exporters.

    python -m benchmarks.model_families [ROW ...] [--layers 2] [--gpu a100]

A ROW is a name or a pattern, such as 'smollm2-*' or '*.pt2'. Each model is compiled once with `check`, and that library
is then run on the family's other inputs. It exits with 1 if a model that PyTorch could export is wrong or refused,
or has less of its work on tensor cores than it should.
"""

import fnmatch
import importlib
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

import tcsched
from benchmarks.export_models import model_path, models_dir, sentences
from tcsched._base.files import atomic_write
from tcsched._compiler.check.references import reference_outputs
from tcsched._compiler.codegen.emitted import MISSED
from tcsched._runtime.model.agreement import compare

Inputs = dict[str, np.ndarray]

FAMILIES = {
    "smollm2-prefill": "text.smollm2_prefill",
    "smollm2-decode": "text.smollm2_decode",
    "gpt2": "text.gpt2",
    "t5-small": "text.t5_small",
    "whisper-tiny": "speech.whisper_tiny",
    "wav2vec2-base": "speech.wav2vec2_base",
    "mobilenet-v2": "vision.mobilenet_v2",
    "detr": "vision.detr",
    "yolo": "vision.yolo",
    "yolo-dynamic": "vision.yolo_dynamic",
}
FORMS = ("pt2", "dynamo.onnx", "legacy.onnx")
OPTIMIZED_MINILM = "minilm-optimized.onnx"
ROWS = [*(f"{name}.{form}" for name in FAMILIES for form in FORMS), OPTIMIZED_MINILM]
# The others need 1. SmolLM2's rotary angles are a float32 matmul, and MobileNetV2 has depthwise convolutions.
LEAST_SHARES = {"smollm2-prefill": 0.9999, "smollm2-decode": 0.9999, "mobilenet-v2": 0.93}


class ExportFailed(Exception):
    """PyTorch cannot make this export."""


def exported(row: str, layers: int = 2) -> tuple[Path, list[Inputs]]:
    """The row's file and its inputs, from the cache folder if they are there."""
    path = models_dir() / f"{layers}-layers" / row
    inputs_path = path.with_name(f"{row}.npz")
    if not (path.exists() and inputs_path.exists()):
        with atomic_write(path, make_folder=True) as temporary, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            runs = _optimize_minilm(temporary) if row == OPTIMIZED_MINILM else _export(row, layers, temporary)
        with atomic_write(inputs_path) as temporary:
            np.savez(temporary, **{f"{i}/{name}": run[name] for i, run in enumerate(runs) for name in run})
    by_run: dict[str, Inputs] = {}
    with np.load(inputs_path) as arrays:
        for key, array in arrays.items():
            index, name = key.split("/", 1)
            by_run.setdefault(index, {})[name] = array
    return path, list(by_run.values())


def _export(row: str, layers: int, path: Path) -> list[Inputs]:
    import torch
    import transformers

    from benchmarks.families.case import Case, dtype_of, export, in_dtype

    transformers.logging.set_verbosity_error()
    name, form = row.split(".", 1)
    module, function = FAMILIES.get(name, f"encoders.{name.replace('-', '_')}").split(".")
    make: Callable[[int], Case] = getattr(importlib.import_module(f"benchmarks.families.{module}"), function)
    case = make(layers)
    try:
        export(case, form, path)
    except (RuntimeError, torch.onnx.OnnxExporterError) as error:
        raise ExportFailed(str(error).strip().splitlines()[0]) from error
    runs = [in_dtype(run, dtype_of(form)) for run in case.runs]
    if form != "pt2":
        return runs
    names = torch.export.load(path).graph_signature.user_inputs
    return [dict(zip(names, run.values(), strict=True)) for run in runs]


def _optimize_minilm(path: Path) -> list[Inputs]:
    from onnxruntime.transformers import optimizer

    model = optimizer.optimize_model(str(model_path("minilm.onnx")), "bert", num_heads=12, hidden_size=384, opt_level=0)
    model.convert_float_to_float16(keep_io_types=False)
    model.save_model_to_file(str(path))
    dtypes = {one.name: "int32" if one.type.tensor_type.elem_type == 6 else "int64" for one in model.model.graph.input}
    runs = (sentences(2, 33), sentences(3, 70))
    return [{name: run[name].astype(dtype) for name, dtype in dtypes.items()} for run in runs]


def cast_of(row: str) -> str | None:
    return "float16" if row.endswith("legacy.onnx") else None


def shapes_of(row: str, path: Path) -> dict[str, list[int | None]] | None:
    """An ONNX file's named axes stay dynamic only if `shapes` says so."""
    if not row.endswith(".onnx"):
        return None
    import onnx

    if row.startswith("yolo-dynamic"):
        return {"images": [1, 3, "height:64..640", "width:64..640"]}
    inputs = onnx.load(path).graph.input
    return {one.name: [dim.dim_value or None for dim in one.type.tensor_type.shape.dim] for one in inputs}


def least_share(row: str) -> float:
    return LEAST_SHARES.get(row.partition(".")[0], 1)


def has_share(report: dict[str, Any], least: float) -> bool:
    """However small it is, no legal matmul may be in the fallback."""
    return report["tensor_core_share"] >= least and all(op["reason"] != MISSED for op in report["ops"])


def measure(row: str, layers: int, gpu: str) -> tuple[str, bool]:
    """The row's cells after its name, and whether it meets its targets."""
    path, (first, *others) = exported(row, layers)
    shapes = shapes_of(row, path)
    with tempfile.TemporaryDirectory() as folder:
        compiled = tcsched.compile(path, gpu, Path(folder, "model.so"), shapes=shapes, cast=cast_of(row), check=first)
        check = compiled.report["check"]
        errors, is_right = [output["relative_error"] for output in check["outputs"]], True
        for inputs in others:
            found, (_, wanted) = compiled(inputs, device="emulator"), reference_outputs(path, shapes, inputs)
            for (name, array), right in zip(found.items(), wanted, strict=True):
                agreement = compare(name, array, right, check["tolerance"])
                errors.append(np.inf if agreement.relative_error is None else agreement.relative_error)
                is_right = is_right and agreement.ok
    share = compiled.report["tensor_core_share"]
    checks = {"wrong on another input": is_right, "share too low": has_share(compiled.report, least_share(row))}
    result = ", ".join(fault for fault, passed in checks.items() if not passed) or "right"
    return f"{share:.1%} | {max(errors):.1e} | {result}", all(checks.values())


@click.command(help=__doc__)
@click.argument("patterns", nargs=-1, metavar="[ROW]...")
@click.option("--layers", default=2, show_default=True, help="Of each transformer stack.")
@click.option("--gpu", default="a100", show_default=True)
def main(patterns: tuple[str, ...], layers: int, gpu: str) -> None:
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row, pattern) for pattern in patterns or ("*",))]
    if not rows:
        raise click.UsageError(f"no row matches. Choose from: {', '.join(ROWS)}.")
    click.echo("| Model | On tensor cores | Relative error | Result |\n|---|---|---|---|")
    failed = False
    for row in rows:
        try:
            cells, is_right = measure(row, layers, gpu)
        except ExportFailed as error:
            cells, is_right = f"| | PyTorch cannot export it: {error}", True
        except tcsched.TcschedError as error:
            cells, is_right = f"| | {' '.join(str(error).split())}", False
        click.echo(f"| `{row}` | {cells} |")
        failed = failed or not is_right
    sys.exit(failed)


if __name__ == "__main__":
    main()
