"""Reading an ONNX file, and checking what can be checked before any operator is converted."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import tvm
from google.protobuf.message import DecodeError

from tcsched._errors import Refused
from tcsched._frontend.main_function import build_main
from tcsched._frontend.onnx.walk import Walker, is_supported, node_name, operator_name
from tcsched._frontend.shapes import Dynamic, Shape, resolve_shapes
from tcsched._frontend.signature import Signature, cause, unsupported

_GIT_LFS_POINTER = b"version https://git-lfs"


def import_onnx(model: Path | onnx.ModelProto, shapes: Any) -> tvm.IRModule:
    source = repr(str(model)) if isinstance(model, Path) else "the ModelProto"
    if isinstance(model, Path):
        model = _read(model)
    if not model.graph.output:
        raise Refused(f"{source} is not an ONNX model, or is cut short: it holds no graph with an output.")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    graph = model.graph
    _require_supported(graph)

    weights = {tensor.name for tensor in graph.initializer}
    inputs = [info for info in graph.input if info.name not in weights]
    dtypes = {info.name: _dtype(info) for info in inputs}
    declared = {info.name: _declared_shape(info) for info in inputs}
    signature = Signature()
    for name, shape in resolve_shapes(declared, shapes, keep_dynamic=False).items():
        signature.add_input(name, list(map(signature.extent, shape)), dtypes[name])

    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    opset, params = max(versions, default=1), list(signature.inputs.values())
    mod = build_main(params, lambda builder: Walker(builder, signature, opset).outputs_of(graph))
    return signature.record(mod, [info.name for info in graph.output])


def _read(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        with path.open("rb") as file:
            if file.read(len(_GIT_LFS_POINTER)) == _GIT_LFS_POINTER:
                raise Refused(f"{str(path)!r} is a Git LFS pointer, not the model. Run: git lfs pull") from None
        raise Refused(f"{str(path)!r} is not an ONNX model, or is corrupt: it does not parse.") from None
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise Refused(f"cannot read the external data of {str(path)!r}: {cause(error)}") from None
    return model


def _require_supported(graph: onnx.GraphProto) -> None:
    strangers = defaultdict(list)
    for node in _nodes(graph):
        if not is_supported(node):
            strangers[operator_name(node)].append(node_name(node))
    if strangers:
        raise unsupported(strangers)


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g)


def _dtype(info: onnx.ValueInfoProto) -> str:
    code = info.type.tensor_type.elem_type
    if code == onnx.TensorProto.STRING or code not in onnx.helper.get_all_tensor_dtypes():
        raise Refused(f"input {info.name!r} is not a tensor of numbers, and only those can be compiled.")
    return str(onnx.helper.tensor_dtype_to_np_dtype(code))


def _declared_shape(info: onnx.ValueInfoProto) -> Shape | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.dim_value > 0 else Dynamic("" if dim.dim_param in ("?", "None") else dim.dim_param)
        for dim in info.type.tensor_type.shape.dim
    )
