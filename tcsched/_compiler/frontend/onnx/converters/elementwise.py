"""Arithmetic, comparisons, casts and activations."""

import functools
import math
from collections.abc import Callable

import numpy as np
from tvm import tirx
from tvm.relax import op

from tcsched._compiler.frontend.onnx.arithmetic import truncated
from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.definitions import dtype_named
from tcsched._compiler.frontend.onnx.extents import Extents, Value, as_tensor, dtype_of_value, each, from_extents, moved
from tcsched._compiler.frontend.onnx.node import Convert, Converter, Node, in_float32
from tcsched._compiler.frontend.ops import arithmetic
from tcsched._compiler.frontend.ops.compute import compute
from tcsched._compiler.frontend.ops.tensors import as_dtype, expanded, like, wide_dtype, widened
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_constant, is_float, is_large
from tcsched._tvm.aliases import Expr


def _pairwise(function: Callable[[Expr, Expr], Expr]) -> Convert:
    return lambda node: functools.reduce(function, node.broadcastable(*node.tensors()))


def _sum(node: Node) -> Value:
    add = _pairwise(op.add)
    return (in_float32(add) if len(node.inputs) > 2 else add)(node)


@in_float32
def _mean(node: Node) -> Expr:
    total = emit(_pairwise(op.add)(node))
    return total / like(total, len(node.inputs))


def _modulo(node: Node) -> Expr:
    function = arithmetic.fmod if node.attributes["fmod"] else arithmetic.remainder
    return function(*node.broadcastable(*node.tensors()))


def _power(node: Node) -> Expr:
    """The exponent may have another dtype than the base. Squares and cubes keep a form that later passes know."""
    (base, exponent), number = node.broadcastable(*node.tensors()), node.array(1)
    dtype = dtype_of(base)
    if is_float(dtype) and number is not None and number.size == 1 and number.ndim <= base.ty.ndim:
        if number.item() in (2, 3):
            return op.power(base, like(base, number.item()))
        if number.item() == 1:
            return base
    if is_float(dtype) or not is_float(dtype_of(exponent)):
        wide = wide_dtype(dtype) if is_float(dtype) else "int64"
        return as_dtype(arithmetic.power(as_dtype(base, wide), as_dtype(exponent, wide)), dtype)
    real = arithmetic.power(as_dtype(base, "float64"), as_dtype(exponent, "float64"))
    # CUDA's pow may fall one ulp short of a whole number, and the cast truncates.
    return op.astype(real * like(real, 1 + 2**-51), dtype)


def _shift(node: Node) -> Expr:
    is_left = {"LEFT": True, "RIGHT": False}[node.attributes["direction"]]
    return arithmetic.shift(*node.broadcastable(*node.tensors()), is_left=is_left)


def cast_to(node: Node, value: Value, dtype: str) -> Value:
    source = dtype_of_value(value)
    if source == dtype:
        return value
    if isinstance(value, Extents) and dtype in ("float32", "float64"):
        return Extents(value.values, dtype, value.divisor)
    if isinstance(value, Extents) and dtype in ("int32", "int64"):
        whole = each(lambda number: truncated(node, tirx.IntImm("int64", 0) + number, value.divisor), value.values)
        return from_extents(whole, dtype)
    # The importer keeps every value to its end, so a large one is left to constant folding where that gives the same.
    is_left = is_large(value) and (is_float(dtype) or not is_float(source)) and dtype != "bool"
    if is_constant(value) and not dtype.startswith("float8") and not is_left:
        with np.errstate(all="ignore"):
            return moved(value, lambda array: array.astype(dtype))
    x = as_tensor(value)
    if is_float(source) and "int" in dtype and dtype != "uint64":
        # The standard leaves a float that does not fit undefined. onnxruntime's wraps round, and CUDA's saturates.
        x = as_dtype(widened(x), "int64" if dtype.endswith(("32", "64")) else "int32")
    return as_dtype(x, dtype)


def _bit_cast(node: Node) -> Expr:
    x, dtype = node.tensor(0), dtype_named(node.attributes["to"])
    if np.dtype(dtype).itemsize != np.dtype(dtype_of(x)).itemsize:
        raise ValueError(f"{dtype} has another width")
    if "bool" in (dtype, dtype_of(x)):
        return as_dtype(x, dtype)
    return compute("bit_cast", dims_of(x), lambda index, x: tirx.reinterpret(dtype, x(*index)), x)


def _absolute(node: Node) -> Expr:
    x = node.tensor(0)
    return x if dtype_of(x).startswith("u") else op.abs(x)


def _unary(function: Callable[[Expr], Expr]) -> Converter:
    return Converter(lambda node: function(node.tensor(0)))


def _on_floats(function: Callable[[Expr], Expr]) -> Converter:
    def convert(node: Node) -> Expr:
        if not is_float(dtype_of(x := node.tensor(0))):
            raise ValueError("it takes only floats")
        return function(x)

    return Converter(convert)


def _standard_gelu(node: Node) -> Expr:
    return {"none": op.nn.gelu, "tanh": op.nn.gelu_tanh}[node.attributes["approximate"]](node.tensor(0))


@in_float32
def _is_infinite(node: Node) -> Expr:
    x, ends = node.tensor(0), {"detect_negative": -math.inf, "detect_positive": math.inf}
    tests = [op.equal(x, like(x, end)) for key, end in ends.items() if node.attributes[key]]
    never = op.astype(like(x, 0), "bool")
    return functools.reduce(op.logical_or, tests) if tests else expanded(never, dims_of(x))


