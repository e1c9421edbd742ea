"""Finding a weight that the model dequantizes with `dequantize`, or with plain arithmetic as torchao does.

    (integers − zero_points) × scales + offsets

Only the integers are required. Blocks are written as an axis of their own, or as scales that are repeated.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.graph.bit_fields import UNPACK, bits_of
from tcsched._compiler.graph.exprs import (
    RESHAPES,
    cast,
    dims_of,
    dtype_of,
    is_constant,
    is_static,
    op_name,
    shape_of,
    simplified,
)
from tcsched._compiler.graph.layouts import permuted_weight, transposed_from
from tcsched._compiler.graph.packed import PackedWeight, packed_from, repeated
from tcsched._compiler.graph.rewrite import Graph, expressions_in
from tcsched._compiler.transform.cast_exemptions import FLOAT16_MAX
from tcsched._compiler.transform.int8.signed import EIGHT_BIT, SELECTIONS, dequantize_of_8_bits
from tcsched._tvm.aliases import Expr

_FLOATS = ("float16", "bfloat16", "float32")
# Each holds the difference of any two 8-bit integers of one dtype.
_WIDE = (*_FLOATS, "int16", "int32", "int64")


@dataclass(frozen=True, eq=False)
class _Arithmetic:
    """The other tensors broadcast to the integers."""

    integers: Expr
    dtype: str  # to which the product and the sum are rounded
    zero_points: Expr | None = None
    scales: Expr | None = None
    offsets: Expr | None = None


@dataclass(frozen=True, eq=False)
class _ByBlock:
    """Element (i, j) of the weight has `matrix[i // steps[0], j // steps[1]]`."""

    matrix: Expr
    steps: tuple[int, ...]


def has_small_integers(mod: tvm.IRModule) -> bool:
    """Or words that may hold some."""
    tensors = (each for each in expressions_in(mod) if isinstance(each, relax.Var) or is_constant(each))
    return any(dtype_of(tensor) in (*EIGHT_BIT, "uint16", "uint32") for tensor in tensors)


def keep_packed(graph: Graph, _: Expr, call: Expr) -> Expr | None:
    name = op_name(call)
    if name == "matmul" and not _is_for_int8_gemm(graph, call):
        weight = _dequantized(graph, call.args[1], rows=1)
        return None if weight is None else relax.Call(call.op, [call.args[0], weight], call.attrs)
    if name == "take" and call.attrs.axis is not None:
        table = _dequantized(graph, call.args[0], rows=int(call.attrs.axis) % 2)
        return None if table is None else relax.Call(call.op, [table, call.args[1]], call.attrs)
    return None


def _is_for_int8_gemm(graph: Graph, matmul: Expr) -> bool:
    return all(dequantize_of_8_bits(graph, graph.before(arg, *SELECTIONS)) is not None for arg in matmul.args)


def _dequantized(graph: Graph, operand: Expr, rows: int) -> Expr | None:
    """The same matrix, from a packed weight whose rows lie along the axis `rows`, if its scales allow that."""
    if dtype_of(operand) not in _FLOATS or not _is_static_matrix(operand):
        return None
    source, shape, is_transposed = operand, dims_of(operand), False
    casts: list[str] = []
    while (call := graph.call(source, "astype", "permute_dims", *RESHAPES)) is not None:
        if dtype_of(inner := call.args[0]) not in _FLOATS:
            break
        if origin := transposed_from(graph, call):
            if shape_of(source) != tuple(shape):
                return None
            shape, is_transposed = dims_of(inner), is_transposed ^ (origin[1] == [1, 0])
        elif dtype_of(inner) != dtype_of(source):
            casts.insert(0, dtype_of(source))
        source = inner
    if (arithmetic := _read_arithmetic(graph, source)) is None:
        return None
    if (found := _packed(graph, arithmetic, shape, rows ^ is_transposed)) is None:
        return None
    weight, own_rows = found
    if casts and weight.dtype == "float32":
        weight = replace(weight, dtype=casts.pop(0))
    result = graph.emit(weight.transposed() if own_rows ^ is_transposed else weight.as_call())
    for dtype in casts:
        result = graph.emit(cast(result, dtype))
    return result


def _is_static_matrix(expr: Expr) -> bool:
    return (shape := shape_of(expr)) is not None and len(shape) == 2 and is_static(shape) and all(shape)


def _read_arithmetic(graph: Graph, expr: Expr) -> _Arithmetic | None:
    if (call := dequantize_of_8_bits(graph, expr)) is not None:
        return _read_dequantize(graph, call)
    if (integers := _widened_integers(graph, expr)) is not None:
        return _Arithmetic(integers, dtype_of(expr))
    if (call := graph.call(expr, "astype", "subtract", "multiply", "add")) is None or dtype_of(expr) not in _WIDE:
        return None
    name, dtype = op_name(call), dtype_of(expr)
    if name == "subtract":
        integers = _widened_integers(graph, call.args[0])
        return None if integers is None else _with_zero_points(graph, _Arithmetic(integers, dtype), call.args[1])
    if name == "astype":
        is_difference = graph.call(call.args[0], "subtract") is not None
        inner = _read_arithmetic(graph, call.args[0]) if is_difference else None
        is_whole = inner is not None and dtype_of(inner.zero_points) not in _FLOATS
        return replace(inner, dtype=dtype) if inner and is_whole else None
    before = ("astype", "subtract") if name == "multiply" else ("multiply",)
    for first, other in (call.args, reversed(call.args)) if dtype in _FLOATS else ():
        is_whole_weight = shape_of(first) == shape_of(expr) and graph.call(first, *before) is not None
        if is_whole_weight and (inner := _read_arithmetic(graph, first)) is not None:
            return replace(inner, scales=other) if name == "multiply" else replace(inner, offsets=other)
    return None


def _read_dequantize(graph: Graph, call: Expr) -> _Arithmetic | None:
    """It computes in float32. A float16 result saturates, so that one must be known not to overflow."""
    integers, scales, zero_points = call.args
    if dtype_of(call) != "float32":
        known = graph.constant(scales)
        if dtype_of(call) != "float16" or known is None or not 255 * float(abs(known).max(initial=0)) <= FLOAT16_MAX:
            return None
    axis, rank = int(call.attrs.axis), integers.ty.ndim

    def along_axis(vector: Expr) -> Expr:
        shape = [math.prod(dims_of(vector)) if each == axis % rank else 1 for each in range(rank)]
        return graph.emit(relax.op.reshape(vector, shape)) if vector.ty.ndim else vector

    arithmetic = _Arithmetic(integers, dtype_of(call), scales=along_axis(scales))
    centred = _with_zero_points(graph, arithmetic, along_axis(zero_points))
    return centred if centred and dtype_of(centred.zero_points) not in _FLOATS else None


def _widened_integers(graph: Graph, expr: Expr) -> Expr | None:
    """The 8-bit tensor that casts alone have made `expr` from."""
    while dtype_of(expr) in _WIDE and (source := graph.operand(expr, "astype")) is not None:
        if dtype_of(expr := source) in EIGHT_BIT:
            return expr
    return None


def _with_zero_points(graph: Graph, arithmetic: _Arithmetic, zero_points: Expr) -> _Arithmetic | None:
    """They get the integers' dtype if they are known to fit in as many bits, which makes each difference exact."""
    integers, source = arithmetic.integers, zero_points
    while (earlier := graph.operand(source, "repeat", "strided_slice", *RESHAPES)) is not None or (
        dtype_of(source) in _WIDE and (earlier := graph.operand(source, "astype")) is not None
    ):
        source = earlier
    bits = _bits(graph, integers)
    if (known := graph.constant(source)) is not None:
        lowest = -(2 ** (bits - 1)) if dtype_of(integers) == "int8" else 0
        fits = bool(np.isin(known, range(lowest, lowest + 2**bits)).all())
    else:
        fits = dtype_of(source) == dtype_of(integers) and _bits(graph, source) <= bits
    if fits:
        return replace(arithmetic, zero_points=graph.emit(cast(zero_points, dtype_of(integers))))
    return replace(arithmetic, zero_points=zero_points) if dtype_of(zero_points) in _FLOATS else None


