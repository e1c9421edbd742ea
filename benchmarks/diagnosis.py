"""Faults for float16, planted at seeded layers of real models: what `--check` names, and what that costs.

    python -m benchmarks.diagnosis [MODEL ...] [--seed 0]

It exits with 1 if the check names another layer, or the command that it prints does not pass.
"""

import contextlib
import io
import json
import os
import shlex
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.export_models import RESNET, images, model_path, sentences
from tcsched._tools.cli import main as command_line
from tcsched._tools.cli.common import print_table

TOKENS = 32
GEMMS = ("MatMul", "Gemm", "Conv")
BETWEEN = ("Add", "Mul", "Div", "Pow", "Erf", "Tanh", "Relu", "Gelu", "Reshape")  # biases and activations
COLUMNS = ("Model", "Fault", "Planted at", "Named", "Kept", "Then passes", "CPU s, failing", "CPU s, passing")


class Graph:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.weights = graph, {each.name: each for each in graph.initializer}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)
        self.gemms = [node for node in graph.node if node.op_type in GEMMS and node.input[1] in self.weights]

    def next_gemm(self, gemm: onnx.NodeProto) -> onnx.NodeProto | None:
        """The one that alone reads this one's result, after its bias and activation."""
        ends, pending = dict[str, onnx.NodeProto](), list(self.readers[gemm.output[0]])
        while pending and len(ends) < 2:
            if (node := pending.pop()).op_type in BETWEEN:
                pending += self.readers[node.output[0]]
            else:
                ends[node.name] = node
        return next((node for node in ends.values() if len(ends) == 1 and node in self.gemms), None)

    def weight_of(self, gemm: onnx.NodeProto) -> np.ndarray:
        return numpy_helper.to_array(self.weights[gemm.input[1]])

    def scale(self, gemm: onnx.NodeProto, factor: float) -> None:
        scaled = self.weight_of(gemm) * np.float32(factor)
        self.weights[gemm.input[1]].CopyFrom(numpy_helper.from_array(scaled, gemm.input[1]))


def overflow(graph: Graph, generator: np.random.Generator) -> str:
    """One layer's weights grow as far as float16 holds them, and the next layer's shrink."""
    pairs = [(gemm, following) for gemm in graph.gemms if (following := graph.next_gemm(gemm))]
    gemm, following = pairs[generator.integers(len(pairs))]
    factor = 6e4 / abs(graph.weight_of(gemm)).max()
    graph.scale(gemm, factor)
    graph.scale(following, 100 / factor)
    return gemm.name


def cancellation(graph: Graph, generator: np.random.Generator) -> str:
    """A matmul's input gains an offset, whose product is taken from its result again."""
    matmuls = [gemm for gemm in graph.gemms if gemm.op_type == "MatMul"]
    gemm, offset = matmuls[generator.integers(len(matmuls))], np.float32(1000)
    (x, _), (y,), name = gemm.input, gemm.output, gemm.name
    constants = {"offset": np.array(offset), "product": offset * graph.weight_of(gemm).sum(0)}
    graph.graph.initializer.extend(numpy_helper.from_array(array, key) for key, array in constants.items())
    gemm.input[0], gemm.output[0], place = "shifted", "shifted result", list(graph.graph.node).index(gemm)
    graph.graph.node.insert(place + 1, helper.make_node("Sub", ["shifted result", "product"], [y], "unshift"))
    graph.graph.node.insert(place, helper.make_node("Add", [x, "offset"], ["shifted"], "shift"))
    return name


MODELS: dict[str, tuple[str, Callable[[], dict[str, np.ndarray]], list[Callable[..., str]]]] = {
    "minilm": ("minilm.onnx", lambda: sentences(1, TOKENS), [overflow, cancellation]),
    "bert": ("bert_float32.onnx", lambda: sentences(1, TOKENS), [overflow]),
    "resnet50": ("resnet50_float32_b1.onnx", lambda: {"pixel_values": images(RESNET, 1)}, [overflow]),
}


def run(words: list[str]) -> tuple[dict[str, Any], float]:
    """The report, and the CPU seconds."""
    start = sum(os.times()[:4])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command_line.main(words)
    return json.loads(printed.getvalue()), sum(os.times()[:4]) - start


def measure(name: str, plant: Callable[..., str], seed: int, folder: Path) -> tuple[bool, list[object]]:
    file, make_inputs, _ = MODELS[name]
    model, inputs = onnx.load(model_path(file)), make_inputs()
    planted = plant(Graph(model.graph), np.random.default_rng(seed))
    onnx.save(model, folder / file)
    del model
    np.savez(folder / "inputs.npz", **inputs)
    shapes = [f"--shape={key}={'x'.join(map(str, array.shape))}" for key, array in inputs.items()]
    files = [str(folder / file), f"--inputs={folder / 'inputs.npz'}", f"--output={folder / 'model.so'}"]
    failed, failing = run(["compile", *files, *shapes, "--gpu=a100", "--cast=float16", "--check", "--json"])
    if not (fault := failed["check"]["fault"]):
        return False, [name, plant.__name__, planted, "none", "-", "-", f"{failing:.0f}", "-"]
    mended, passing = run(shlex.split(failed["check"]["command"])[1:])
    is_named, passes = fault["layer"] == planted, mended["check"]["ok"]
    results = ["yes" if is_named else fault["layer"], len(fault["keep"]), "yes" if passes else "no"]
    return is_named and passes, [name, plant.__name__, planted, *results, f"{failing:.0f}", f"{passing:.0f}"]


@click.command()
@click.argument("models", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--seed", default=0)
def main(models: tuple[str, ...], seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(name, plant, seed, Path(folder)) for name in models or MODELS for plant in MODELS[name][2]]
    print_table(COLUMNS, (row for _, row in rows))
    sys.exit(not all(is_met for is_met, _ in rows))


if __name__ == "__main__":
    main()
