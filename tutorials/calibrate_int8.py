"""Quantize a transformer encoder to int8 with onnxruntime's quantizer, so that it runs faster than in float16.

`quantize` is the recipe, and takes any float32 ONNX encoder. The rest tries it on a small one. No GPU is needed.
"""

import logging
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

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


def quantize(source: Path, target: Path, samples: Sequence[Inputs], **options) -> None:
    """`samples` are typical inputs. `options` go to onnxruntime's `quantize_static`, in place of those below."""
    model = onnx.load(source)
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
