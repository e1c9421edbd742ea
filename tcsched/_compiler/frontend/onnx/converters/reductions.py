"""Reductions, scans, softmax and sorting."""

import functools
import math
from collections.abc import Callable

from tvm import te
from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.extents import Value, dtype_of_value, from_extents, is_small, shape_of_value
from tcsched._compiler.frontend.onnx.node import Convert, Converter, Node, axis_of, in_float32
from tcsched._compiler.frontend.ops import arithmetic, reductions
from tcsched._compiler.frontend.ops.checks import require
from tcsched._compiler.frontend.ops.selection import read_length
from tcsched._compiler.frontend.ops.tensors import as_dtype, like, positions, scalar, widened
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_float, size_of
from tcsched._tvm.aliases import Dim, Expr

_ON_EXTENTS: dict[str, Callable[[list[Dim]], Dim]] = {
    "max": lambda values: functools.reduce(te.max, values),
    "min": lambda values: functools.reduce(te.min, values),
    "prod": math.prod,
    "sum": sum,
}


def _axes(node: Node) -> list[int]:
    rank, axes = len(shape_of_value(node.inputs[0])), node.argument("axes", 1)
    if axes:
        return [axis_of(axis, rank) for axis in axes]
    return [] if node.attributes.get("noop_with_empty_axes") else list(range(rank))


def _reduced(node: Node, kind: str, x: Expr) -> Expr:
    return reductions.reduce(kind, emit(x), _axes(node), bool(node.attributes["keepdims"]))


def _plain(kind: str, node: Node) -> Value:
    x = node.inputs[0]
    is_shape = is_small(x) and kind in _ON_EXTENTS and len(shape_of_value(x)) == 1 and _axes(node)
    if is_shape and dtype_of_value(x) in ("int32", "int64") and (values := node.integers(0)):
        total = _ON_EXTENTS[kind](values)
        return from_extents([total] if node.attributes["keepdims"] else total, dtype_of_value(x))
    return _reduced(node, kind, _counted(node) if kind in ("sum", "prod") else node.tensor(0))


def _counted(node: Node) -> Expr:
    """The standard has no sum of booleans, but PyTorch's legacy exporter writes one, and means a count."""
    x = node.tensor(0)
    return as_dtype(x, "int64") if dtype_of(x) == "bool" else x


def _real(function: Callable[[Node, Expr], Expr]) -> Convert:
    """A reduction that takes a root or a logarithm, which for integers is truncated."""

    @in_float32
    def convert(node: Node) -> Expr:
        x = node.tensor(0)
        return as_dtype(function(node, x if is_float(dtype_of(x)) else as_dtype(x, "float64")), dtype_of(x))

    return convert


def _log_sum_exp(node: Node, x: Expr) -> Expr:
    peak = reductions.reduce("max", x, _axes(node), keep=True)
    peak = emit(op.where(op.less(op.abs(peak), like(x, math.inf)), peak, like(x, 0)))
    total = _reduced(node, "sum", op.exp(x - peak))
    return op.log(total) + reshape(node, peak, dims_of(total))


def _arg_extreme(kind: str, node: Node) -> Expr:
    x, attributes = node.tensor(0), node.attributes
    axis, last = axis_of(attributes["axis"], x.ty.ndim), bool(attributes.get("select_last_index"))
    return reductions.arg_extreme(kind, x, axis, bool(attributes["keepdims"]), last)


def _scan(kind: str, node: Node) -> Expr:
    x = _counted(node)
    (axis,) = (axis_of(axis, x.ty.ndim) for axis in node.argument("axis", 1) or ())
    turned = (lambda y: emit(op.flip(y, axis))) if node.attributes["reverse"] else (lambda y: y)
    return turned(reductions.scan(kind, turned(x), axis, bool(node.attributes["exclusive"])))