def _clip(node: Node) -> Expr:
    """Where the bounds cross, the upper one wins. A constant bound of NaN is none."""
    x = node.tensor(0)
    for index, (key, function) in enumerate((("min", op.maximum), ("max", op.minimum)), 1):
        bound = like(x, node.attributes[key]) if key in node.attributes else node.tensor(index)
        if bound is not None and not (is_constant(bound) and np.isnan(bound.value.numpy()).all()):
            x = emit(function(x, reshape(node, bound, [])))
    return x


def _exponential_unit(node: Node, x: Expr) -> Expr:
    below = like(x, node.attributes["alpha"]) * arithmetic.expm1(x)
    return op.where(op.less(x, like(x, 0)), below, x)


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return arithmetic.clamp(x * like(x, alpha) + like(x, beta), 0, 1)


def _activation(function: Callable[[Node, Expr], Expr], attributes: str = "") -> Converter:
    return Converter(in_float32(lambda node: function(node, node.tensor(0))), attributes)


def _parametric_relu(node: Node) -> Expr:
    x, slope = node.broadcastable(*node.tensors())
    return op.where(op.less(x, like(x, 0)), x * slope, x)


def _gelu(function: Callable[[Expr], Expr]) -> Converter:
    """onnxruntime's, which may add a bias first. The sum stays in the model's dtype, so that it joins a GEMM."""

    def convert(node: Node) -> Expr:
        x, bias = node.tensor(0), node.tensor(1)
        return function(x if bias is None else x + bias)

    return Converter(convert, inputs=(0, 1))


@in_float32
def _quick_gelu(node: Node) -> Expr:
    x, alpha = node.tensor(0), node.attributes["alpha"]
    return op.nn.silu(x) if alpha == 1 else x * op.sigmoid(x * like(x, alpha))


@in_float32
def _bias_split_gelu(node: Node) -> Expr:
    halves = emit(op.split(node.tensor(0) + node.tensor(1), 2, -1))
    return halves[0] * op.nn.gelu(halves[1])


_FLOAT_FUNCTIONS = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh"),
    *("Ceil", "Erf", "Exp", "Floor", "IsNaN", "Log", "Round", "Sigmoid", "Sqrt"),
)
_PAIRWISE = {
    "Add": op.add,
    "And": op.logical_and,
    "BitwiseAnd": op.bitwise_and,
    "BitwiseOr": op.bitwise_or,
    "BitwiseXor": op.bitwise_xor,
    "Div": arithmetic.divide,
    "Equal": op.equal,
    "Greater": op.greater,
    "GreaterOrEqual": op.greater_equal,
    "Less": op.less,
    "LessOrEqual": op.less_equal,
    "Max": op.maximum,
    "Min": op.minimum,
    "Mul": op.multiply,
    "Or": op.logical_or,
    "Sub": op.subtract,
    "Xor": op.logical_xor,
}

CONVERTERS = {
    **{name: Converter(_pairwise(function)) for name, function in _PAIRWISE.items()},
    **{name: _on_floats(getattr(op, name.lower())) for name in _FLOAT_FUNCTIONS},
    "Abs": Converter(_absolute),
    "BitCast": Converter(_bit_cast, "to"),
    "BitShift": Converter(_shift, "direction"),
    "BitwiseNot": _unary(op.bitwise_not),
    "Cast": Converter(lambda node: cast_to(node, node.inputs[0], dtype_named(node.attributes["to"])), "to"),
    "CastLike": Converter(lambda node: cast_to(node, node.inputs[0], dtype_of_value(node.inputs[1]))),
    "Clip": Converter(_clip, "min max"),
    "Elu": _activation(_exponential_unit, "alpha"),
    "Expm1": _unary(arithmetic.expm1),
    "Gelu": Converter(_standard_gelu, "approximate"),
    "HardSigmoid": _activation(lambda node, x: _hard_sigmoid(x, **node.attributes), "alpha beta"),
    "HardSwish": _activation(lambda _, x: x * _hard_sigmoid(x, 1 / 6, 0.5)),
    "IsInf": Converter(_is_infinite, "detect_negative detect_positive"),
    "LeakyRelu": _activation(lambda node, x: op.nn.leakyrelu(x, node.attributes["alpha"]), "alpha"),
    "Log1p": _unary(arithmetic.log1p),
    "Mean": Converter(_mean),
    "Mod": Converter(_modulo, "fmod"),
    "Neg": _unary(op.negative),
    "Not": _unary(op.logical_not),
    "PRelu": Converter(_parametric_relu),
    "Pow": Converter(_power),
    "Reciprocal": _on_floats(lambda x: like(x, 1) / x),
    "Relu": _unary(op.nn.relu),
    "Selu": _activation(lambda node, x: _exponential_unit(node, x) * like(x, node.attributes["gamma"]), "alpha gamma"),
    "Sign": _unary(op.sign),
    "Softplus": _activation(lambda _, x: op.nn.relu(x) + arithmetic.log1p(emit(op.exp(-op.abs(x))))),
    "Softsign": _activation(lambda _, x: x / (op.abs(x) + like(x, 1))),
    "Sum": Converter(_sum),
    "Where": Converter(lambda node: op.where(*node.broadcastable(*node.tensors()))),
    "com.microsoft.BiasAdd": Converter(_sum, inputs=range(3)),
    "com.microsoft.BiasGelu": _gelu(op.nn.gelu),
    "com.microsoft.BiasSplitGelu": Converter(_bias_split_gelu, inputs=(0, 1)),
    "com.microsoft.FastGelu": _gelu(op.nn.gelu_tanh),
    "com.microsoft.Gelu": _gelu(op.nn.gelu),
    "com.microsoft.QuickGelu": Converter(_quick_gelu, "alpha", inputs=(0,), defaults={"alpha": 1.702}),
}
