"""Elementwise operators, with PyTorch's type promotion."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from tvm import relax

from tcsched._compiler.frontend.ops import arithmetic
from tcsched._compiler.frontend.ops.tensors import HALVES, aligned, like, widened
from tcsched._compiler.frontend.torch.call import AtenCall, converts, dtype_name, is_value
from tcsched._compiler.frontend.values import bound_value, emit
from tcsched._compiler.graph.exprs import dtype_of, is_float, op_name, simplified
from tcsched._tvm.aliases import Expr

op = relax.op

_SHIFTS = "bitwise_{0}_shift.Tensor bitwise_{0}_shift.Tensor_Scalar __{1}shift__.Tensor __{1}shift__.Scalar"
_FLOAT16_MAX = 65504
_STAND_INS = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}


def _operands(call: AtenCall, *values: Any) -> list[Expr]:
    """For one +, −, × or ÷. That rounds once in a half dtype too, and there the later passes recognise it."""
    return call.promoted(*values) if all(_fits(call, value) for value in values) else call.opmath(*values)


def _fits(call: AtenCall, value: Any) -> bool:
    if call.dtype not in HALVES:
        return True
    if isinstance(value, int | float):
        return torch.tensor(float(value), dtype=torch.float64).to(call.example.dtype).item() == value
    return is_value(value) and (value.ty.ndim > 0 or dtype_of(value) == call.dtype)


@converts("add.Tensor add.Scalar", op.add)
@converts("sub.Tensor sub.Scalar", op.subtract)
def _add(combine: Callable[..., Expr], call: AtenCall, x: Any, y: Any, alpha: Any = 1) -> Expr:
    if call.dtype == "bool":
        x, y, alpha = call.promoted(x, y, alpha)
        return op.logical_or(x, op.logical_and(y, alpha))
    if isinstance(alpha, int | float) and alpha == 1:
        if (moved := _moved_range(combine, call, x, y)) is not None:
            return moved
        return combine(*_operands(call, x, y))
    x, y, alpha = call.opmath(x, y, alpha)
    return combine(x, y * alpha)


def _moved_range(combine: Callable[..., Expr], call: AtenCall, x: Any, offset: Any) -> Expr | None:
    """`arange(n) + past` as one range, since a causal mask is recognised as a comparison of two."""
    made = bound_value(x)
    if op_name(made) != "arange" or call.dtype != "int64" or is_value(offset):
        return None
    start, stop, step = map(simplified, made.args)
    offset = offset if combine is op.add else -offset
    return op.arange(simplified(start + offset), simplified(stop + offset), step, "int64")


@converts("mul.Tensor mul.Scalar")
def _multiply(call: AtenCall, x: Any, y: Any) -> Expr:
    return (op.logical_and if call.dtype == "bool" else op.multiply)(*_operands(call, x, y))


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _divide(call: AtenCall, x: Any, y: Any, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return arithmetic.floor_divide(*call.opmath(x, y))
    if rounding_mode == "trunc" and not is_float(call.dtype):
        return arithmetic.divide(*call.promoted(x, y))
    if rounding_mode is None and not is_float(call.dtype):
        # PyTorch 2.6 records this under dynamic shapes, and with it the dtypes of all that follows.
        raise ValueError(f"PyTorch recorded a true division as {call.dtype}, so call .float() before it")
    quotient = call.tensor(op.divide(*_operands(call, x, y)))
    return quotient if rounding_mode is None else op.trunc(widened(quotient))


@converts("fmod.Tensor fmod.Scalar", arithmetic.fmod)
@converts("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", arithmetic.remainder)
@converts("pow.Tensor_Tensor pow.Scalar", arithmetic.power)
@converts(_SHIFTS.format("left", "l"), functools.partial(arithmetic.shift, is_left=True))
@converts(_SHIFTS.format("right", "r"), functools.partial(arithmetic.shift, is_left=False))
def _binary(build: Callable[..., Expr], call: AtenCall, x: Any, y: Any) -> Expr:
    return build(*call.promoted(x, y))


@converts("pow.Tensor_Scalar")
def _power(call: AtenCall, x: Expr, exponent: Any) -> Expr:
    is_number = isinstance(exponent, int | float)
    if is_number and exponent == 2:
        return _multiply(call, x, x)
    base, wide_exponent = call.opmath(x, exponent)
    if is_number and exponent in (1, 3):
        return base if exponent == 1 else base * base * base
    if is_number and is_float(call.dtype) and exponent in (0.5, -0.5, -1, -2):
        result = op.sqrt(base) if abs(exponent) == 0.5 else base if exponent == -1 else base * base
        return result if exponent > 0 else like(base, 1) / result
    return arithmetic.power(base, wide_exponent)


@converts("eq.Tensor eq.Scalar", op.equal)
@converts("lt.Tensor lt.Scalar", op.less)
@converts("le.Tensor le.Scalar", op.less_equal)
@converts("gt.Tensor gt.Scalar", op.greater)
@converts("ge.Tensor ge.Scalar", op.greater_equal)
def _compare(compare: Callable[..., Expr], call: AtenCall, x: Any, y: Any) -> Expr:
    examples = (_STAND_INS.get(type(example), example) for example in map(call.argument, (0, 1)))
    dtype = dtype_name(torch.result_type(*examples))
    if x is y and is_float(dtype) and compare not in (op.less, op.greater):
        return op.logical_not(_classify(op.isnan, call, x))  # TVM would take it for true
    operands = call.promoted(x, y, dtype=dtype)
    return compare(*(call.tensor(each, "int32") if dtype == "bool" else each for each in operands))


@converts("ne.Tensor ne.Scalar")
def _not_equal(call: AtenCall, x: Any, y: Any) -> Expr:
    return op.logical_not(_compare(op.equal, call, x, y))


@converts("logical_and", op.logical_and, op.logical_and)
@converts("logical_or", op.logical_or, op.logical_or)
@converts("logical_xor", op.logical_xor, op.logical_xor)
@converts("logical_not", op.logical_not, op.logical_not)
@converts("bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor", op.bitwise_and, op.logical_and)
@converts("bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor", op.bitwise_or, op.logical_or)
@converts("bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor", op.bitwise_xor, op.logical_xor)
@converts("bitwise_not", op.bitwise_not, op.logical_not)
@converts("maximum", op.maximum, op.logical_or)
@converts("minimum", op.minimum, op.logical_and)
def _exact(on_numbers: Callable[..., Expr], on_bools: Callable[..., Expr], call: AtenCall, *values: Any) -> Expr:
    return (on_bools if call.dtype == "bool" else on_numbers)(*call.promoted(*values))


@converts("where.self")
def _where(call: AtenCall, condition: Expr, x: Expr, y: Expr) -> Expr:
    return op.where(*aligned(call.tensor(condition, "bool"), call.tensor(x), call.tensor(y)))


@converts("clamp clamp.Tensor hardtanh")
def _clamp(call: AtenCall, x: Expr, low: Any, high: Any) -> Expr:
    x = call.tensor(x)
    are_numbers = isinstance(low, int | float) and isinstance(high, int | float)
    if are_numbers and call.dtype in ("float16", "float32") and -_FLOAT16_MAX <= low <= high <= _FLOAT16_MAX:
        return op.clip(x, float(low), float(high))
    x = x if low is None else emit(_exact(op.maximum, op.logical_or, call, x, low))
    return x if high is None else _exact(op.minimum, op.logical_and, call, x, high)


@converts("abs", op.abs)
@converts("neg", op.negative)
@converts("sqrt", op.sqrt)
@converts("erf", op.erf)
@converts("tanh", op.tanh)
@converts("sigmoid", op.sigmoid)
@converts("relu", op.nn.relu)
@converts("silu", op.nn.silu)
def _as_it_stands(function: Callable[[Expr], Expr], call: AtenCall, x: Expr) -> Expr:
    """The later passes look for these, and compute them in float32."""
    return x if function is op.abs and call.dtype in ("bool", "uint8") else function(call.tensor(x))


@converts("gelu")
def _gelu(call: AtenCall, x: Expr, approximate: str) -> Expr:
    return {"none": op.nn.gelu, "tanh": op.nn.gelu_tanh}[approximate](x)


@converts("leaky_relu")
def _leaky_relu(call: AtenCall, x: Expr, slope: float) -> Expr:
    x, factor = call.opmath(x, slope)
    return op.where(op.greater(x, like(x, 0)), x, x * factor)


@converts("exp", op.exp)
@converts("log", op.log)
@converts("sin", op.sin)
@converts("cos", op.cos)
@converts("expm1", arithmetic.expm1)
@converts("log1p", arithmetic.log1p)
@converts("rsqrt", op.rsqrt)
@converts("floor", op.floor)
@converts("ceil", op.ceil)
@converts("trunc", op.trunc)
@converts("round", op.round)
@converts("reciprocal", lambda x: like(x, 1) / x)
def _widened(function: Callable[[Expr], Expr], call: AtenCall, x: Expr) -> Expr:
    """Only a rounded integer has a result that is no float."""
    return function(*call.opmath(x)) if is_float(call.dtype) else x


@converts("acos acosh asin asinh atan atan2 atanh cosh sinh tan log2 log10 exp2 erfc hypot")
@converts("copysign.Tensor copysign.Scalar")
def _from_the_math_library(call: AtenCall, *values: Any) -> Expr:
    return arithmetic.math_function(call.node.target.overloadpacket.__name__, *call.opmath(*values))


@converts("sign")
def _sign(call: AtenCall, x: Expr) -> Expr:
    if call.dtype == "bool":
        return x
    (x,) = call.opmath(x)
    return call.tensor(op.greater(x, like(x, 0)), "int32") - call.tensor(op.less(x, like(x, 0)), "int32")


@converts("isnan", op.isnan)
@converts("isinf", op.isinf)
def _classify(test: Callable[[Expr], Expr], call: AtenCall, x: Expr) -> Expr:
    return test(widened(x) if is_float(dtype_of(x)) else call.tensor(x, "float32"))
