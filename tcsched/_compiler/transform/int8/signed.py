"""Keeping quantized tensors in int8.

Taking 128 from a uint8 tensor and from its zero point changes no value that it stands for. Each uint8 variable is given
the value "an int8 tensor, plus 128", which its readers then see through, so that only a model's output is shifted back.
"""

import functools

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.graph.attention import ATTENTION
from tcsched._compiler.graph.blocks import elementwise
from tcsched._compiler.graph.exprs import RESHAPES, as_constant, as_weight, cast, dtype_of, op_name, rebuilt, shape_of
from tcsched._compiler.graph.layouts import transposed_from
from tcsched._compiler.graph.rewrite import Graph, dtypes_in
from tcsched._compiler.transform.attention import decompose_attention
from tcsched._compiler.transform.int8.round_trips import quantized, source_of_round_trip
from tcsched._compiler.transform.int8.tensors import (
    Tensor,
    along,
    as_expr,
    combined,
    converted,
    is_known,
    is_scalar,
    read,
)
from tcsched._tvm.aliases import Expr

EIGHT_BIT = ("int8", "uint8")
SHIFT = np.array(128, np.int32)

MAX_POOLS = tuple(f"nn.max_pool{rank}d" for rank in (1, 2, 3))
# These pick elements and change none, so they give the same before a shift or a positive scale as after it.
SELECTIONS = (*RESHAPES, "permute_dims", "strided_slice", *MAX_POOLS)


def has_8_bit_tensors(mod: tvm.IRModule) -> bool:
    return not dtypes_in(mod).isdisjoint(EIGHT_BIT)