def _top(node: Node) -> list[Expr]:
    """The results are sorted whether or not that is asked for."""
    x = node.tensor(0)
    axis = axis_of(node.attributes["axis"], x.ty.ndim)
    given = [node.attributes["k"]] if "k" in node.attributes else node.integers(1)
    if given is None:
        k = node.tensor(1)
        allowed = emit(op.minimum(op.maximum(k, like(k, 0)), scalar(dims_of(x)[axis], dtype_of(k))))
        require(op.equal(k, allowed), "has a k that is negative or above the length of its axis")
        given = [read_length(allowed, dims_of(x)[axis])]
    (count,) = given
    node.relations.require_not_negative(count)
    node.relations.require_not_negative(dims_of(x)[axis] - count)
    return list(reductions.sort(x, axis, bool(node.attributes.get("largest", 1)), count))


def _hardmax(x: Expr, axis: int) -> Expr:
    first = reductions.arg_extreme("max", x, axis, keep=True)
    return as_dtype(op.equal(first, positions(dims_of(x), axis)), dtype_of(x))


def _log_softmax(x: Expr, axis: int) -> Expr:
    """The peak's own 1 is kept out of the sum, where it would round away a confident prediction's small loss."""
    wide = widened(x)
    shifted = emit(wide - reductions.reduce("max", wide, [axis], keep=True))
    is_peak = emit(op.equal(shifted, like(wide, 0)))
    parts = (op.where(is_peak, like(wide, 0), op.exp(shifted)), op.astype(is_peak, dtype_of(wide)))
    others, peaks = (reductions.reduce("sum", emit(part), [axis], keep=True) for part in parts)
    return as_dtype(shifted - arithmetic.log1p(emit(others + (peaks - like(wide, 1)))), dtype_of(x))


def _along_axis(function: Callable[[Expr, int], Expr]) -> Converter:
    """Before opset 13, Softmax and its kin flatten their input from `axis` on."""

    def convert(node: Node) -> Expr:
        x = node.tensor(0)
        shape = dims_of(x)
        axis = axis_of(node.attributes["axis"], len(shape))
        if node.opset >= 13 or axis == len(shape) - 1:
            return function(x, axis)
        flat = reshape(node, x, [size_of(shape[:axis]), size_of(shape[axis:])])
        return reshape(node, emit(function(flat, 1)), shape)

    return Converter(convert, "axis")


_REDUCTIONS: dict[str, Convert] = {
    **{name: functools.partial(_plain, name.lower()) for name in ("Max", "Mean", "Min", "Prod", "Sum")},
    "L1": in_float32(lambda node: _reduced(node, "sum", op.abs(node.tensor(0)))),
    "L2": _real(lambda node, x: op.sqrt(_reduced(node, "sum", x * x))),
    "LogSum": _real(lambda node, x: op.log(_reduced(node, "sum", x))),
    "LogSumExp": _real(_log_sum_exp),
    "SumSquare": in_float32(lambda node: _reduced(node, "sum", node.tensor(0) * node.tensor(0))),
}

CONVERTERS = {
    **{f"Reduce{name}": Converter(each, "axes keepdims noop_with_empty_axes") for name, each in _REDUCTIONS.items()},
    "ArgMax": Converter(functools.partial(_arg_extreme, "max"), "axis keepdims select_last_index"),
    "ArgMin": Converter(functools.partial(_arg_extreme, "min"), "axis keepdims select_last_index"),
    "CumProd": Converter(functools.partial(_scan, "cumprod"), "exclusive reverse"),
    "CumSum": Converter(functools.partial(_scan, "cumsum"), "exclusive reverse"),
    "Hardmax": _along_axis(_hardmax),
    "LogSoftmax": _along_axis(_log_softmax),
    "Softmax": _along_axis(lambda x, axis: op.nn.softmax(x, -1 if axis == x.ty.ndim - 1 else axis)),
    "TopK": Converter(_top, "axis k largest sorted"),
}
