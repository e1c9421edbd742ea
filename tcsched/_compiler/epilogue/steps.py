"""How Relax spells each epilogue step. `RELAX_STEPS` has one entry for each step that a workload can name."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import relax

from tcsched._compiler.epilogue.terms import (
    Activation,
    Bias,
    Clip,
    Divide,
    Multiply,
    NormalizedResidual,
    Operand,
    QuantizedResidual,
    Residual,
    Round,
    RunTimeScaled,
    Scale,
    Term,
    is_power_of_two,
)
from tcsched._compiler.graph.deferred import is_weight
from tcsched._compiler.graph.exprs import RESHAPES, dtype_of, is_float, is_one, is_static, op_name, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Dim, Expr

# A constant that repeats along the batch is written out in full to be a residual, up to this many elements.
_LARGEST_BROADCAST = 2**24


@dataclass(frozen=True, eq=False)
class Use:
    """A call that reads an epilogue's running value, `var`."""

    graph: Graph
    var: Expr
    call: Expr
    channels: Dim

    def other_operand(self) -> Expr | None:
        """Of a binary operator, unless it broadcasts the running value, or subtracts it or divides by it."""
        first, second = self.call.args
        if not same_shape(shape_of(self.var), shape_of(self.call)):
            return None
        if first.same_as(self.var):
            return second
        return None if op_name(self.call) in ("subtract", "divide") else first

    def per_channel(self, operand: Expr) -> Operand | None:
        """`operand` as one value for each channel, if that is all it holds. A constant comes as a float64 array."""
        shape, own, channels = shape_of(self.var), shape_of(operand), self.channels
        if own is None or not all(map(is_one, own[:-1])):
            return None
        uniform = not own or is_one(own[-1])
        if not (isinstance(channels, int) if uniform else shape and same_shape(shape[-1:], [channels])):
            return None
        if (array := self.graph.weight(operand)) is not None:
            return np.broadcast_to(array.astype(np.float64).reshape(-1), channels)
        return self.graph.typed(relax.op.broadcast_to(operand, [*own[:-1], channels])) if uniform else operand


@dataclass(frozen=True)
class Spelling:
    operators: tuple[str, ...]
    read: Callable[[Use], Term | None]  # None if this call to one of them is not the step
    is_activation: bool = False


def _bias(use: Use) -> Term | None:
    other = use.other_operand()
    values = None if other is None else use.per_channel(other)
    if values is None:
        return None
    if op_name(use.call) == "subtract":
        values = -values if is_weight(values) else use.graph.typed(-values)
    return Bias(values)


def _is_row_of_a_step(graph: Graph, x: Expr) -> bool:
    """To be a residual it would be copied by a launch of its own. The kernel after the GEMM can read it in place."""
    take = graph.call(graph.before(x, *RESHAPES, "strided_slice"), "take")
    return take is not None and not shape_of(take.args[1]) and graph.constant(take.args[1]) is None


def _residual(use: Use) -> Term | None:
    if (other := use.other_operand()) is None or _is_row_of_a_step(use.graph, other):
        return None
    shape, array, negated = shape_of(use.var), use.graph.weight(other), op_name(use.call) == "subtract"
    if array is not None and shape and is_static(shape) and math.prod(shape) <= max(array.size, _LARGEST_BROADCAST):
        return Residual(np.broadcast_to(-array if negated else array, shape))
    return Residual(other) if same_shape(shape_of(other), shape) and not negated else None


def _quantized_residual(use: Use) -> Term | None:
    other = use.other_operand()
    call: Expr = use.graph.given(other) if isinstance(other, relax.Var) and dtype_of(other) == "float32" else None
    if op_name(call) != "dequantize" or dtype_of(call.args[0]) != "int8":
        return None
    scale, zero_point = map(use.graph.scalar, call.args[1:])
    if not scale or zero_point is None or zero_point not in range(-128, 128):
        return None
    return QuantizedResidual(call.args[0], scale, zero_point) if same_shape(shape_of(call), shape_of(use.var)) else None


