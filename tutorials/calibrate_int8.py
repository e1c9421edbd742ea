"""Quantize a transformer encoder to int8 with onnxruntime's quantizer, so that it runs faster than in float16.

`quantize` is the recipe, and takes any float32 ONNX encoder. The rest tries it on a small one. No GPU is needed.
"""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.onnx_model import ONNXModel

import tcsched

Inputs = dict[str, np.ndarray]


class Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: Sequence[Inputs]) -> None:
        self.remaining = iter(samples)

    def get_next(self) -> Inputs | None:
        return next(self.remaining, None)


def quantize(source: Path, target: Path, samples: Sequence[Inputs], **options: Any) -> None:
    """`samples` are typical inputs. `options` go to onnxruntime's `quantize_static`, in place of those below."""
    model = onnx.load(source)
    if any(opset.domain in ("", "ai.onnx") and opset.version < 13 for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, 13)  # the first with a scale for each channel
    if not (dense := dense_layers(model)):
        raise ValueError(f"{source} has no MatMul or Gemm whose weight is an initializer. Fold its constants first.")
    smooth(model, dense, largest_by_channel(model, dense, samples))
    ONNXModel(model).clean_initializers()
    recipe = {
        # Only the matmuls that have weights. Rounding the scores or the probabilities would keep attention from fusing.
        "op_types_to_quantize": ["MatMul", "Gemm"],
        "nodes_to_quantize": [node.name for node in dense],
        # Only their operands. Their results go on in floating point, to a bias, an activation or a norm.
        "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
        "per_channel": True,
    }
    quantization.quantize_static(model, target, Samples(samples), **recipe | options)


def dense_layers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The quantizer picks nodes by their names, so each gets one."""
    matrices = {each.name for each in model.graph.initializer if len(each.dims) == 2}
    products = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]
    dense = [node for node in products if node.input[1] in matrices and not is_set(node, "transA")]
    for node in dense:
        node.name = node.name or node.output[0]
    return dense


def is_set(node: onnx.NodeProto, flag: str) -> bool:
    return any(attribute.name == flag and attribute.i for attribute in node.attribute)


def largest_by_channel(model: onnx.ModelProto, dense: list[onnx.NodeProto], samples: Sequence[Inputs]) -> Inputs:
    """The greatest magnitude of each channel of the dense layers' inputs."""
    names, outputs = list(dict.fromkeys(node.input[0] for node in dense)), len(model.graph.output)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    del model.graph.output[outputs:]
    largest = dict.fromkeys(names, 0)
    for sample in samples:
        for name, values in zip(names, session.run(names, sample), strict=True):
            largest[name] = np.maximum(largest[name], abs(values).reshape(-1, values.shape[-1]).max(axis=0))
    return largest


def smooth(model: onnx.ModelProto, dense: list[onnx.NodeProto], largest: Inputs, strength: float = 0.7) -> None:
    """Divide each channel of a dense layer's input by a number, and multiply its weights by that: SmoothQuant.

    A few channels of a trained encoder are tens of times larger than the rest, and would leave those a step or two of
    int8. The division also gives the quantizer a tensor of its own to round, so the residual stays in floating point.
    """
    graph, readers = model.graph, defaultdict(list)
    stored = {each.name: each for each in graph.initializer}
    for node in dense:
        readers[node.input[0]].append(node)
    for name, nodes in readers.items():
        # Each has a row for each input channel.
        weights = [numpy_helper.to_array(stored[node.input[1]]) for node in nodes]
        weights = [each.T if is_set(node, "transB") else each for node, each in zip(nodes, weights, strict=True)]
        of_inputs, of_weights = (np.maximum(each, 1e-3) for each in (largest[name], abs(np.hstack(weights)).max(1)))
        divisors = of_inputs**strength / of_weights ** (1 - strength)
        graph.initializer.append(numpy_helper.from_array(1 / divisors, f"{name}_smoothing"))
        scaling = helper.make_node("Mul", [name, f"{name}_smoothing"], [f"{name}_smooth"], f"{nodes[0].name}_smooth")
        graph.node.insert(list(graph.node).index(nodes[0]), scaling)
        for node, weight in zip(nodes, weights, strict=True):
            # A new tensor, since other nodes may share the old one.
            scaled = (weight.T * divisors) if is_set(node, "transB") else weight * divisors[:, None]
            node.input[:2] = f"{name}_smooth", f"{node.output[0]}_weight"
            graph.initializer.append(numpy_helper.from_array(scaled, node.input[1]))


