"""Where the dynamically quantized MiniLM first differs from onnxruntime, and how far other runs of it are apart.

    python -m benchmarks.dynamic_quantization [--inputs 6]

The first table follows one input through each quantization, in a library that gives those values too. The second has a
row for each input. It exits with 1 if the first integer that differs was not next to a tie.
"""

import copy
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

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


class DynamicQuantizeLinear(OpRun):
    """ONNX's reference computes these three operators in float32, whatever it is given."""

    def _run(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        low = min(x.min(), 0)
        scale = (max(x.max(), 0) - low) / 255
        zero_point = np.rint(-low / scale)
        return (
            np.uint8(np.clip(np.rint(x / scale) + zero_point, 0, 255)),
            np.array(scale),
            np.array(zero_point, "uint8"),
        )


class DequantizeLinear(OpRun):
    def _run(self, x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, **_: object) -> tuple[np.ndarray]:
        return ((x.astype(np.float64) - zero_point) * scale,)


class Erf(OpRun):
    def _run(self, x: np.ndarray) -> tuple[np.ndarray]:
        return (np.vectorize(math.erf)(x),)


def in_float64(model: onnx.ModelProto) -> Run:
    graph = (model := copy.deepcopy(model)).graph
    attributes = [each for node in graph.node for each in node.attribute]
    for tensor in (*graph.initializer, *(each.t for each in attributes if each.HasField("t"))):
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))
    for each in attributes:
        if each.name == "to" and each.i == TensorProto.FLOAT:
            each.i = TensorProto.DOUBLE
    evaluator = ReferenceEvaluator(model, new_ops=[DynamicQuantizeLinear, DequantizeLinear, Erf])
    return lambda inputs: evaluator.run(None, inputs)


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


def print_quantizations(names: list[str], *runs: list[np.ndarray]) -> None:
    ours, theirs, exact = runs
    click.echo(
        "| Tensor | From float64: tcsched | onnxruntime | Integers that differ between the two |\n" + "|---" * 4 + "|"
    )
    for at, name in zip(range(1, len(ours), 4), names, strict=True):
        errors = " | ".join(error(each[at], exact[at]) for each in (ours, theirs))
        click.echo(f"| {name} | {errors} | {(ours[at + 1] != theirs[at + 1]).sum()} |")


@click.command(help=__doc__)
@click.option("--inputs", "count", default=6, show_default=True)
def main(count: int) -> None:
    model, traced = (onnx.load(model_path("minilm_quantized.onnx")) for _ in range(2))
    nodes = [node for node in traced.graph.node if node.op_type == "DynamicQuantizeLinear"]
    traced.graph.output.extend(onnx.ValueInfoProto(name=each) for node in nodes for each in (*node.input, *node.output))
    names = [node.input[0] for node in nodes]
    in_float32, wide = in_onnxruntime(onnx.load(model_path("minilm.onnx"))), in_float64(traced)
    optimized, plain = in_onnxruntime(model), in_onnxruntime(traced, optimized=False)
    rows, is_explained = [], True
    with tempfile.TemporaryDirectory() as folder:
        library = tcsched.compile(traced, "a100", Path(folder, "model.so"), shapes={"input_ids": "2,length"})
        for length in range(33, 33 + 3 * count, 3):
            inputs = sentences(2, length)
            ours, theirs, exact = list(library(inputs, device="emulator").values()), plain(inputs), wide(inputs)
            if not rows:
                print_quantizations(names, ours, theirs, exact)
            where, distance = first_difference(names, ours, theirs) or ("none", 0)
            is_explained &= distance < _NEXT_TO_A_TIE
            pairs = [(ours, theirs), (optimized(inputs), theirs), (ours, exact), (theirs, exact)]
            pairs += [(ours, unquantized := in_float32(inputs)), (theirs, unquantized)]
            rows.append(f"| 2×{length} | {' | '.join(error(one[0], other[0]) for one, other in pairs)} | {where} |")
    click.echo(
        "\n| Input | From onnxruntime: tcsched | its optimizer | From float64: tcsched | onnxruntime "
        "| From the unquantized model: tcsched | onnxruntime | The first integer that differs, before rounding |"
    )
    click.echo("\n".join(["|---" * 8 + "|", *rows]))
    sys.exit(not is_explained)


if __name__ == "__main__":
    main()
