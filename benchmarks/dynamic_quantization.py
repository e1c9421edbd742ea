"""Where the dynamically quantized MiniLM first differs from onnxruntime, and how far other runs of it are apart.

    python -m benchmarks.dynamic_quantization [--inputs 6]

The first table follows one input through each quantization, in a library that gives those values too. The second has a
row for each input. It exits with 1 if the first integer that differs was not next to a tie.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import tcsched
from benchmarks.export_models import model_path, sentences

Inputs = dict[str, np.ndarray]
Run = Callable[[Inputs], list[np.ndarray]]

_NEXT_TO_A_TIE = 1e-4  # in steps. A float32 near 255 has a last bit of 1.5e-05


def in_onnxruntime(model: onnx.ModelProto, *, optimized: bool = True) -> Run:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # no saturation to 16 bits without VNNI
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda inputs: session.run(None, inputs)


def error(found: np.ndarray, wanted: np.ndarray) -> str:
    return f"{np.linalg.norm(found - wanted.astype(np.float64)) / np.linalg.norm(wanted):.1e}"


def first_difference(names: list[str], ours: list[np.ndarray], theirs: list[np.ndarray]) -> tuple[str, float] | None:
    """Each quantization gives its input, integers, scale and zero point. The float is the distance to a tie."""
    for number, name in enumerate(names):
        sides = [each[1 + 4 * number :][:4] for each in (ours, theirs)]
        if len(places := np.argwhere(sides[0][1] != sides[1][1])):
            at = tuple(map(int, places[0]))
            steps = [real[at] / scale for real, _, scale, _ in sides]
            return f"{name}{list(at)}: {steps[0]:.8g}, {steps[1]:.8g}", max(abs(each % 1 - 0.5) for each in steps)
    return None


@click.command(help=__doc__)
@click.option("--inputs", "count", default=6, show_default=True)
def main(count: int) -> None:
    model, traced = (onnx.load(model_path("minilm_quantized.onnx")) for _ in range(2))
    nodes = [node for node in traced.graph.node if node.op_type == "DynamicQuantizeLinear"]
    traced.graph.output.extend(onnx.ValueInfoProto(name=each) for node in nodes for each in (*node.input, *node.output))
    names = [node.input[0] for node in nodes]
    in_float32, reference = in_onnxruntime(onnx.load(model_path("minilm.onnx"))), ReferenceEvaluator(model)
    optimized, plain = in_onnxruntime(model), in_onnxruntime(traced, optimized=False)
    rows, is_explained = [], True
    with tempfile.TemporaryDirectory() as folder:
        library = tcsched.compile(traced, "a100", Path(folder, "model.so"), shapes={"input_ids": "2,length"})
        for length in range(33, 33 + 3 * count, 3):
            inputs = sentences(2, length)
            ours, theirs = list(library(inputs, device="emulator").values()), plain(inputs)
            if not rows:
                click.echo("| Quantized tensor | Relative error before it | Integers that differ |\n|---|---|---|")
                for at, name in zip(range(1, len(ours), 4), names, strict=True):
                    click.echo(f"| {name} | {error(ours[at], theirs[at])} | {(ours[at + 1] != theirs[at + 1]).sum()} |")
            where, distance = first_difference(names, ours, theirs) or ("none", 0)
            is_explained &= distance < _NEXT_TO_A_TIE
            others, (exact,) = (ours[0], *optimized(inputs), *reference.run(None, inputs)), in_float32(inputs)
            errors = [*(error(each, theirs[0]) for each in others), error(ours[0], exact), error(theirs[0], exact)]
            rows.append(f"| 2×{length} | {' | '.join(errors)} | {where} |")
    click.echo(
        "\n| Input | Against onnxruntime unoptimized: tcsched | onnxruntime optimized | ONNX's reference "
        "| Against the float32 model: tcsched | onnxruntime | The first integer that differs, before rounding |"
    )
    click.echo("\n".join(["|---" * 7 + "|", *rows]))
    sys.exit(not is_explained)


if __name__ == "__main__":
    main()
