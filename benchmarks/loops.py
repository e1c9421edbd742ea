"""What a recurrent layer costs to compile and to call, at several lengths. It needs no GPU.

Each compile has an empty cache, and its time is CPU time. Launches are counted on the mock driver, in calls whose
outputs are compared with onnxruntime's. The exit status is 1 if a target is missed.

python -m benchmarks.loops [--width N] [--gpu NAME]
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tcsched
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.model.usage import memory_of
from tcsched._tools.cli.common import print_table

SHORT, LONG = 10, 2000
MOST_SLOWDOWN = 1.5  # of compiling for any length, beside compiling for the short one
MOST_LAUNCHES_A_STEP = 2
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def recurrent_layer(kind: str, direction: str, width: int) -> onnx.ModelProto:
    rng, directions, rows = np.random.default_rng(0), 1 + (direction == "bidirectional"), GATES[kind] * width
    shapes = {"w": (directions, rows, width), "r": (directions, rows, width), "b": (directions, 2 * rows)}
    weights = {name: rng.uniform(-1, 1, shape).astype("float32") / width**0.5 for name, shape in shapes.items()}
    options = {"linear_before_reset": 1} if kind == "GRU" else {}
    node = helper.make_node(kind, ["x", *weights], ["y"], hidden_size=width, direction=direction, **options)
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["length", 1, width])
    initializers = [numpy_helper.from_array(array.astype("float32"), name) for name, array in weights.items()]
    graph = helper.make_graph([node], kind, [x], [onnx.ValueInfoProto(name="y")], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def compile_seconds(model: onnx.ModelProto, gpu: str, path: Path, length: int | str, **options: Any) -> float:
    width = model.graph.input[0].type.tensor_type.shape.dim[2].dim_value
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TCSCHED_CACHE_DIR"] = empty
        start = time.process_time()
        tcsched.compile(model, gpu, path, shapes={"x": [length, 1, width]}, **options)
        return time.process_time() - start


def launches_at(model: onnx.ModelProto, path: Path, lengths: tuple[int, ...], tolerance: float) -> list[int]:
    width, counts = model.graph.input[0].type.tensor_type.shape.dim[2].dim_value, []
    reference = onnxruntime.InferenceSession(model.SerializeToString())
    with tcsched.load(path, "emulator") as loaded:
        for length in lengths:
            feeds = {"x": np.random.default_rng(length).standard_normal((length, 1, width)).astype("float32")}
            np.testing.assert_allclose(loaded(feeds)["y"], reference.run(None, feeds)[0], atol=tolerance)
            counts.append(sum(loaded._session.launches.values()))
    return counts


@click.command(help=__doc__)
@click.option("--width", default=32, show_default=True, type=click.IntRange(min=8), help="Of the input and the state.")
@click.option("--gpu", default="a100", show_default=True)
def main(width: int, gpu: str) -> None:
    rows, misses = [], []
    cases = [("LSTM", "forward", None), ("LSTM", "forward", "float16"), ("GRU", "bidirectional", None)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.so")
        compile_seconds(
            recurrent_layer("RNN", "forward", 8), gpu, path, 2, cast="float16"
        )  # which imports the compiler
        for kind, direction, cast in cases:
            model = recurrent_layer(kind, direction, width)
            seconds = [compile_seconds(model, gpu, path, length, cast=cast) for length in (SHORT, LONG, "length")]
            short, long = launches_at(model, path, (SHORT, LONG), 5e-3 if cast else 2e-5)
            a_step = (long - short) / (LONG - SHORT)
            workspace = memory_of(read_manifest(path), {"length": LONG})["workspace"]
            times = (f"{each:.1f}" for each in seconds)
            rows.append(
                (f"{kind}, {direction}", cast or "float32", *times, short, long, f"{a_step:g}", f"{workspace:,}")
            )
            if (slowdown := max(seconds) / seconds[0]) > MOST_SLOWDOWN:
                misses.append(f"{kind} in {cast or 'float32'} compiles {slowdown:.1f} times as slowly as a short one.")
            if a_step > MOST_LAUNCHES_A_STEP:
                misses.append(f"{kind} in {cast or 'float32'} takes {a_step:g} launches a step.")
    compiles = (f"compile s, {length} steps" for length in (SHORT, LONG, "any"))
    launches = (f"launches, {length} steps" for length in (SHORT, LONG))
    print_table(("layer", "GEMMs", *compiles, *launches, "a step", f"workspace bytes, {LONG} steps"), rows)
    for miss in misses:
        click.echo(f"Missed: {miss}")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
