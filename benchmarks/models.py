"""Whole models: the share on tensor cores beside stock TVM's, launches, compile times, and agreement with the source.

    python -m benchmarks.models [ROW ...] [--gpu a100] [--gpu h100]

A ROW is a name or a pattern, such as 'minilm-*'. Each model is compiled by the command line, with an empty kernel cache
and then a full one, and run in the emulator on a photograph or on sentences.
It exits with 1 if a target is missed.
"""

import fnmatch
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.export_models import RESNET, VIT, images, model_path, prompt, sentences
from benchmarks.model_families import has_share
from benchmarks.stock_tvm import stock_share
from tcsched._base.errors import TcschedError
from tcsched._compiler.check.references import reference_outputs
from tcsched._runtime.model.agreement import compare
from tcsched._runtime.model.run import run_model
from tcsched._workloads.spec import as_workload

Inputs = dict[str, np.ndarray]

MOST_RESNET_LAUNCHES = 65
# The relative error allowed, by the narrowest dtype that a model computes in.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "int8": 5e-2}
COLUMNS = (
    "Model",
    "GPU",
    "On tensor cores",
    "Stock TVM",
    "Launches",
    "Cold, s (CPU)",
    "Warm, s (CPU)",
    "Relative error",
    "Cosine",
    "Targets",
)


@dataclass(frozen=True)
class Row:
    file: str
    inputs: Callable[[], list[Inputs]]  # each is run through the one compiled model
    dtype: str  # the narrowest that the model computes in, which sets the tolerance
    least_share: float | None  # None: every int8 product, and no other
    shapes: dict[str, str] = field(default_factory=dict)
    cast: str | None = None


def _classifier(file: str, model: str, dtype: str, least_share: float | None, batch: int = 1) -> Row:
    pixels = "float16" if "float16" in file else "float32"
    cast = "float16" if dtype == "float16" != pixels else None
    return Row(file, lambda: [{"pixel_values": images(model, batch).astype(pixels)}], dtype, least_share, cast=cast)


def _minilm(file: str, dtype: str, least_share: float | None, shape: str, *runs: tuple[int, int]) -> Row:
    shapes = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), shape)
    cast = "float16" if dtype == "float16" else None
    return Row(file, lambda: [sentences(*run) for run in runs], dtype, least_share, shapes, cast)


ROWS = {
    **{
        f"resnet-{source}-b{batch}": _classifier(f"resnet50_float16_b{batch}.{suffix}", RESNET, "float16", 0.999, batch)
        for source, suffix in (("onnx", "onnx"), ("torch", "pt2"))
        for batch in (1, 8)
    },
    "resnet-cast": _classifier("resnet50_float32_b1.onnx", RESNET, "float16", 0.999),
    "resnet-qdq": _classifier("resnet50_qdq.onnx", RESNET, "int8", 0.99),
    "resnet-qoperator": _classifier("resnet50_qoperator.onnx", RESNET, "int8", 0.99),
    **{f"resnet-pt2e-{name}": _classifier(f"resnet50_{name}.pt2", RESNET, "int8", 1) for name in ("x86", "xnnpack")},
    "vit-torch": _classifier("vit_float16_b1.pt2", VIT, "float16", 0.99),
    **{f"minilm-{n}": _minilm("minilm.onnx", "float16", 0.999, f"1x{n}", (1, n)) for n in (16, 64, 128)},
    "minilm-dynamic": _minilm("minilm.onnx", "float16", 0.999, "batch,length", (1, 7), (3, 50), (2, 130)),
    "minilm-int8": _minilm("minilm_quantized.onnx", "int8", None, "1x64", (1, 64)),
    "gpt2-torch": Row("gpt2_float16.pt2", lambda: [prompt(64)], "float16", 1),
    "gpt2-cast": Row(
        "gpt2_float32.onnx",
        lambda: [prompt(length) for length in (1, 7, 40)],
        "float16",
        1,
        dict.fromkeys(("input_ids", "attention_mask"), "1,length:1..1024"),
        "float16",
    ),
    "resnet-float32": _classifier("resnet50_float32_b1.onnx", RESNET, "float32", None),
    "vit-float32": _classifier("vit_float32_b1.pt2", VIT, "float32", None),
    "minilm-float32": _minilm("minilm.onnx", "float32", None, "1x64", (1, 64)),
}


def timed_compile(row: Row, gpu: str, folder: Path) -> tuple[dict[str, Any], str]:
    """The report, and the seconds that the whole command took on the clock and on the processors."""
    options = [f"--shape={name}={shape}" for name, shape in row.shapes.items()] + [f"--cast={row.cast}"] * bool(
        row.cast
    )
    command = ["tcsched", "compile", str(model_path(row.file)), f"--gpu={gpu}", f"-o{folder / 'model.so'}", *options]
    environment = {**os.environ, "TCSCHED_CACHE_DIR": str(folder / "cache")}
    started, spent = time.perf_counter(), _child_seconds()
    done = subprocess.run(
        [sys.executable, "-m", *command, "--json"], env=environment, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout), f"{time.perf_counter() - started:.0f} ({_child_seconds() - spent:.0f})"


