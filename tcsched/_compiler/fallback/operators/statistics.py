"""Reductions, softmax and norms. Half precision is computed in float32 and rounded once."""

import functools
from collections.abc import Sequence

from tcsched._compiler.fallback.ir.indices import ONE, as_value, index
from tcsched._compiler.fallback.ir.reductions import mean, moments, over_axes, softmax_statistics
from tcsched._compiler.fallback.ir.tensors import (
    Elementwise,
    Indices,
    Read,
    Tensor,
    broadcast,
    flatten,
    mapped,
    reshaped,
)
from tcsched._compiler.fallback.ir.values import Value, any_of, apply, cast, constant, is_nan, limits, select, widened
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall, replaced


def _reduction(combiner: str, call: OperatorCall) -> Tensor:
    return call.result(over_axes(combiner, call.args[0], call.axes(call.attrs.axis)))


def _variance(call: OperatorCall) -> Tensor:
    return moments(call.args[0], call.axes(call.attrs.axis))[1]


def _deviation(call: OperatorCall) -> Tensor:
    variance = _variance(call)
    return call.result(mapped(variance.dtype, lambda each: apply("sqrt", each), variance))


def _position_of(combiner: str, call: OperatorCall) -> Tensor:
    """The first position of the extreme, which is NaN if there is one."""
    x, axes = call.args[0], call.axes(call.attrs.axis)
    extreme = over_axes(combiner, x, axes)
    dtype = "int32" if x.size.high < 2**31 else "int64"

    def candidate(read: Read, at: Indices) -> Value:
        element = widened(read(x, at))
        found = any_of(apply("equal", element, read(extreme, broadcast(at, extreme.shape))), is_nan(element))
        position = flatten([at[axis] for axis in axes], [x.shape[axis] for axis in axes])
        return select(found, as_value(position, dtype), constant(limits(dtype)[1], dtype))

    return call.result(over_axes("minimum", Elementwise(x.shape, dtype, candidate), axes))


def _softmax(is_log: bool, call: OperatorCall) -> Tensor:
    def normalise(element: Value, peak: Value, total: Value) -> Value:
        shifted = widened(element) - peak
        result = shifted - apply("log", total) if is_log else apply("exp", shifted) * apply("divide", 1, total)
        return cast(result, call.dtype)

    (x,) = call.args
    return mapped(call.dtype, normalise, x, *softmax_statistics(x, call.axes(call.attrs.axis)))


def _along(parameter: Tensor, shape: Indices, axes: Sequence[int]) -> Tensor:
    return reshaped(parameter, [extent if axis in axes else ONE for axis, extent in enumerate(shape)])


def _normalised(call: OperatorCall, x: Tensor, axes: Sequence[int], parameter_axes: Sequence[int]) -> Tensor:
    epsilon, scales, shifts = call.attrs.epsilon, call.attrs.scale, call.attrs.center
    centre, variance = moments(x, axes)
    inverse = mapped(variance.dtype, lambda each: apply("rsqrt", each + epsilon), variance)

    def normalise(element: Value, centre: Value, inverse: Value, gamma: Value, beta: Value) -> Value:
        result = (widened(element) - centre) * inverse
        result = result * gamma if scales else result
        return cast(result + beta if shifts else result, call.dtype)

    parameters = (_along(each, x.shape, parameter_axes) for each in call.args[1:3])
    return call.result(mapped(call.dtype, normalise, x, centre, inverse, *parameters))


def _layer_norm(call: OperatorCall) -> Tensor:
    axes = call.axes(call.attrs.axes)
    return _normalised(call, call.args[0], axes, axes)


def _instance_norm(call: OperatorCall) -> Tensor:
    return _normalised(call, call.args[0], call.axes(call.attrs.axes), call.axes(call.attrs.channel_axis))


def _group_norm(call: OperatorCall) -> Tensor:
    x, groups, (channel,) = call.args[0], int(call.attrs.num_groups), call.axes(call.attrs.channel_axis)
    grouped = reshaped(x, replaced(x.shape, channel, index(groups), x.shape[channel] // groups))
    axes = [axis + (axis > channel) for axis in call.axes(call.attrs.axes) if axis != channel]
    return _normalised(call, grouped, sorted([channel + 1, *axes]), [channel, channel + 1])


def _rms_norm(call: OperatorCall) -> Tensor:
    (x, weight), axes, epsilon = call.args[:2], call.axes(call.attrs.axes), call.attrs.epsilon
    wide = "float64" if x.dtype == "float64" else "float32"
    power = mean(mapped(wide, lambda each: widened(each) * widened(each), x), axes)
    inverse = mapped(wide, lambda each: apply("rsqrt", each + epsilon), power)
    operands = x, inverse, _along(weight, x.shape, axes)
    return mapped(call.dtype, lambda each, inverse, gamma: cast(widened(each) * inverse * gamma, call.dtype), *operands)


DEFINITIONS: dict[str, Definer] = {
    "sum": functools.partial(_reduction, "add"),
    "prod": functools.partial(_reduction, "multiply"),
    "max": functools.partial(_reduction, "maximum"),
    "min": functools.partial(_reduction, "minimum"),
    "argmax": functools.partial(_position_of, "maximum"),
    "argmin": functools.partial(_position_of, "minimum"),
    "mean": lambda call: call.result(mean(call.args[0], call.axes(call.attrs.axis))),
    "variance": lambda call: call.result(_variance(call)),
    "std": _deviation,
    "nn.softmax": functools.partial(_softmax, False),
    "nn.log_softmax": functools.partial(_softmax, True),
    "nn.layer_norm": _layer_norm,
    "nn.instance_norm": _instance_norm,
    "nn.group_norm": _group_norm,
    "nn.rms_norm": _rms_norm,
}
