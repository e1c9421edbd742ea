"""Arithmetic on shapes, done while importing. Whatever is declined here goes to the operator's converter."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax, te, tirx

from tcsched._compiler.frontend.limits import MOST_PARTS
from tcsched._compiler.frontend.onnx.extents import (
    MOST_ELEMENTS,
    Extents,
    Value,
    dtype_of_value,
    each,
    from_extents,
    is_small,
    objects,
    shape_of_value,
)
from tcsched._compiler.frontend.onnx.node import Node
from tcsched._compiler.frontend.ops.tensors import broadcast_shape
from tcsched._compiler.graph.exprs import as_constant, dims_of, dtype_of, is_constant, is_float, is_static, size_of
from tcsched._tvm.aliases import Dim

# A float takes part in arithmetic on extents if it is a multiple of one over this, since that arithmetic is exact.
_FINEST_FRACTION = 256


def fold(node: Node) -> Value | None:
    """The result of a node that only does arithmetic on small tensors that are known; None for any other node."""
    if node.op not in _ON_NUMBERS or not all(map(is_small, node.inputs)):
        return None
    if size_of(broadcast_shape(list(map(shape_of_value, node.inputs)))) > MOST_PARTS:
        return None
    if not any(isinstance(value, Extents) for value in node.inputs):
        arrays = [value.value.numpy() for value in node.inputs]
        # Narrow floats are left to constant folding, which computes them in float32.
        if any(is_float(str(array.dtype)) and array.itemsize < 4 for array in arrays):
            return None
        with np.errstate(all="ignore"):
            result = _ON_NUMBERS[node.op](*arrays, **node.attributes)
        return None if result is None else as_constant(result)
    operands = [extents for value in node.inputs if (extents := as_extents(value)) is not None]
    is_foldable = node.op in _ON_EXTENTS and len(operands) == len(node.inputs)
    return _ON_EXTENTS[node.op](node, *operands) if is_foldable else None


def evaluated(proto: onnx.NodeProto, node: Node, results: list[Value]) -> list[Value]:
    """A few integers computed from constants, as constants, since a shape may need them. ONNX's reference does it."""

    def is_few_integers(value: Value) -> bool:
        is_integer = isinstance(value, relax.Expr) and dtype_of(value) in ("bool", "int32", "int64")
        return is_integer and is_static(dims_of(value)) and size_of(dims_of(value)) <= MOST_ELEMENTS

    given = {name: value for name, value in zip(proto.input, node.inputs, strict=True) if name}
    if proto.domain or all(map(is_constant, results)) or not all(map(is_constant, given.values())):
        return results
    has_subgraph = any(each.HasField("g") for each in proto.attribute)
    if has_subgraph or not all(map(is_few_integers, [*given.values(), *results])):
        return results
    from onnx.reference import ReferenceEvaluator  # which takes a while, and few models need

    feeds = {name: value.value.numpy() for name, value in given.items()}
    arrays = ReferenceEvaluator(proto, opsets={"": node.opset}).run(None, feeds)
    pairs = zip(arrays, results, strict=False)
    return [as_constant(np.reshape(array, dims_of(own)), dtype_of(own)) for array, own in pairs]


