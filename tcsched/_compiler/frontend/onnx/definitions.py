"""What the ONNX standard says of an operator: its schema, its attributes' defaults and its function body."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
import onnx.version_converter

# The converters were read against the specification for these opsets.
OLDEST_OPSET, NEWEST_OPSET = 7, 29


def operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def node_name(node: onnx.NodeProto) -> str:
    """A node need not have a name; then its first output tells it from the others."""
    return node.name or next(iter(node.output), "")


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g.node)


def opset_of(proto: onnx.ModelProto | onnx.FunctionProto, default: int) -> int:
    return max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=default)


def upgraded(model: onnx.ModelProto, least: int = OLDEST_OPSET) -> onnx.ModelProto:
    """The model at an opset that the converters know. If ONNX cannot convert it, its old attributes are refused."""
    if opset_of(model, least) >= least:
        return model
    try:
        return onnx.version_converter.convert_version(model, least)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return model


@functools.cache
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema | None:
    """onnxruntime's optimizer writes LayerNormalization into models older than it is, so a later schema counts too."""
    if not onnx.defs.has(op):
        return None
    versions = range(opset, max(opset, onnx.defs.onnx_opset_version()) + 1)
    return next((onnx.defs.get_schema(op, version) for version in versions if onnx.defs.has(op, version)), None)


@functools.cache
def default_attributes(op: str, opset: int) -> dict[str, Any]:
    schema = schema_of(op, opset)
    defaults = [attribute.default_value for attribute in schema.attributes.values()] if schema else []
    return {default.name: attribute_value(default) for default in defaults if default.name}


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    def plain(value: Any) -> Any:
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    value = onnx.helper.get_attribute_value(attribute)
    return tuple(map(plain, value)) if isinstance(value, list) else plain(value)


def dtype_named(code: int) -> str:
    if code == onnx.TensorProto.STRING or code not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"the element type {code} is not a kind of number")
    return str(onnx.helper.tensor_dtype_to_np_dtype(code))


def has_body(schema: onnx.defs.OpSchema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def function_body(node: onnx.NodeProto, schema: Any, types: Sequence[onnx.TypeProto]) -> tuple[onnx.FunctionProto, int]:
    """The nodes that define this one, with its attributes filled in, and their opset."""
    if schema.has_context_dependent_function:
        opset = min(schema.context_dependent_function_opset_versions)
        given = node.SerializeToString(), [each.SerializeToString() for each in types]
        serialized = schema.get_context_dependent_function_with_opset_version(opset, *given)
    else:
        opset = min(schema.function_opset_versions)
        serialized = schema.get_function_with_opset_version(opset)
    body = onnx.FunctionProto.FromString(serialized)
    if not body.node:
        raise ValueError("ONNX does not define it for these attributes and inputs")
    attributes = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.name}
    _fill_in(body.node, attributes | {attribute.name: attribute for attribute in node.attribute})
    return body, opset_of(body, opset)


def output_dtypes(node: onnx.NodeProto, schema: Any, types: dict[str, onnx.TypeProto]) -> dict[str, str]:
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(str(error)) from error
    return {name: dtype_named(each.tensor_type.elem_type) for name, each in inferred.items()}


def _fill_in(nodes: Sequence[onnx.NodeProto], given: dict[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for attribute in list(node.attribute):
            if attribute.HasField("g"):
                _fill_in(attribute.g.node, given)
            elif attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
