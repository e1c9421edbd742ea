"""Elementwise operators. TVM's own pass through its simplifier, which makes x × 0 zero and x / c a product."""

import functools
import math
from collections.abc import Callable

from tcsched._compiler.fallback.ir.from_tir import typed
from tcsched._compiler.fallback.ir.indices import ONE
from tcsched._compiler.fallback.ir.tensors import Tensor, mapped, reshaped
from tcsched._compiler.fallback.ir.values import (
    Value,
    apply,
    cast,
    constant,
    is_float,
    is_nan,
    negated,
    select,
    widened,
)
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall

_PRIMITIVE = """abs add bitwise_and bitwise_not bitwise_or bitwise_xor divide equal floor_divide floor_mod left_shift
less less_equal maximum minimum mod multiply negative not_equal power right_shift subtract""".split()  # noqa: SIM905
_ON_FLOATS = """acos acosh asin asinh atan atan2 atanh cos cosh erf exp log rsqrt sigmoid sin sinh sqrt tan
tanh""".split()  # noqa: SIM905
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _real(x: Value) -> Value:
    return x if is_float(x.dtype) else cast(x, "float32")


def _positive(x: Value) -> Value:
    return apply("less", 0, x)


def _gelu_tanh(x: Value) -> Value:
    return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def _log_add_exp(x: Value, y: Value) -> Value:
    distance = select(apply("equal", x, y), constant(0, x.dtype), apply("abs", x - y))  # equal infinities give no NaN
    return apply("maximum", x, y) + apply("log1p", apply("exp", apply("negative", distance)))


def _logical(op: str) -> Callable[..., Value]:
    return lambda x, y: apply(op, cast(x, "bool"), cast(y, "bool"))


def _rounding(op: str) -> Callable[..., Value]:
    return lambda x: apply(op, x) if is_float(x.dtype) else x


def _on_floats(op: str) -> Callable[..., Value]:
    return lambda *operands: apply(op, *map(_real, operands))


# Half-precision operands are given as float32, so each of these rounds once.
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(apply, name) for name in _PRIMITIVE},
    **{name: _on_floats(name) for name in _ON_FLOATS},
    **{name: _rounding(name) for name in ("ceil", "floor", "round", "trunc")},
    **{name: _logical(name) for name in ("logical_and", "logical_or")},
    "logical_xor": _logical("not_equal"),
    "logical_not": lambda x: negated(cast(x, "bool")),
    "greater": lambda x, y: apply("less", y, x),
    "greater_equal": lambda x, y: apply("less_equal", y, x),
    "isnan": is_nan,
    "isinf": lambda x: apply("equal", apply("abs", _real(x)), math.inf),
    "isfinite": lambda x: apply("less", apply("abs", _real(x)), math.inf),
    "square": lambda x: x * x,
    "sign": lambda x: select(_positive(x), constant(1, x.dtype), select(apply("less", x, 0), constant(-1, x.dtype), x)),
    "ewise_fma": lambda x, y, z: x * y + z,
    "log_add_exp": _log_add_exp,
    "clip": lambda x, low, high: apply("minimum", apply("maximum", x, low), high),
    "nn.relu": lambda x: apply("maximum", x, 0),
    "nn.silu": lambda x: x / (apply("exp", apply("negative", x)) + 1),
    "nn.gelu": lambda x: x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1),
    "nn.gelu_tanh": _gelu_tanh,
    "nn.selu": lambda x: select(_positive(x), x, apply("expm1", x) * _SELU_ALPHA) * _SELU_SCALE,
}


def _elementwise(function: Callable[..., Value], call: OperatorCall) -> Tensor:
    dtype = next((arg.dtype for arg in call.args if isinstance(arg, Tensor)), call.dtype)
    operands = [arg if isinstance(arg, Tensor) else _scalar(arg, dtype) for arg in call.args]
    return mapped(
        call.dtype, lambda *each: cast(function(*map(widened, each)), call.dtype), *operands, shape=call.shape
    )


def _scalar(number: Value, dtype: str) -> Tensor:
    return mapped(dtype, lambda: typed(number, dtype), shape=())


def _power(call: OperatorCall) -> Tensor:
    def power(x: Value, exponent: Value) -> Value:
        is_two = exponent is constant(2, x.dtype) or exponent is widened(constant(2, call.dtype))
        return x * x if is_two else apply("power", x, exponent)

    return _elementwise(power, call)


def _prelu(call: OperatorCall) -> Tensor:
    x, slope = call.args
    slope = reshaped(slope, (slope.size, *(ONE,) * (len(x.shape) - 1 - call.axes(call.attrs.axis)[0])))
    return mapped(x.dtype, lambda each, factor: select(_positive(each), each, each * factor), x, slope)


def _softplus(call: OperatorCall) -> Tensor:
    beta, threshold = call.attrs.beta, call.attrs.threshold
    return _elementwise(
        lambda x: select(apply("less", threshold, x * beta), x, apply("log1p", apply("exp", x * beta)) / beta), call
    )


DEFINITIONS: dict[str, Definer] = {
    **{name: functools.partial(_elementwise, function) for name, function in _FUNCTIONS.items()},
    "power": _power,
    "astype": lambda call: mapped(call.dtype, lambda x: cast(x, call.dtype), *call.args),
    "where": lambda call: mapped(call.dtype, select, *call.args, shape=call.shape),
    "nn.leakyrelu": lambda call: _elementwise(lambda x: select(_positive(x), x, x * call.attrs.alpha), call),
    "nn.prelu": _prelu,
    "nn.softplus": _softplus,
}
