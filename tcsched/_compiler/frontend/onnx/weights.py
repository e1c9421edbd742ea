"""Reading an ONNX model's weights. Large ones are taken out of the protobuf, which ONNX's own tools copy whole."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.onnx.external_data import ExternalData
from tcsched._compiler.frontend.signature import refusing
from tcsched._compiler.graph.exprs import LARGE_ELEMENTS, is_known_dtype, named_constant
from tcsched._tvm.aliases import Expr


def split_off_weights(model: onnx.ModelProto, external: ExternalData | None) -> tuple[onnx.ModelProto, dict[str, Expr]]:
    """A copy of the model in which each large weight is an input, and those weights."""
    rest, weights = onnx.ModelProto(), {}
    _copy_fields(model, rest, but="graph")
    _copy_fields(model.graph, rest.graph, but="initializer")
    inputs = {info.name for info in model.graph.input}
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) < LARGE_ELEMENTS or (dtype := _dtype(tensor)) is None:
            rest.graph.initializer.append(tensor)
            continue
        if external and external_data_helper.uses_external_data(tensor):
            weights[tensor.name] = named_constant(external.read(tensor).view(dtype).reshape(tensor.dims), tensor.name)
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
    return sum(math.prod(each.dims) * dtype.itemsize for each in weights if (dtype := _dtype(each)) is not None)


def _weight(tensor: onnx.TensorProto) -> Expr:
    if external_data_helper.uses_external_data(tensor):
        raise Refused(f"the data of weight {tensor.name!r} is in another file, and not loaded. Pass the model's path.")
    with refusing(f"cannot read the weight {tensor.name!r}"):
        return named_constant(onnx.numpy_helper.to_array(tensor), tensor.name)


def _copy_fields(source: Any, target: Any, *, but: str) -> None:
    for field, value in source.ListFields():
        if field.name == but:
            continue
        if isinstance(value, int | str | bytes):
            setattr(target, field.name, value)
        else:
            getattr(target, field.name).MergeFrom(value)


def _dtype(tensor: onnx.TensorProto) -> np.dtype | None:
    """None unless its elements are stored just as NumPy holds them."""
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return dtype if is_known_dtype(dtype.name) else None
