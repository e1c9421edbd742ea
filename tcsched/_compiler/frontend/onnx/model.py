"""Reading an ONNX file, and checking what can be checked before any operator is converted."""

import contextlib
from pathlib import Path
from typing import Any

import onnx
import tvm
from google.protobuf.message import DecodeError
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.main_function import build_main
from tcsched._compiler.frontend.onnx.definitions import OLDEST_OPSET, opset_of, upgraded
from tcsched._compiler.frontend.onnx.external_data import ExternalData
from tcsched._compiler.frontend.onnx.functions import inlined
from tcsched._compiler.frontend.onnx.state import JoinedState, state_pairs, with_capacities
from tcsched._compiler.frontend.onnx.table import require_supported
from tcsched._compiler.frontend.onnx.walk import Walker
from tcsched._compiler.frontend.onnx.weights import split_off_weights, weights_of
from tcsched._compiler.frontend.onnx.weights_apart import lift_initializers, set_weights_apart
from tcsched._compiler.frontend.ops.checks import CheckingBuilder
from tcsched._compiler.frontend.relations import Learned
from tcsched._compiler.frontend.shapes import Dynamic, Shape, resolve_shapes
from tcsched._compiler.frontend.signature import Signature, refusing
from tcsched._compiler.frontend.source_weights import SourceWeights
from tcsched._compiler.frontend.values import emit
from tcsched._tvm.aliases import Expr

_GIT_LFS_POINTER = b"version https://git-lfs"


def import_onnx(
    model: Path | onnx.ModelProto,
    shapes: Any,
    *,
    keep_dynamic: bool,
    apart: SourceWeights | None = None,
    state: Any = None,
) -> tvm.IRModule:
    source = repr(str(model)) if isinstance(model, Path) else "the ModelProto"
    model, large_weights = _read(model) if isinstance(model, Path) else split_off_weights(model, None)
    if not model.graph.output:
        raise Refused(f"{source} is not an ONNX model, or is cut short: it holds no graph with an output.")
    model = upgraded(inlined(model))
    graph, opset = model.graph, opset_of(model, OLDEST_OPSET)
    require_supported(graph.node, opset)

    if apart is not None:
        lift_initializers(graph)
    weights = weights_of(graph) | large_weights
    inputs = [info for info in graph.input if info.name not in weights]
    dtypes = {info.name: _dtype(info) for info in inputs}
    declared = {info.name: _declared_shape(info, is_given=bool(shapes)) for info in inputs}
    resolved = resolve_shapes(declared, shapes, keep_dynamic=keep_dynamic)
    stored = {} if apart is None else set_weights_apart(graph, weights, apart)
    signature, names = Signature(), [info.name for info in graph.output]
    pairs = state_pairs(state, declared, names)
    resolved = with_capacities(graph, pairs, declared, resolved)
    joined, returned = (
        JoinedState(signature, pairs, resolved, dtypes),
        [each for each in names if each not in pairs.values()],
    )
    if not returned:
        raise Refused("--state takes all of the model's outputs, so it would give none.")

    def emit_body() -> list[Expr]:
        values = weights | {name: emit(each) for name, each in stored.items()} | signature.inputs
        with signature.relations.learning_all():
            outputs = Walker(signature.relations, opset, values | joined.values()).outputs_of(graph)
        with signature.relations.learning_all():
            by_name = dict(zip(names, outputs, strict=True))
            new_values = joined.new_values(by_name)
        with refusing("cannot join the state with its outputs", (ValueError,)):
            return signature.results([by_name[name] for name in returned], new_values)

    while True:
        for name, shape in resolved.items():
            if name not in pairs:
                signature.add_input(name, list(map(signature.extent, shape)), dtypes[name])
        joined.declare()
        # Each attempt that ends this way has settled an axis or a slice, and those are finite.
        with contextlib.suppress(Learned):
            mod = build_main(signature.params, emit_body, CheckingBuilder(signature.relations, signature.updated))
            types = mod["main"].ret_ty.fields if len(returned) > 1 or pairs else [mod["main"].ret_ty]
            return signature.record(mod, _output_names(returned, types))


def _output_names(outputs: list[str], types: list[Any]) -> list[str]:
    """One for each tensor. An output that is listed again, and the tensors of a sequence, are named by position."""
    unused = set(outputs)
    taken, names = frozenset(unused), []
    for output, kind in zip(outputs, types, strict=False):
        count = len(kind.fields) if isinstance(kind, relax.TupleType) else 1
        if count == 1 and output in unused:
            unused.remove(output)
            names.append(output)
            continue
        for _ in range(count):
            name = f"output_{len(names)}"
            while name in taken:
                name += "_"
            names.append(name)
    return names


def _read(path: Path) -> tuple[onnx.ModelProto, dict[str, Expr]]:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        with path.open("rb") as file:
            if file.read(len(_GIT_LFS_POINTER)) == _GIT_LFS_POINTER:
                raise Refused(f"{str(path)!r} is a Git LFS pointer, not the model. Run: git lfs pull") from None
        raise Refused(f"{str(path)!r} is not an ONNX model, or is corrupt: it does not parse.") from None
    with refusing(f"cannot read the external data of {str(path)!r}", (OSError, ValueError)):
        return split_off_weights(model, ExternalData(path))


def _dtype(info: onnx.ValueInfoProto) -> str:
    code = info.type.tensor_type.elem_type
    if code == onnx.TensorProto.STRING or code not in onnx.helper.get_all_tensor_dtypes():
        raise Refused(f"input {info.name!r} is not a tensor of numbers, and only those can be compiled.")
    return str(onnx.helper.tensor_dtype_to_np_dtype(code))


def _declared_shape(info: onnx.ValueInfoProto, *, is_given: bool) -> Shape | None:
    """Some exporters write 0 for an open axis, so it means an empty one only in a model that is given no shapes."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= is_given
        else Dynamic("" if dim.dim_param in ("?", "None") else dim.dim_param, may_be_empty=True)
        for dim in info.type.tensor_type.shape.dim
    )