def _bits(graph: Graph, integers: Expr) -> int:
    call = graph.call(graph.before(integers, "permute_dims", *RESHAPES), UNPACK)
    return 8 if call is None else bits_of(call)


def _packed(graph: Graph, arithmetic: _Arithmetic, shape: list[int], rows: int) -> tuple[PackedWeight, int] | None:
    """The weight, and the axis of `shape` that its rows lie along."""
    given = [arithmetic.scales, arithmetic.zero_points, arithmetic.offsets]
    own = shape_of(arithmetic.integers)
    if own is None or not is_static(own) or math.prod(own) != math.prod(shape):
        return None
    if arithmetic.scales is None:
        given[0] = relax.const(1, arithmetic.dtype)
    parts = [None if each is None else _by_block(graph, each, own, shape) for each in given]
    if any(part is None and each is not None for part, each in zip(parts, given, strict=True)):
        return None
    blocks = [
        math.gcd(*(part.steps[axis] for part in parts if part and part.steps[axis] < shape[axis])) or shape[axis]
        for axis in range(2)
    ]
    if blocks[1 - rows] == 1 and shape[1 - rows] > 1:
        rows = 1 - rows
        if blocks[1 - rows] == 1:  # a scale for each element
            return None
    block, order = blocks[1 - rows], [rows, 1 - rows]
    n, k = (shape[axis] for axis in order)

    def by_row(part: _ByBlock) -> Expr:
        down, across = (part.steps[axis] for axis in order)
        matrix = repeated(graph.emit, graph.emit(permuted_weight(graph, part.matrix, order)), 0, down, n)
        return repeated(graph.emit, matrix, 1, -(-across // block), -(-k // block))

    scales, zero_points, offsets = (part and by_row(part) for part in parts)
    if zero_points is None or (number := _one_integer(graph, arithmetic.zero_points)) is not None:
        zero_points = 0 if zero_points is None else number
    integers = arithmetic.integers if len(own) == 2 else graph.emit(relax.op.reshape(arithmetic.integers, shape))
    weight = packed_from(
        graph.emit,
        graph.emit(permuted_weight(graph, integers, order)),
        _bits(graph, arithmetic.integers),
        block,
        scales,
        zero_points,
        offsets,
        dtype=arithmetic.dtype,
        in_float32="float32" in (arithmetic.dtype, dtype_of(scales)),
    )
    return weight, rows


def _one_integer(graph: Graph, zero_points: Expr) -> int | None:
    source = graph.before(zero_points, "astype", "repeat", "strided_slice", *RESHAPES)
    return int(number) if dtype_of(zero_points) in EIGHT_BIT and (number := graph.scalar(source)) is not None else None


def _by_block(graph: Graph, tensor: Expr, own: Sequence[int], shape: Sequence[int]) -> _ByBlock | None:
    """`tensor` broadcasts to `own`, which is the matrix `shape` with at most one axis split into blocks."""
    given, dtype = shape_of(tensor), dtype_of(tensor)
    if given is None or not is_static(given) or len(given) > len(own):
        return None
    dims, steps = [1] * (len(own) - len(given)) + list(given), [1, 1]
    if len(own) == 3:
        axis = 0 if (own[0] * own[1], own[2]) == tuple(shape) and dims[1] == 1 else 1
        if (axis and (own[0], own[1] * own[2]) != tuple(shape)) or dims.pop(axis + 1) != 1:
            return None
        steps[axis] = own[axis + 1]
    elif tuple(own) != tuple(shape):
        return None
    elif (repeat := _repeat_behind(graph, tensor, shape)) is not None:
        tensor, dims = graph.emit(cast(repeat.args[0], dtype)), dims_of(repeat.args[0])
        steps[int(repeat.attrs.axis)] = int(repeat.attrs.repeats)
    narrow = graph.operand(tensor, "astype")
    if dtype == "float32" and narrow is not None and dtype_of(narrow) in _FLOATS:
        tensor = narrow
    steps = [extent if size == 1 else step for size, extent, step in zip(dims, shape, steps, strict=True)]
    is_matrix = dims == dims_of(tensor)
    return _ByBlock(tensor if is_matrix else graph.emit(relax.op.reshape(tensor, dims)), tuple(steps))


def _repeat_behind(graph: Graph, tensor: Expr, shape: Sequence[int]) -> Expr | None:
    """The `repeat` that makes `tensor` as long as `shape` along one axis, with a cut at the end and a cast."""
    source = tensor if graph.call(tensor, "astype") is None else graph.operand(tensor, "astype")
    if (cut := graph.call(source, "strided_slice")) is not None:
        starts, strides = cut.args[2].fields, cut.args[4].fields if len(cut.args) > 4 else ()
        if [*map(simplified, starts)] != [0] or [*map(simplified, strides)] not in ([], [1]):
            return None
        source = cut.args[0]
    repeat = graph.call(source, "repeat")
    if repeat is None or repeat.attrs.axis is None or not _is_static_matrix(source):
        return None
    axis, dims = int(repeat.attrs.axis) % 2, dims_of(tensor)
    return repeat if dims[axis] == shape[axis] and dims[1 - axis] == dims_of(source)[1 - axis] else None
