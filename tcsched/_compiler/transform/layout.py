"""Converting a network to channels last, once.

Each convolution is wrapped in transposes, and every transpose sinks past the operators that do not care about it,
until it meets the next one and cancels, or reaches a GEMM that can read its operand transposed.

TVM's `ConvertLayout` goes back to the old layout around a pad, and around a binary operator whose operands differ in
rank or shape, such as a bias. Each return costs two transposes, and a GEMM cannot fuse what follows it.
"""

import functools

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.epilogue.steps import ACTIVATION_OPERATORS
from tcsched._compiler.fallback.operators import elementwise
from tcsched._compiler.graph.exprs import (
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
from tcsched._compiler.graph.layouts import (
    channels_first,
    in_layout,
    inverse,
    permuted,
    permuted_weight,
    spatial_letters,
    transposed_from,
)
from tcsched._compiler.graph.rewrite import Graph, rewrite_bindings, tidy
from tcsched._compiler.transform.layout_axes import ALONG_ROWS, IN_ANY_LAYOUT, ON_IMAGES, past_operator, past_split
from tcsched._compiler.transform.layout_functions import ChannelsLastFunctions
from tcsched._compiler.transform.layout_reshapes import into_weight, past_reshape
from tcsched._tvm.aliases import Expr

_ELEMENTWISE = {*elementwise.DEFINITIONS, *ACTIVATION_OPERATORS} - {"nn.prelu"}  # whose slopes lie along an axis
_TENSOR_CORE_DTYPES = ("float16", "int8")


def to_channels_last(mod: tvm.IRModule) -> tvm.IRModule:
    functions = ChannelsLastFunctions(mod)
    sinking = _Sinking(functions)
    return tidy(functions.added_to(rewrite_bindings(mod, sinking.rule, sinking.past_check)))


class _Sinking:
    """Only the transposes of images sink past everything. Others, such as attention's, are where a GEMM wants them."""

    def __init__(self, functions: ChannelsLastFunctions) -> None:
        self._functions = functions
        self._images: set[Expr] = set()  # transposes of what a convolution gave, or of what was computed from that
        self._before_convolutions = functools.cache(_before_convolutions)

    def rule(self, graph: Graph, var: Expr, value: Expr) -> Expr | None:
        operands = _operands(graph, value)
        on_image = op_name(value) in CONVOLUTIONS or any(self._is_image(graph, operand) for operand in operands)
        result = self._sunk(graph, var, value, operands, on_image)
        if (on_image or op_name(value) in ON_IMAGES) and op_name(result) == "permute_dims":
            self._images.add(var)
        return result

    def past_check(self, graph: Graph, var: Expr, value: Expr) -> Expr | None:
        """`var` is a match_cast, such as a skip connection needs if the image's size is dynamic."""
        origin, shape = transposed_from(graph, value), shape_of(var)
        if origin is None or shape is None or not self._is_image(graph, value):
            return None
        self._images.add(var)
        source, axes = origin
        kind = relax.TensorType([shape[axis] for axis in inverse(axes)], dtype_of(var))
        return relax.op.permute_dims(graph.builder.match_cast(source, kind), axes)

    def _is_image(self, graph: Graph, expr: Expr) -> bool:
        origin = transposed_from(graph, expr)
        # With three axes, channels first is also how attention transposes its keys.
        return origin is not None and (
            expr in self._images or (len(origin[1]) > 3 and origin[1] == channels_first(len(origin[1])))
        )

    def _sunk(self, graph: Graph, var: Expr, value: Expr, operands: list[Expr], on_image: bool) -> Expr | None:
        name = op_name(value)
        if not operands or any(operand.ty.ndim < 0 for operand in operands):
            return None
        if name in CONVOLUTIONS:
            return _convolution(graph, value)
        if name == "permute_dims":
            origin = transposed_from(graph, value)
            return origin and permuted_weight(graph, *origin)
        if name == "matmul":
            return into_weight(graph, value)
        if name in _ELEMENTWISE:
            return self._elementwise(graph, var, value, operands)
        if name == "concat":
            return self._concat(graph, value, operands)
        if name == "call_tir":
            return self._functions.past_call(graph, value) if on_image else None
        goes_on = var in self._before_convolutions(graph)
        origin = transposed_from(graph, operands[0])
        if name in ON_IMAGES and goes_on:
            axes = channels_first(operands[0].ty.ndim)
            return past_operator(graph, value, permuted(graph, operands[0], inverse(axes)), axes)
        if origin is None:
            return None
        if name in RESHAPES:
            return past_reshape(graph, var, *origin, on_image=on_image, goes_on=goes_on)
        if not on_image:
            return past_operator(graph, value, *origin) if name in IN_ANY_LAYOUT else None
        if isinstance(value, relax.TupleGetItem):
            return past_split(graph, value, *origin)
        # A row is best contiguous, which is worth a transpose if one is due anyway.
        return past_operator(graph, value, *origin, only_if_rows_are_last=name in ALONG_ROWS and not goes_on)

    def _common_axes(self, graph: Graph, operands: list[Expr]) -> list[int] | None:
        """An operand that is not yet channels last is worth transposing, since the network goes on in that layout."""
        found = [(origin[1], operand) for operand in operands if (origin := transposed_from(graph, operand))]
        for axes, operand in found:
            if axes == channels_first(len(axes)) and self._is_image(graph, operand):
                return axes
        agreed = found and len(found) == len(operands) and all(axes == found[0][0] for axes, _ in found)
        return found[0][0] if agreed else None

    def _elementwise(self, graph: Graph, var: Expr, call: Expr, operands: list[Expr]) -> Expr | None:
        computed = [one for one in operands if graph.weight(one) is None and one.ty.ndim == var.ty.ndim]
        whole = [one for one in computed if same_shape(shape_of(one), shape_of(var))]
        axes = self._common_axes(graph, whole or [one for one in computed if self._is_image(graph, one)])
        if axes is None:
            return None
        args = [_untransposed(graph, arg, axes) if is_tensor(arg) else arg for arg in call.args]
        return relax.op.permute_dims(rebuilt(call, args), axes)

    def _concat(self, graph: Graph, call: Expr, parts: list[Expr]) -> Expr | None:
        axes = None if call.attrs.axis is None else self._common_axes(graph, parts)
        if axes is None:
            return None
        sources = [permuted(graph, part, inverse(axes)) for part in parts]
        return relax.op.permute_dims(relax.op.concat(sources, axes[call.attrs.axis]), axes)


def _before_convolutions(graph: Graph) -> set[Expr]:
    """The convolutions, and all that they are computed from."""
    found: set[Expr] = set()
    for var in (binding.var for binding in reversed(graph.bindings)):
        if op_name(graph.given(var)) in CONVOLUTIONS or any(user in found for user in graph.users(var)):
            found.add(var)
    return found


def _operands(graph: Graph, value: Expr) -> list[Expr]:
    """The tensors that an operator reads. A part of a split reads what is split."""
    if isinstance(value, relax.TupleGetItem):
        value = graph.call(value.tuple_value, "split")
    return list(filter(is_tensor, graph.arguments(value)))


def _convolution(graph: Graph, call: Expr) -> Expr | None:
    spatial, attrs = spatial_letters(call), call.attrs
    if spatial is None:
        return None
    layout, weight_shape = f"N{spatial}C", shape_of(call.args[1])
    if attrs.data_layout == layout and graph.weight(call.args[1]) is None:
        # A better layout for the weight is not worth a transpose in every run, unless the data needs one too.
        return in_layout(graph, call, layout, attrs.kernel_layout)
    transposed = op_name(call).endswith("transpose")
    depthwise = attrs.groups > 1 and weight_shape and is_one(weight_shape[attrs.kernel_layout.index("I")])
    # Tensor cores read along the summed channels, and the fallback along the output's.
    on_tensor_cores = dtype_of(call.args[0]) in _TENSOR_CORE_DTYPES and (transposed or not depthwise)
    return in_layout(graph, call, layout, f"O{spatial}I" if on_tensor_cores else f"{spatial}IO")


def _untransposed(graph: Graph, operand: Expr, axes: list[int]) -> Expr:
    if operand.ty.ndim == 0:
        return operand
    if missing := list(range(len(axes) - operand.ty.ndim)):
        array = graph.weight(operand)
        operand = (
            relax.op.expand_dims(operand, missing) if array is None else as_constant(np.expand_dims(array, missing))
        )
    return permuted(graph, operand, inverse(axes))