def _normalized_residual(use: Use) -> Term | None:
    """(x - mean) * inverse_deviation * weight, as `recompute_norm_residuals` writes it."""
    graph, shape = use.graph, shape_of(use.var)
    scaled: Expr = graph.call(use.other_operand(), "multiply")
    normalized: Expr = graph.call(graph.operand(scaled, "multiply"), "multiply")
    centred: Expr = graph.call(graph.operand(normalized, "multiply"), "subtract")
    if centred is None or not shape or dtype_of(use.var) != "float32":
        return None
    (x, mean), inverse, weight = centred.args, normalized.args[1], use.per_channel(scaled.args[1])
    is_by_row = all(same_shape(shape_of(each), [*shape[:-1], 1]) for each in (mean, inverse))
    fits = is_by_row and same_shape(shape_of(x), shape) and same_shape(shape[-1:], [use.channels])
    return NormalizedResidual((x, mean, inverse, weight)) if fits and weight is not None else None


def _factor(use: Use) -> Operand | None:
    if (other := use.other_operand()) is None or not is_float(dtype_of(use.var)):
        return None
    # A step's constant would lose the sign of a zero.
    return np.array(scalar) if (scalar := use.graph.scalar(other)) else use.per_channel(other)


def _scale(use: Use) -> Term | None:
    return None if (factor := _factor(use)) is None else Scale(factor)


def _multiply(use: Use) -> Term | None:
    other = use.other_operand()
    is_elementwise = isinstance(other, relax.Var) and same_shape(shape_of(other), shape_of(use.var))
    return Multiply(other) if is_elementwise and dtype_of(use.var) == "float16" else None


def _divide(use: Use) -> Term | None:
    if not isinstance(divisor := _factor(use), np.ndarray) or not divisor.all():
        return None
    return Divide(divisor).as_scale if is_power_of_two(divisor) else Divide(divisor)


def _dynamic(name: str, dtype: str, use: Use) -> Term | None:
    other = use.other_operand()
    product: Expr = use.graph.given(other) if isinstance(other, relax.Var) and dtype_of(other) == dtype else None
    if op_name(product) != "multiply":
        return None
    constant, factor = sorted(product.args, key=lambda arg: use.graph.weight(arg) is None)
    if use.graph.weight(constant) is None or shape_of(factor) is None or not all(map(is_one, shape_of(factor) or ())):
        return None
    values = use.per_channel(constant)
    return None if values is None else RunTimeScaled(name, values, factor)


def _clip(use: Use) -> Term | None:
    if op_name(use.call) == "clip":
        low, high = map(use.graph.scalar, use.call.args[1:])
        return None if low is None or high is None else Clip(low, high)
    if (other := use.other_operand()) is None or (bound := use.graph.scalar(other)) is None:
        return None
    return Clip(low=bound) if op_name(use.call) == "maximum" else Clip(high=bound)


def _unary(operator: str, term: Term) -> Spelling:
    return Spelling((operator,), lambda _: term, is_activation=True)


# Where two steps share an operator, the first that reads a call takes it.
RELAX_STEPS = {
    "dynamic_bias": Spelling(("add",), functools.partial(_dynamic, "dynamic_bias", "int32")),
    "dynamic_scale": Spelling(("multiply",), functools.partial(_dynamic, "dynamic_scale", "float32")),
    "bias": Spelling(("add", "subtract"), _bias),
    "quantized_residual": Spelling(("add",), _quantized_residual),
    "normalized_residual": Spelling(("add",), _normalized_residual),
    "residual": Spelling(("add", "subtract"), _residual),
    "multiply": Spelling(("multiply",), _multiply),
    "scale": Spelling(("multiply",), _scale),
    "divide": Spelling(("divide",), _divide),
    "clip": Spelling(("clip", "maximum", "minimum"), _clip),
    "round": Spelling(("round",), lambda _: Round()),
    "requantize": Spelling((), lambda _: None),  # `for_int8_output` makes it of the steps before a cast to int8
    "relu": _unary("nn.relu", Clip(low=0.0)),
    "gelu": _unary("nn.gelu", Activation("gelu")),
    "gelu_tanh": _unary("nn.gelu_tanh", Activation("gelu_tanh")),
    "silu": _unary("nn.silu", Activation("silu")),
    "sigmoid": _unary("sigmoid", Activation("sigmoid")),
    "tanh": _unary("tanh", Activation("tanh")),
}
ACTIVATION_OPERATORS = tuple(name for step in RELAX_STEPS.values() if step.is_activation for name in step.operators)


def read_term(use: Use) -> Term | None:
    name = op_name(use.call)
    return next(filter(None, (step.read(use) for step in RELAX_STEPS.values() if name in step.operators)), None)