def in_int8(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    name = op_name(call)
    if not name or shape_of(var) is None:
        return None
    if name == "quantize" and dtype_of(var) in EIGHT_BIT and is_zero_point_of(graph, call.args[2], dtype_of(var)):
        return _as_given(graph, _quantize(graph, call, dtype_of(var)), dtype_of(var))
    if name == "dequantize" and (data := _unshifted(graph, call.args[0])) is not None:
        if not is_zero_point_of(graph, call.args[2], "uint8"):
            return None
        zero_point = _int8_zero_point(graph, call.args[2], "uint8")
        return rebuilt(call, [data, call.args[1], as_expr(zero_point)])
    if name in SELECTIONS:
        if (data := _unshifted(graph, call.args[0])) is not None:
            return _as_given(graph, rebuilt(call, [data, *call.args[1:]]), "uint8")
        return _before_dequantize(graph, call)
    if name == ATTENTION and all(graph.call(arg, "dequantize") is not None for arg in call.args[:2]):
        return decompose_attention(graph, var, call)  # no attention kernel takes int8, but a GEMM does
    if name == "concat" and isinstance(parts := graph.value(call.args[0]), relax.Tuple):
        sources = [_unshifted(graph, part) for part in parts.fields]
        if all(source is not None for source in sources):
            return _as_given(graph, rebuilt(call, [relax.Tuple(sources)]), "uint8")
    return None


def signed(graph: Graph, data: Expr, zero_point: Tensor) -> tuple[Tensor, Tensor]:
    """An 8-bit tensor as int8, with the int32 zero point that keeps its meaning."""
    zero_point = converted(graph, zero_point, "int32")
    if dtype_of(data) == "int8":
        return read(graph, data), zero_point
    source = _unshifted(graph, data)
    if source is None:
        source = _less_shift(graph, read(graph, data))
    return read(graph, source), combined(graph, "subtract", zero_point, SHIFT)


def dequantize_of_8_bits(graph: Graph, expr: Expr) -> Expr | None:
    """The call that gives `expr`, if it is one, and its operands' shapes are known."""
    call: Expr = graph.call(expr, "dequantize")
    is_of_8_bits = call is not None and dtype_of(call.args[0]) in EIGHT_BIT
    return call if is_of_8_bits and all(shape_of(arg) is not None for arg in call.args) else None


def is_zero_point_of(graph: Graph, zero_point: Expr, dtype: str) -> bool:
    """Whether this 8-bit dtype holds it. Relax lets a zero point have another dtype than its tensor."""
    if dtype_of(zero_point) == dtype:
        return True
    values, limits = graph.constant(zero_point), np.iinfo(dtype)
    return values is not None and bool(np.isin(values, range(limits.min, limits.max + 1)).all())


def _int8_zero_point(graph: Graph, zero_point: Expr, dtype: str) -> Tensor:
    return read(graph, zero_point) if dtype == "int8" else _less_shift(graph, read(graph, zero_point))


def _less_shift(graph: Graph, tensor: Tensor) -> Tensor:
    if is_known(tensor):
        return np.asarray(tensor.astype(np.uint8, copy=False) ^ np.uint8(SHIFT)).view(np.int8)
    return converted(graph, combined(graph, "subtract", converted(graph, tensor, "int32"), SHIFT), "int8")


def _as_given(graph: Graph, data: Expr, dtype: str) -> Expr:
    """The int8 tensor `data` in the dtype that the model gave it."""
    if dtype == "int8":
        return data
    return relax.op.astype(relax.op.add(cast(graph.emit(data), "int32"), as_constant(SHIFT)), "uint8")


def _unshifted(graph: Graph, expr: Expr) -> Expr | None:
    """The int8 tensor that the uint8 `expr` is 128 more than, if it was made so."""
    addition = graph.call(graph.operand(expr, "astype"), "add") if dtype_of(expr) == "uint8" else None
    if addition is None or (source := graph.operand(addition.args[0], "astype")) is None or dtype_of(source) != "int8":
        return None
    return source if graph.scalar(addition.args[1]) == SHIFT and not shape_of(addition.args[1]) else None


def _quantize(graph: Graph, call: Expr, dtype: str) -> Expr:
    real, scale, zero_point = read(graph, call.args[0]), read(graph, call.args[1]), call.args[2]
    zero_point = _int8_zero_point(graph, zero_point, dtype)
    if all(map(is_known, (real, scale, zero_point))):
        # Quantization-aware training leaves the weights in floating point.
        scale, zero_point = (along(graph, values, call.attrs.axis, real.ndim) for values in (scale, zero_point))
        return as_constant(elementwise(quantized, [real, scale, zero_point], "int8"))
    if all(is_known(each) and each.size == 1 for each in (scale, zero_point)):
        source = source_of_round_trip(
            graph, call.args[0], scale.item(), zero_point.item(), functools.partial(_origin, graph)
        )
        if source is not None:
            return source
    return relax.op.quantize(call.args[0], call.args[1], as_expr(zero_point), call.attrs.axis, "int8")


def _origin(graph: Graph, data: Expr) -> Expr:
    while (call := graph.call(data, *SELECTIONS)) is not None:
        if op_name(call) in MAX_POOLS and may_hold_only_padding(call):
            break
        data = call.args[0]
    return data


def may_hold_only_padding(pool: Expr) -> bool:
    """The maximum of such a window is the dtype's lowest value, which dequantizes to another."""
    attrs = pool.attrs
    by_side = zip(attrs.padding, [*attrs.pool_size] * 2, [*attrs.dilation] * 2, strict=True)
    return any(int(pad) >= int(size) or (int(pad) and int(dilation) > 1) for pad, size, dilation in by_side)


def _before_dequantize(graph: Graph, call: Expr) -> Expr | None:
    """Select among the 8-bit values and dequantize after, which brings each `dequantize` next to its GEMM."""
    if (earlier := dequantize_of_8_bits(graph, call.args[0])) is None:
        return None
    data, scale, zero_point = earlier.args
    if is_scalar(scale) and is_scalar(zero_point):
        is_pool = op_name(call) in MAX_POOLS
        if is_pool and (may_hold_only_padding(call) or not (graph.scalar(scale) or 0) > 0):
            return None
        axis = 0
    elif origin := transposed_from(graph, call):
        axis = origin[1].index(earlier.attrs.axis % len(origin[1]))
    else:
        return None
    selected = graph.emit(rebuilt(call, [data, *call.args[1:]]))
    if not shape_of(selected):
        return None
    if (array := graph.constant(data)) is not None and (origin := transposed_from(graph, call)):
        selected = graph.emit(as_weight(array.transpose(origin[1])))
    return rebuilt(earlier, [selected, scale, zero_point], axis=axis)
