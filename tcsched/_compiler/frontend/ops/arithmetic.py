"""Elementwise functions that Relax lacks, or defines loosely. Two operands have one dtype, and broadcast."""

import numpy as np
from tvm import relax, tirx

from tcsched._compiler.frontend.ops.checks import checked_divisor
from tcsched._compiler.frontend.ops.compute import compute
from tcsched._compiler.frontend.ops.tensors import as_dtype, broadcast_shape, expanded, like, widened
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_float
from tcsched._tvm.aliases import Expr, PrimExpr, Tensor

op = relax.op

# A greater power of anything but 0, 1 and −1 overflows int64.
_EXPONENT_BITS = 6


def math_function(name: str, *operands: Expr) -> Expr:
    """A function of floats from C's and CUDA's math library, by its name for doubles."""
    dtype, shape = dtype_of(operands[0]), broadcast_shape([dims_of(each) for each in operands])
    wide = [widened(each) for each in operands]
    if hasattr(op, name):
        return as_dtype(getattr(op, name)(*wide), dtype)
    wide = [each if each.ty.ndim == 0 else expanded(each, shape) for each in wide]

    def element(index: list[PrimExpr], *tensors: Tensor) -> PrimExpr:
        values = [tensor(*index[: tensor.ndim]) for tensor in tensors]
        if hasattr(tirx, name):
            return getattr(tirx, name)(*values)
        return tirx.call_pure_extern(dtype_of(wide[0]), name if dtype == "float64" else f"{name}f", *values)

    # The prefix keeps the kernel's name apart from the function's.
    return as_dtype(compute(f"math_{name}", shape, element, *wide), dtype)


def fmod(x: Expr, y: Expr) -> Expr:
    """The remainder that has the sign of `x`."""
    if is_float(dtype_of(x)):
        return math_function("fmod", x, y)
    return emit(op.mod(x, checked_divisor(y)))


def remainder(x: Expr, y: Expr) -> Expr:
    """The remainder that has the sign of `y`, as Python's."""
    dtype = dtype_of(x)
    if not is_float(dtype):
        return emit(op.floor_mod(x, checked_divisor(y)))
    x, y = widened(x), widened(y)
    rest = fmod(x, y)
    return as_dtype(op.where(_has_other_sign(rest, y), rest + y, rest), dtype)


def divide(x: Expr, y: Expr) -> Expr:
    """A quotient of integers is truncated."""
    return emit(op.divide(x, checked_divisor(y)))


def floor_divide(x: Expr, y: Expr) -> Expr:
    """As Python's, where 1 // 0.1 is 9 although 1 / 0.1 rounds to 10."""
    dtype = dtype_of(x)
    if not is_float(dtype):
        return emit(op.floor_divide(x, checked_divisor(y)))
    x, y = widened(x), widened(y)
    rest = fmod(x, y)
    whole = emit(op.round((x - rest) / y))
    floored = op.where(_has_other_sign(rest, y), whole - like(x, 1), whole)
    return as_dtype(op.where(op.equal(y, like(y, 0)), x / y, floored), dtype)


def power(x: Expr, y: Expr) -> Expr:
    """An integer's power is exact, and one that would be a fraction is 0."""
    dtype = dtype_of(x)
    if is_float(dtype):
        return as_dtype(op.power(widened(x), widened(y)), dtype)
    x, y = as_dtype(x, "int64"), as_dtype(y, "int64")
    zero, one = like(x, 0), like(x, 1)
    size = emit(op.abs(y))
    size = emit(op.minimum(size, like(x, 2**_EXPONENT_BITS - 2) + op.bitwise_and(size, one)))
    result, square = one, x
    for bit in range(_EXPONENT_BITS):
        result = result * op.where(op.equal(op.bitwise_and(size, like(x, 1 << bit)), zero), one, square)
        square = emit(square * square)
    is_fraction = op.logical_and(op.less(y, zero), op.not_equal(op.abs(x), one))
    return as_dtype(op.where(is_fraction, zero, result), dtype)


def shift(x: Expr, count: Expr, *, is_left: bool) -> Expr:
    """A count that is negative, or the dtype's width or more, moves every bit out. C leaves those undefined."""
    zero, last = like(x, 0), like(x, np.iinfo(dtype_of(x)).bits - 1)
    within = emit(op.bitwise_and(count, last))
    shifted = (op.left_shift if is_left else op.right_shift)(x, within)
    emptied = zero if is_left or dtype_of(x).startswith("u") else op.right_shift(x, last)
    return emit(op.where(op.equal(within, count), shifted, emptied))


def expm1(x: Expr) -> Expr:
    """Accurate near 0, where exp(x) − 1 is not."""
    wide = widened(x)
    return as_dtype(op.tanh(wide * like(wide, 0.5)) * (op.exp(wide) + like(wide, 1)), dtype_of(x))


def log1p(x: Expr) -> Expr:
    return math_function("log1p", x)


def clamp(x: Expr, low: float, high: float) -> Expr:
    x = emit(x)
    return op.minimum(op.maximum(x, like(x, low)), like(x, high))


def _has_other_sign(rest: Expr, divisor: Expr) -> Expr:
    zero = like(rest, 0)
    is_below = op.logical_and(op.less(rest, zero), op.greater(divisor, zero))
    return op.logical_or(is_below, op.logical_and(op.greater(rest, zero), op.less(divisor, zero)))
