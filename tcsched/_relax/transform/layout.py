"""Converting a network to channels last, once.

Each convolution is wrapped in transposes, and every transpose sinks past the operators that do not care about it,
until it meets the next one and cancels, or reaches a GEMM that can read its operand transposed.

TVM's `ConvertLayout` goes back to the old layout around a pad, and around a binary operator whose operands differ in
rank or shape, such as a bias. Each return costs two transposes, and a GEMM cannot fuse what follows it.
"""

from collections.abc import Sequence

import numpy as np
import tvm
from tvm import relax

from tcsched._graph.exprs import (
    CONVOLUTIONS,
    RESHAPES,
    as_constant,
    dtype_of,
    is_one,
    is_tensor,
    op_name,
    rebuilt,
    same_shape,
    shape_of,
)
from tcsched._graph.layouts import axes_between, in_layout, permuted, spatial_letters, transposed_from, without_reshapes
from tcsched._graph.rewrite import Graph, rewrite
from tcsched._relax.partition.steps import ACTIVATION_OPERATORS
from tcsched._tvm.aliases import Expr

_ELEMENTWISE = frozenset(ACTIVATION_OPERATORS).union(
    """abs add astype ceil clip cos divide equal erf exp floor greater greater_equal less less_equal log maximum minimum
    multiply negative nn.leakyrelu nn.selu nn.softplus not_equal power round rsqrt sign sin sqrt square subtract where
    bitwise_xor""".split()  # noqa: SIM905
)
_POOLS = tuple(f"nn.{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3))
_REDUCTIONS = ("mean", "sum", "max", "min")
_ALONG_AN_AXIS = ("quantize", "dequantize", "nn.prelu")
_TENSOR_CORE_DTYPES = ("float16", "int8")


def to_channels_last(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite(mod, _sink)


def merge_reshapes(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite(mod, _as_one_reshape)


def _inverse(axes: Sequence[int]) -> list[int]:
    return [int(axis) for axis in np.argsort(axes)]


def _sink(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    name = op_name(call)
    if name in CONVOLUTIONS:
        return _convolution(graph, call)
    if name in _ELEMENTWISE:
        return _elementwise(graph, var, call)
    if name == "concat":
        return _concat(graph, call)
    if name == "permute_dims":
        origin = transposed_from(graph, call)
        return origin and permuted(graph, *origin)
    origin = transposed_from(graph, call.args[0]) if name and call.args else None
    return origin and _past_one_input(call, *origin)


def _convolution(graph: Graph, call: Expr) -> Expr | None:
    spatial, attrs = spatial_letters(call), call.attrs
    if spatial is None:
        return None
    layout, weight_shape = f"N{spatial}C", shape_of(call.args[1])
    transposed = op_name(call).endswith("transpose")
    depthwise = attrs.groups > 1 and weight_shape and is_one(weight_shape[attrs.kernel_layout.index("I")])
    if dtype_of(call.args[0]) in _TENSOR_CORE_DTYPES and (transposed or not depthwise):
        # Kernels are leanest with the summed channels contiguous. That is not worth a transpose in every run, unless
        # the data needs one too.
        as_given = attrs.data_layout == layout and graph.constant(call.args[1]) is None
        return in_layout(graph, call, layout, attrs.kernel_layout if as_given else f"O{spatial}I")
    origin = transposed_from(graph, call.args[0])
    if origin and origin[1] == axes_between(layout, attrs.data_layout) and not transposed:
        return in_layout(graph, call, layout, f"{spatial}IO")
    return None


def _elementwise(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    shape = shape_of(var)
    tensors = [arg for arg in call.args if is_tensor(arg)]
    whole = [arg for arg in tensors if same_shape(shape_of(arg), shape) and graph.constant(arg) is None]
    origins = [transposed_from(graph, arg) for arg in whole]
    axes = next((origin[1] for origin in origins if origin), None)
    if axes is None or any(arg.ty.ndim < 0 for arg in tensors):
        return None
    # An image that is not yet channels last is worth transposing, since the network goes on in that layout.
    is_image = len(axes) > 3 and axes == [0, len(axes) - 1, *range(1, len(axes) - 1)]
    if not is_image and not all(origin and origin[1] == axes for origin in origins):
        return None
    args = [_untransposed(graph, arg, axes) if is_tensor(arg) else arg for arg in call.args]
    return relax.op.permute_dims(rebuilt(call, args), axes)


def _untransposed(graph: Graph, operand: Expr, axes: list[int]) -> Expr:
    if operand.ty.ndim == 0:
        return operand
    if missing := list(range(len(axes) - operand.ty.ndim)):
        array = graph.constant(operand)
        operand = (
            relax.op.expand_dims(operand, missing) if array is None else as_constant(np.expand_dims(array, missing))
        )
    return permuted(graph, operand, _inverse(axes))


def _concat(graph: Graph, call: Expr) -> Expr | None:
    parts = graph.value(call.args[0])
    if not isinstance(parts, relax.Tuple) or call.attrs.axis is None:
        return None
    origins = [transposed_from(graph, part) for part in parts.fields]
    axes = origins[0] and origins[0][1]
    if not axes or not all(origin and origin[1] == axes for origin in origins):
        return None
    sources = [permuted(graph, part, _inverse(axes)) for part in parts.fields]
    return relax.op.permute_dims(relax.op.concat(sources, axes[call.attrs.axis]), axes)


def _past_one_input(call: Expr, source: Expr, axes: list[int]) -> Expr | None:
    name, attrs, args = op_name(call), call.attrs, [source, *call.args[1:]]
    if name in _POOLS or name == "image.resize2d":
        layout = "".join(attrs.layout[axis] for axis in _inverse(axes))
        if layout not in ("NWC", "NHWC", "NDHWC") or getattr(attrs, "out_layout", attrs.layout) != attrs.layout:
            return None
        moved = rebuilt(call, args, layout=layout, **({"out_layout": layout} if name in _POOLS else {}))
    elif name in _ALONG_AN_AXIS:
        moved = rebuilt(call, args, axis=axes[attrs.axis])
    elif name == "nn.pad" and attrs.pad_mode == "constant":
        widths = [attrs.pad_width[2 * axis + side] for axis in _inverse(axes) for side in (0, 1)]
        moved = rebuilt(call, args, pad_width=widths)
    elif name in _REDUCTIONS and attrs.axis is not None:
        reduced = sorted(axes[int(axis)] for axis in attrs.axis)
        moved = rebuilt(call, args, axis=reduced)
        if not attrs.keepdims:
            kept = [axis for axis in axes if axis not in reduced]
            axes = [sorted(kept).index(axis) for axis in kept]
    else:
        return None
    return relax.op.permute_dims(moved, axes)


def _as_one_reshape(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    """TVM runs a lone reshape as a view, but two in a row, or a transpose that moves no data, as a kernel."""
    shape, origin = shape_of(var), transposed_from(graph, call)
    if shape is None or not (origin or op_name(call) in RESHAPES) or shape_of(call.args[0]) is None:
        return None
    if origin:
        moved = [axis for axis, size in zip(origin[1], shape, strict=True) if not is_one(size)]
        if moved != sorted(moved):
            return None
    source = without_reshapes(graph, call.args[0])
    return source if same_shape(shape_of(source), shape) else relax.op.reshape(source, var.ty.shape)
