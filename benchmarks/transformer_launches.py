"""The launches that a transformer takes for each layer, and how its workspace grows with the sequence.

    python -m benchmarks.transformer_launches [ROW ...] [--gpu a100] [--no-check] [--calls]

A ROW is a name or a pattern, such as 'bert-*', or `workspace`. A layer runs from one attention to the next, and the
second launch of a split does not count. It exits with 1 if a model is wrong, takes more than its target, or has
less of its work on tensor cores than it should.
"""

import fnmatch
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

import tcsched
from benchmarks.export_models import model_path, sentences
from benchmarks.model_families import FORMS, Inputs, cast_of, exported, has_share, least_share, shapes_of
from tcsched._runtime.model.manifest import Call, Manifest, read_manifest

ENCODERS = ("minilm", "minilm-eager", "minilm-dynamic", "bert", "bert-dynamic", "vit", "vit-dynamic")
HUB_MINILM, QUANTIZED_MINILM, WORKSPACE = "minilm.onnx", "minilm_quantized.onnx", "workspace"
TARGETS = {
    **{f"{name}.{form}": 7 for name in (*ENCODERS, "gpt2") for form in FORMS},
    HUB_MINILM: 7,
    **{f"smollm2-prefill.{form}": 9 for form in FORMS},
    QUANTIZED_MINILM: 15,
}
QUANTIZED_SHARE = 0.97  # its attention is float32
LENGTHS = (512, 1024, 2048, 4096)


def described(manifest: Manifest, call: Call) -> str:
    return (
        f"{call.schedule}: {' '.join(call.operators)}"
        if call.schedule
        else manifest.variants[call.function][0]["workload"]
    )


def longest_layer(manifest: Manifest) -> list[Call]:
    texts = [described(manifest, call) for call in manifest.calls]
    starts = [index for index, text in enumerate(texts) if text.startswith("attention:") or "softmax" in text]
    return max((manifest.calls[start:end] for start, end in itertools.pairwise(starts)), key=len)


def _source(row: str) -> tuple[Path, Inputs, dict[str, Any]]:
    if row in (HUB_MINILM, QUANTIZED_MINILM):
        inputs = sentences(2, 33)
        shapes = dict.fromkeys(inputs, ("batch", "length"))
        return model_path(row), inputs, {"shapes": shapes, "cast": "float16" if row == HUB_MINILM else None}
    path, (inputs, *_) = exported(row)
    return path, inputs, {"shapes": shapes_of(row, path), "cast": cast_of(row)}


def count(row: str, gpu: str, library: Path, *, check: bool, calls: bool) -> bool:
    path, inputs, options = _source(row)
    report = tcsched.compile(path, gpu, library, check=inputs if check else False, **options).report
    manifest = read_manifest(library)
    layer = longest_layer(manifest)
    error = f"{max(output['relative_error'] for output in report['check']['outputs']):.1e}" if check else ""
    click.echo(f"| `{row}` | {len(layer)} | {TARGETS[row]} | {report['tensor_core_share']:.1%} | {error} |")
    for call in manifest.calls if calls else ():
        click.echo(f"    {described(manifest, call)}")
    least = QUANTIZED_SHARE if row == QUANTIZED_MINILM else least_share(row)
    return len(layer) <= TARGETS[row] and has_share(report, least)


def workspace_is_linear(gpu: str, library: Path) -> bool:
    """Of SmolLM2's prefill."""
    path, (inputs, *_) = exported("smollm2-prefill.pt2")
    click.echo("\n| Tokens | Workspace, MB | kB a token |\n|---|---|---|")
    each = []
    for length in LENGTHS:
        report = tcsched.compile(path, gpu, library, shapes=dict.fromkeys(inputs, (1, length))).report
        each.append(report["memory"]["workspace"] / length)
        click.echo(f"| {length:,} | {report['memory']['workspace'] / 1e6:.1f} | {each[-1] / 1e3:.1f} |")
    return each[-1] <= 1.1 * each[0]


@click.command(help=__doc__)
@click.argument("patterns", nargs=-1, metavar="[ROW]...")
@click.option("--gpu", default="a100", show_default=True)
@click.option("--check/--no-check", default=True, help="Compare with onnxruntime or PyTorch, in the emulator.")
@click.option("--calls", is_flag=True, help="List every call of each model.")
def main(patterns: tuple[str, ...], gpu: str, check: bool, calls: bool) -> None:
    rows = [row for row in (*TARGETS, WORKSPACE) if any(fnmatch.fnmatch(row, each) for each in patterns or ("*",))]
    if not rows:
        raise click.UsageError(f"no row matches. Choose from: {', '.join(TARGETS)}, {WORKSPACE}.")
    click.echo("| Model | Launches a layer | Target | On tensor cores | Relative error |\n|---|---|---|---|---|")
    passed = []
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "model.so")
        for row in rows:
            try:
                is_count = row != WORKSPACE
                passed.append(
                    count(row, gpu, library, check=check, calls=calls)
                    if is_count
                    else workspace_is_linear(gpu, library)
                )
            except tcsched.TcschedError as error:
                click.echo(f"| `{row}` | | | | {' '.join(str(error).split())} |")
                passed.append(False)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