def as_extents(value: Value) -> Extents | None:
    if isinstance(value, Extents):
        return value
    array, dtype = value.value.numpy(), dtype_of_value(value)
    if not is_float(dtype):
        return Extents(objects(array), dtype)
    scaled = array.astype(np.float64) * _FINEST_FRACTION
    if dtype not in ("float32", "float64") or not (abs(scaled) < 2**32).all() or (scaled % 1).any():
        return None
    common = math.gcd(_FINEST_FRACTION, *scaled.astype(np.int64).flat)
    return Extents(objects(scaled.astype(np.int64) // common), dtype, _FINEST_FRACTION // common)


def with_common_divisor(operands: Sequence[Extents]) -> list[Extents]:
    divisor = math.lcm(*(operand.divisor for operand in operands))
    scaled = (each(operator.mul, operand.values, divisor // operand.divisor) for operand in operands)
    return [Extents(values, operand.dtype, divisor) for values, operand in zip(scaled, operands, strict=True)]


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """An integer divisor of zero is left to the converter's check, which knows if it is in a branch."""
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b if b.all() else None


def _rest(a: np.ndarray, b: np.ndarray, fmod: int) -> np.ndarray | None:
    return (np.fmod if fmod else np.mod)(a, b) if a.dtype.kind == "f" or b.all() else None


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    return np.power(a, b).astype(a.dtype) if a.dtype.kind == "f" or (b >= 0).all() else None


def _reduced(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda *arrays: functools.reduce(function, arrays)


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": _quotient,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": _reduced(np.maximum),
    "Min": _reduced(np.minimum),
    "Mod": _rest,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": _power,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": _reduced(np.add),
    "Where": np.where,
    "Xor": np.logical_xor,
}


def _elementwise(node: Node, function: Callable[..., Dim], operands: list[Extents], divisor: int) -> Value:
    def apply(*values: Dim) -> Dim:
        widened = (tirx.IntImm("int64", value) if isinstance(value, int) else value for value in values)
        return node.relations.simplified(function(*widened))

    return from_extents(each(apply, *(operand.values for operand in operands)), operands[0].dtype, divisor)


def _additive(function: Callable[[Dim, Dim], Dim]) -> Callable[..., Value]:
    def apply(node: Node, *given: Extents) -> Value:
        operands = with_common_divisor(given)
        return _elementwise(node, lambda *values: functools.reduce(function, values), operands, operands[0].divisor)

    return apply


def _is_exact(extents: Extents) -> bool:
    """A third is rounded in the model, so three of them need not make one. Floor and Ceil still see the same."""
    return extents.divisor.bit_count() == 1


def _multiply(node: Node, a: Extents, b: Extents) -> Value | None:
    return _elementwise(node, operator.mul, [a, b], a.divisor * b.divisor) if _is_exact(a) and _is_exact(b) else None


def _divide(node: Node, a: Extents, b: Extents) -> Value | None:
    if not is_float(a.dtype):
        return _elementwise(node, lambda x, y: truncated(node, x, y), [a, b], 1) if _can_divide(node, b) else None
    numbers = {value if isinstance(value, int) else 0 for value in b.values.flat}
    if len(numbers) != 1 or not (number := numbers.pop()) or not _is_exact(a):
        return None
    factor = b.divisor if number > 0 else -b.divisor
    return _elementwise(node, lambda x, _: x * factor, [a, b], a.divisor * abs(number))


def _can_divide(node: Node, divisors: Extents) -> bool:
    """The host computes sizes, and a division by zero would end its process. So a kernel must check any other."""
    return all(map(node.relations.require_nonzero, divisors.values.flat))


def truncated(node: Node, dividend: Dim, divisor: Dim) -> Dim:
    """Division towards zero. TVM simplifies floor division better, so that is used where the two are the same."""
    if all(map(node.relations.proves_not_negative, (dividend, divisor))):
        return dividend // divisor
    return tirx.truncdiv(dividend, divisor)


def _remainder(node: Node, a: Extents, b: Extents) -> Value | None:
    function = tirx.truncmod if node.attributes["fmod"] else tirx.floormod
    return None if is_float(a.dtype) or not _can_divide(node, b) else _elementwise(node, function, [a, b], 1)


def _comparison(*signs: int) -> Callable[..., Value | None]:
    """True where a − b has one of these signs, if the axes' ranges settle that. No extent equals −1, for one."""

    def apply(node: Node, *given: Extents) -> Value | None:
        def decide(a: Dim, b: Dim) -> bool | None:
            proves = node.relations.proves_not_negative
            possible = {-1: not proves(a - b), 0: not (proves(a - b - 1) or proves(b - a - 1)), 1: not proves(b - a)}
            answers = {sign in signs for sign, may in possible.items() if may}
            return answers.pop() if len(answers) == 1 else None

        answers = each(decide, *(operand.values for operand in with_common_divisor(given)))
        return None if any(answer is None for answer in answers.flat) else as_constant(answers, "bool")

    return apply


def _where(_: Node, condition: Extents, *given: Extents) -> Value:
    chosen, other = with_common_divisor(given)
    values = each(lambda test, a, b: a if test else b, condition.values, chosen.values, other.values)
    return from_extents(values, chosen.dtype, chosen.divisor)


_ON_EXTENTS: dict[str, Callable[..., Value | None]] = {
    "Abs": lambda node, a: _elementwise(node, lambda x: te.max(x, -x), [a], a.divisor),
    "Add": _additive(operator.add),
    "Ceil": lambda node, a: _elementwise(node, lambda x: (x + a.divisor - 1) // a.divisor, [a], 1),
    "Div": _divide,
    "Equal": _comparison(0),
    "Floor": lambda node, a: _elementwise(node, lambda x: x // a.divisor, [a], 1),
    "Greater": _comparison(1),
    "GreaterOrEqual": _comparison(0, 1),
    "Less": _comparison(-1),
    "LessOrEqual": _comparison(-1, 0),
    "Max": _additive(te.max),
    "Min": _additive(te.min),
    "Mod": _remainder,
    "Mul": _multiply,
    "Neg": lambda node, a: _elementwise(node, operator.neg, [a], a.divisor),
    "Sub": _additive(operator.sub),
    "Sum": _additive(operator.add),
    "Where": _where,
}
