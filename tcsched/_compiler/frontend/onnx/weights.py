"""Reading an ONNX model's weights. Large ones are taken out of the protobuf, which ONNX's own tools copy whole."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.onnx.extents import SubByteTensor, Value, dtype_of_value
from tcsched._compiler.frontend.onnx.external_data import ExternalData
from tcsched._compiler.frontend.signature import refusing
from tcsched._compiler.graph.exprs import LARGE_ELEMENTS, is_known_dtype, named_constant
from tcsched._tvm.aliases import Expr

_SUB_BYTE = {
    code: name.lower() for name, code in onnx.TensorProto.DataType.items() if name in ("INT4", "UINT4", "INT2", "UINT2")
}


def split_off_weights(model: onnx.ModelProto, external: ExternalData | None) -> tuple[onnx.ModelProto, dict[str, Expr]]:
    """A copy of the model in which each large weight is an input, and those weights."""
    rest, weights = onnx.ModelProto(), {}
    _copy_fields(model, rest, but="graph")
    _copy_fields(model.graph, rest.graph, but="initializer")
    inputs = {info.name for info in model.graph.input}
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) < LARGE_ELEMENTS or (dtype := _stored_dtype(tensor)) is None:
            rest.graph.initializer.append(tensor)
            continue
        if external and external_data_helper.uses_external_data(tensor):
            array = external.read(tensor).view(dtype).reshape(_stored_shape(tensor))
            weights[tensor.name] = named_constant(array, tensor.name)
        else:
            weights[tensor.name] = _weight(tensor)
        if tensor.name not in inputs:
            rest.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    if external:
        external.load_into(rest)
    return rest, weights


def weights_of(graph: onnx.GraphProto) -> dict[str, Expr]:
    if graph.sparse_initializer:
        raise Refused(f"the weight {graph.sparse_initializer[0].values.name!r} is sparse. Save it as a dense tensor.")
    return {tensor.name: _weight(tensor) for tensor in graph.initializer}


def weight_bytes(model: onnx.ModelProto) -> int:
    """From their shapes. Protobuf would serialise the model to tell its size."""
    weights = model.graph.initializer
    dtypes = ((each, _stored_dtype(each)) for each in weights)
    return sum(math.prod(_stored_shape(each)) * dtype.itemsize for each, dtype in dtypes if dtype is not None)


def sub_byte_tensors(graph: onnx.GraphProto, values: Mapping[str, Value]) -> dict[str, SubByteTensor]:
    """The graph's weights of 2 or 4 bits, whose bytes are among `values`. A large one has become an input."""
    inputs = ((info.name, info.type.tensor_type) for info in graph.input)
    declared = {name: (kind.elem_type, [dim.dim_value for dim in kind.shape.dim]) for name, kind in inputs}
    declared |= {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in graph.initializer}
    return {
        name: SubByteTensor(values[name], shape, _SUB_BYTE[code])
        for name, (code, shape) in declared.items()
        if code in _SUB_BYTE and dtype_of_value(values[name]) == "uint8"
    }


def _weight(tensor: onnx.TensorProto) -> Expr:
    if external_data_helper.uses_external_data(tensor):
        raise Refused(f"the data of weight {tensor.name!r} is in another file, and not loaded. Pass the model's path.")
    with refusing(f"cannot read the weight {tensor.name!r}"):
        if tensor.data_type not in _SUB_BYTE:
            return named_constant(onnx.numpy_helper.to_array(tensor), tensor.name)
        content = tensor.raw_data or bytes(np.array(tensor.int32_data).astype(np.uint8))
        return named_constant(np.frombuffer(content, np.uint8).reshape(_stored_shape(tensor)), tensor.name)


def _stored_shape(tensor: onnx.TensorProto) -> list[int]:
    """Integers of 2 or 4 bits are kept as bytes, in one row unless each of their rows is whole bytes."""
    if tensor.data_type not in _SUB_BYTE:
        return list(tensor.dims)
    per_byte, (*outer, last) = 8 // int(_SUB_BYTE[tensor.data_type][-1]), tensor.dims or [1]
    return [-(-math.prod(tensor.dims) // per_byte)] if last % per_byte else [*outer, last // per_byte]


def _copy_fields(source: Any, target: Any, *, but: str) -> None:
    for field, value in source.ListFields():
        if field.name == but:
            continue
        if isinstance(value, int | str | bytes):
            setattr(target, field.name, value)
        else:
            getattr(target, field.name).MergeFrom(value)


def _stored_dtype(tensor: onnx.TensorProto) -> np.dtype | None:
    """None unless it is stored just as NumPy holds an array of `_stored_shape`."""
    if tensor.data_type in _SUB_BYTE:
        return np.dtype(np.uint8)
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return dtype if is_known_dtype(dtype.name) else None