def _child_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def has_its_share(row: Row, report: dict[str, Any]) -> bool:
    if row.least_share is not None:
        return has_share(report, row.least_share)
    placed = [op["workload"] for op in report["ops"] if op["config"]]
    columns = sum(as_workload(workload).output_shape[-1] for workload in placed)
    return all("dtype=int8" in workload for workload in placed) and columns == _integer_columns(row)


def _integer_columns(row: Row) -> int:
    """Of all int8 matmuls. Merging those that share an input leaves the sum as it is."""
    if row.dtype != "int8":
        return 0
    import onnx

    graph = onnx.load(model_path(row.file)).graph
    columns = {weight.name: weight.dims[-1] for weight in graph.initializer if weight.dims}
    return sum(columns[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger")


def same_best_classes(found: np.ndarray, wanted: np.ndarray, count: int) -> bool:
    """Whether each input's best classes or tokens are the reference's. Two within 0.5% of each other may swap."""
    ours = np.take_along_axis(wanted, np.argsort(-found)[:, :count], 1).astype(np.float32)
    theirs = -np.sort(-wanted.astype(np.float32))[:, :count]
    return bool((abs(ours - theirs) <= 0.005 * np.ptp(wanted.astype(np.float32))).all())


def measure(name: str, gpu: str) -> tuple[list[str], list[str]]:
    """The cells of the table but the last, and the targets that were missed."""
    row, missed, agreements = ROWS[name], [], []
    path = model_path(row.file)
    with tempfile.TemporaryDirectory() as folder:
        report, cold = timed_compile(row, gpu, Path(folder))
        _, warm = timed_compile(row, gpu, Path(folder))
        for inputs in row.inputs():
            run = run_model(Path(folder, "model.so"), inputs, "emulator")
            (found,), (wanted,) = run.outputs.values(), reference_outputs(path, row.shapes, inputs)[1]
            agreements.append(compare(name, found, wanted, TOLERANCES[row.dtype]))
            if found.ndim == 2 and not same_best_classes(found, wanted, 1 if row.dtype == "int8" else 5):
                missed.append("best classes")
    launches = run.launches or {}
    reductions = sum(count for kernel, count in launches.items() if kernel.endswith("_reduce"))
    others = sum(launches.values()) - reductions
    checks = {
        "share": has_its_share(row, report),
        "agreement": all(agreement.ok for agreement in agreements),
        "launches": not name.startswith("resnet") or row.dtype == "float32" or others <= MOST_RESNET_LAUNCHES,
    }
    stock = stock_share(path, row.shapes, row.cast, gpu)
    cells = [
        f"`{name}`",
        gpu,
        f"{report['tensor_core_share']:.1%}",
        stock if isinstance(stock, str) else f"{stock:.1%}",
        f"{others} + {reductions}" if reductions else str(others),
        cold,
        warm,
        f"{max(np.inf if one.relative_error is None else one.relative_error for one in agreements):.1e}",
        f"{min(one.cosine or 0 for one in agreements):.6f}",
    ]
    return cells, missed + [target for target, met in checks.items() if not met]


def _print_line(cells: Any) -> None:
    click.echo("| " + " | ".join(cells) + " |")


@click.command(help=f"{__doc__}\nRows: {', '.join(ROWS)}.")
@click.argument("patterns", nargs=-1, metavar="[ROW]...")
@click.option("--gpu", "gpus", multiple=True, default=("a100", "h100"), show_default=True)
def main(patterns: tuple[str, ...], gpus: tuple[str, ...]) -> None:
    names: dict[str, None] = {}
    for pattern in patterns or ("*",):
        if not (matches := fnmatch.filter(ROWS, pattern)):
            raise click.UsageError(f"no row matches {pattern!r}. Choose from: {', '.join(ROWS)}.")
        names.update(dict.fromkeys(matches))
    _print_line(COLUMNS)
    _print_line(["---"] * len(COLUMNS))
    failed = False
    for name in names:
        for gpu in gpus:
            try:
                cells, missed = measure(name, gpu)
            except (TcschedError, subprocess.CalledProcessError) as error:
                click.echo(f"{name} for {gpu}: {error}", err=True)
                cells, missed = [f"`{name}`", gpu, *[""] * (len(COLUMNS) - 3)], ["all"]
            _print_line([*cells, "missed: " + ", ".join(missed) if missed else "met"])
            failed = failed or bool(missed)
    sys.exit(failed)


if __name__ == "__main__":
    main()