LAYER = """
<ir_version: 9, opset_import: ["": 20]>
layer (float[batch, length, 384] embedded, float[batch, 1, 1, length] padding) => (float[batch, length, 384] y)
<int64[4] by_head = {0, 0, 12, 32}, int64[3] whole = {0, 0, 384}, float root = {5.656854}>
{
    x = LayerNormalization(embedded, gain)
    q1 = MatMul(x, wq)  q2 = Reshape(q1, by_head)  q = Transpose<perm = [0, 2, 1, 3]>(q2)
    k1 = MatMul(x, wk)  k2 = Reshape(k1, by_head)  k = Transpose<perm = [0, 2, 3, 1]>(k2)
    v1 = MatMul(x, wv)  v2 = Reshape(v1, by_head)  v = Transpose<perm = [0, 2, 1, 3]>(v2)
    s1 = MatMul(q, k)   s2 = Div(s1, root)         s3 = Add(s2, padding)  p = Softmax(s3)
    a1 = MatMul(p, v)   a2 = Transpose<perm = [0, 2, 1, 3]>(a1)           a = Reshape(a2, whole)
    h1 = MatMul(a, wo)  h2 = Add(h1, embedded)     h = LayerNormalization(h2, gain)
    f1 = MatMul(h, up)  f2 = Gelu(f1)              f3 = MatMul(f2, down)  y = Add(f3, h2)
}
"""


def small_encoder(generator: np.random.Generator) -> onnx.ModelProto:
    """One layer of MiniLM's size. As in a trained model, a few channels are large, and their weights small."""
    model, gain = onnx.parser.parse_model(LAYER), np.where(np.arange(384) % 100, 1, 30)
    shapes = {**dict.fromkeys(("wq", "wk", "wv", "wo"), (384, 384)), "up": (384, 1536), "down": (1536, 384)}
    weights = {name: generator.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    weights |= {name: weights[name] / gain[:, None] for name in ("wq", "wk", "wv", "up")} | {"gain": gain}
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(each), name) for name, each in weights.items())
    return model


def sample(generator: np.random.Generator, batch: int, length: int) -> Inputs:
    is_padding = np.arange(length) >= generator.integers(length // 2, length + 1, (batch, 1, 1, 1))
    return {"embedded": generator.standard_normal((batch, length, 384), "f"), "padding": np.float32(-20 * is_padding)}


def main(folder: Path) -> None:
    generator = np.random.default_rng(0)
    source, library = folder / "float32.onnx", folder / "model.so"
    onnx.save(small_encoder(generator), source)
    # Calibrate on a few hundred real inputs. Any value beyond the range that they show is clipped.
    samples, inputs = [sample(generator, 4, 64) for _ in range(4)], sample(generator, 8, 128)
    shapes = {name: array.shape for name, array in inputs.items()}
    (right,) = onnxruntime.InferenceSession(source).run(None, inputs)

    def show(title: str, path: Path) -> dict:
        """`check` compares the library with onnxruntime on the same quantized file. `cast` is for attention."""
        report = tcsched.compile(path, "a100", library, shapes=shapes, cast="float16", check=inputs).report
        (found,) = onnxruntime.InferenceSession(path).run(None, inputs)
        print(f"\n{title}: {report['launches']} launches, estimated at {report['int8']['seconds'] * 1e6:.0f} µs")
        print(f"  Quantizing changed the output by {np.linalg.norm(found - right) / np.linalg.norm(right):.1%}")
        for op in report["ops"]:
            print(" ", op["workload"] if op["config"] else f"{op['workload']} fell back: {op['reason']}")
        return report["int8"]

    # 1. By default the quantizer rounds nearly every tensor, attention's too. That is slower than float16.
    quantization.quantize_static(source, folder / "defaults.onnx", Samples(samples))
    defaults = show("onnxruntime's defaults", folder / "defaults.onnx")
    print(f"  In float16 it would take about {defaults['float16_seconds'] * 1e6:.0f} µs")

    # 2. With the recipe, each norm, attention and activation quantizes its own result, and a layer is seven launches.
    quantize(source, folder / "int8.onnx", samples)
    recipe = show("The recipe", folder / "int8.onnx")
    assert recipe["seconds"] < defaults["float16_seconds"] < defaults["seconds"]


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the quantizer's advice to preprocess, which these models do not need
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
