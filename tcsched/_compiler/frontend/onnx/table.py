"""Every operator that can be imported, and the check of a whole graph against that."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import onnx

from tcsched._compiler.frontend.onnx.converters import (
    attention,
    convolution,
    data_dependent,
    elementwise,
    fourier,
    fused_attention,
    indexing,
    loops,
    matmul,
    norms,
    packed,
    pooling,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    slicing,
    suppression,
    tensors,
)
from tcsched._compiler.frontend.onnx.definitions import (
    NEWEST_OPSET,
    all_nodes,
    attribute_value,
    default_attributes,
    has_body,
    node_name,
    operator_name,
    schema_of,
)
from tcsched._compiler.frontend.onnx.node import Converter
from tcsched._compiler.frontend.signature import unsupported

_FAMILIES = (
    *(attention, convolution, data_dependent, elementwise, fourier, fused_attention, indexing, matmul, norms),
    *(packed, pooling, quantized, recurrent, reductions, resize, sampling, sequences, shapes, slicing, tensors),
    *(loops, suppression),
)
CONVERTERS: dict[str, Converter] = {op: each for family in _FAMILIES for op, each in family.CONVERTERS.items()}

IF = "If"  # it has no converter, since the walk goes on inside its branches
# Its function body draws random numbers.
_BODY_UNSUPPORTED = ("Bernoulli",)


def defaults_of(op: str, opset: int) -> dict[str, Any]:
    return {**default_attributes(op, opset), **(CONVERTERS[op].defaults if op in CONVERTERS else {})}


def is_converted(node: onnx.NodeProto, opset: int) -> bool:
    """Whether a converter heeds all that this node has. If not, its function body is used."""
    return operator_name(node) in CONVERTERS and not _unheeded(node, opset)


def require_supported(nodes: Iterable[onnx.NodeProto], opset: int) -> None:
    """Refuse, all at once, every node that has neither a converter nor a function body."""
    strangers = defaultdict(list)
    for node in (node for node in all_nodes(nodes) if operator_name(node) != IF):
        op = operator_name(node)
        if not is_converted(node, opset) and (op in _BODY_UNSUPPORTED or not has_body(schema_of(op, opset))):
            extras = " and ".join(_unheeded(node, opset)) if op in CONVERTERS else ""
            strangers[f"{op} with {extras}" if extras else op].append(node_name(node))
    if strangers:
        raise unsupported(strangers)


def _unheeded(node: onnx.NodeProto, opset: int) -> list[str]:
    op = operator_name(node)
    converter, defaults = CONVERTERS[op], defaults_of(op, opset)
    heeded = converter.attributes.split()
    extras = [
        f"the attribute {attribute.name}"
        for attribute in node.attribute
        if attribute.name not in heeded and attribute_value(attribute) != defaults.get(attribute.name)
    ]
    inputs = converter.inputs
    if inputs is None:
        schema = schema_of(op, min(opset, NEWEST_OPSET))
        inputs = range(schema.max_input if schema else 0)
    return extras + [f"input {index}" for index, name in enumerate(node.input) if name and index not in inputs]
