"""Computing over a growing axis at its full size, so that no shape depends on how far it has grown.

The axis takes its greatest size in every shape. Its real size is a number on the GPU. An element is live if its
indices are within the real shape, and each live element keeps its value. The others hold anything, so whatever
combines elements along the axis leaves them out. XLA's dynamic padder does the same.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.relax import op

from tcsched._compiler.fallback.operators import elementwise
from tcsched._compiler.frontend.ops.compute import as_index, compute, neutral
from tcsched._compiler.frontend.ops.tensors import as_dtype, like, positions, reshaped, scalar
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.attention import ATTENTION, AttentionCall, Step
from tcsched._compiler.graph.checks import CHECK_INDEX, CHECK_NONZERO, check_nonzero
from tcsched._compiler.graph.exprs import (
    RESHAPES,
    analyzer_for,
    axis_names,
    dims_of,
    dtype_of,
    is_one,
    is_tensor,
    op_name,
    rebuilt,
    simplified,
    size_of,
    with_axes,
)
from tcsched._compiler.graph.layers import bindings_of
from tcsched._compiler.graph.state import WRITE_ROWS
from tcsched._compiler.graph.views import VIEWS
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor
from tcsched._tvm.walks import nodes_in, substituted

# A live element of these reads only live elements, at indices that do not depend on the axis's size.
_BY_ELEMENT = {*elementwise.DEFINITIONS, "broadcast_to", "permute_dims", "repeat", "full", "zeros", "ones", "cumsum"}
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_ALONG_AXES = (
    "mean",
    "variance",
    "split",
    "flip",
    "argmax",
    "argmin",
    "nn.log_softmax",
    "nn.layer_norm",
    "nn.rms_norm",
)


class NeedsTheSize(Exception):
    """The host must know the axis's size for this."""


class Padder:
    """`count` holds the real size. Without it, only sums over inputs that are padded with zeros may read the axis."""

    def __init__(self, mod: tvm.IRModule, axis: tirx.Var, greatest: Dim, count: Expr | None) -> None:
        self._mod, self._axis, self._greatest, self._count = mod, axis, greatest, count
        self.replaced: dict[Expr, Expr] = {}  # each variable whose shape has the axis
        self.zero_padded: set[Expr] = set()
        self._given = {binding.var: binding.value for binding in bindings_of(mod["main"])}

    def grows(self, dim: Dim) -> bool:
        return self._axis.name in axis_names(dim)

    def mentions_axis(self, expr: Expr) -> bool:
        if isinstance(expr, relax.Tuple | relax.Call):
            if not tvm.ir.is_prim_expr(expr):
                return any(map(self.mentions_axis, expr.fields if isinstance(expr, relax.Tuple) else expr.args))
        elif isinstance(expr, relax.TupleGetItem):
            return expr.tuple_value in self.replaced
        elif isinstance(expr, relax.ShapeExpr):
            return any(map(self.grows, expr.values))
        return self.grows(expr) if tvm.ir.is_prim_expr(expr) else expr in self.replaced

    def shape(self, dims: Sequence[Dim]) -> list[Dim]:
        for dim in filter(self.grows, dims):
            step = simplified(with_axes(dim, {self._axis.name: self._axis + 1}) - dim)
            if not (step >= 0 if isinstance(step, int) else analyzer_for(step).can_prove(step >= 0)):
                raise NeedsTheSize(f"the size {dim} may shrink")
        return [with_axes(dim, {self._axis.name: self._greatest}) for dim in dims]

    def padded(self, var: Expr, value: Expr) -> Expr:
        """The new value of a binding that mentions the axis."""
        name = op_name(value)
        if isinstance(value, relax.TupleGetItem):
            return self._argument(value.tuple_value)[value.index]
        if not name and isinstance(value, relax.Call):
            raise NeedsTheSize("a branch or a loop reads it")
        if not name:
            return self._argument(value)
        if name == "astype" and value.args[0] in self.zero_padded:
            self.zero_padded.add(var)
        if name in _BY_ELEMENT and getattr(value.attrs, "axis", 0) is not None:  # with no axis, it flattens
            return self._as_it_is(value)
        rules = {
            **dict.fromkeys(RESHAPES, self._reshape),
            **dict.fromkeys((*_REDUCTIONS, *_ALONG_AXES, "nn.softmax"), self._along_axes),
            **dict.fromkeys((CHECK_INDEX, CHECK_NONZERO), self._check),
            "arange": self._arange,
            "call_tir": self._formula,
            "concat": self._concat,
            "matmul": self._matmul,
            "strided_slice": self._slice,
            "take": self._take,
            ATTENTION: self._attention,
            WRITE_ROWS: self._write_rows,
        }
        if name not in rules:
            raise NeedsTheSize(f"{name} has no rule")
        return rules[name](value)

    def _argument(self, arg: Any) -> Any:
        if not isinstance(arg, relax.Expr) or not self.mentions_axis(arg):
            return arg
        if isinstance(arg, relax.Tuple):
            return relax.Tuple(list(map(self._argument, arg.fields)))
        if isinstance(arg, relax.ShapeExpr):
            return relax.ShapeExpr(list(map(as_index, self.shape(arg.values))))
        if arg not in self.replaced:
            raise NeedsTheSize("it is an operator's argument")
        return self.replaced[arg]

    def _as_it_is(self, call: Expr) -> Expr:
        return rebuilt(call, list(map(self._argument, call.args)))

    def _real(self, dim: Dim) -> Expr:
        """The real value of a size, as a tensor."""
        if not self.grows(dim):
            return scalar(simplified(dim), "int64")
        if self._count is None or self.grows(rest := simplified(dim - self._axis)):
            return self._compute("extent", [], lambda _: dim)
        return self._count if same_extent(rest, 0) else emit(self._count + scalar(rest, "int64"))

    def _is_live(self, dims: Sequence[Dim], axes: Sequence[int]) -> list[Expr]:
        """For each of these axes that grows, a condition that broadcasts to the shape."""
        shape = self.shape(dims)
        return [emit(positions(shape, at) < self._real(dims[at])) for at in axes if self.grows(dims[at])]

    def _masked(self, x: Expr, axes: Sequence[int], fill: float) -> Expr:
        result = self._argument(x)
        for is_live in () if fill == 0 and x in self.zero_padded else self._is_live(dims_of(x), axes):
            result = emit(op.where(is_live, result, like(x, fill)))
        return result

    def _compute(self, name: str, dims: Sequence[Dim], element: Callable[..., PrimExpr], *operands: Expr) -> Expr:
        """As `compute`, for a formula in terms of the real sizes. It is evaluated only for live elements."""
        if self._count is None:
            raise NeedsTheSize("no tensor holds it")

        def live_element(index: list[PrimExpr], count: Tensor, *tensors: Tensor) -> PrimExpr:
            value = element(index, *tensors)
            if inside := [at < dim for at, dim in zip(index, dims, strict=True) if self.grows(dim)]:
                value = tirx.if_then_else(tirx.all(*inside), value, tirx.const(0, value.ty.dtype))
            return substituted(value, {self._axis: tirx.min(tirx.max(count(), 0), as_index(self._greatest))})

        return compute(name, self.shape(dims), live_element, self._count, *map(self._argument, operands))

    def _arange(self, call: Expr) -> Expr:
        (start, _, step), (length,) = call.args, self.shape(dims_of(call))
        if not same_extent(step, 1) or dtype_of(call) != "int64":
            return self._compute("arange", dims_of(call), lambda at: (start + at[0] * step).astype(dtype_of(call)))
        if self.grows(start):
            return positions([length], 0) + self._real(start)
        return op.arange(start, simplified(start + length), 1, "int64")

    def _reshape(self, call: Expr) -> Expr:
        old, new = dims_of(call.args[0]), dims_of(call)

        def strides(dims: Sequence[Dim]) -> list[str]:
            """Of the growing axes, but for the outermost axis, whose size places no element."""
            inner = [dim for dim in dims if not is_one(dim)][1:]
            return [str((dim, size_of(inner[at + 1 :]))) for at, dim in enumerate(inner) if self.grows(dim)]

        if strides(old) == strides(new):
            return reshaped(self._argument(call.args[0]), self.shape(new))

        def element(index: list[PrimExpr], x: Tensor) -> PrimExpr:
            offset = functools.reduce(lambda total, pair: total * pair[1] + pair[0], zip(index, new, strict=True), 0)
            return x(*(offset // as_index(size_of(old[at + 1 :])) % as_index(dim) for at, dim in enumerate(old)))

        return self._compute("reshape", new, element, call.args[0])

    def _slice(self, call: Expr) -> Expr:
        x, axes, starts, _, *steps = (call.args[0], *(list(map(simplified, each.fields)) for each in call.args[1:]))
        old, new = dims_of(x), dims_of(call)
        if not any(self.grows(dims[axis]) for axis in axes for dims in (old, new)):
            return self._as_it_is(call)
        if any(not isinstance(each, int) or each < 0 for each in starts) or any(
            each != 1 for own in steps for each in own
        ):
            raise NeedsTheSize("a slice counts from the end")
        if not any(starts) and all(map(same_extent, self.shape(old), self.shape(new))):
            return self._argument(x)
        first = dict(zip((axis % len(old) for axis in axes), starts, strict=True))
        return self._compute("slice", new, lambda at, x: x(*(i + first.get(n, 0) for n, i in enumerate(at))), x)

    def _concat(self, call: Expr) -> Expr:
        parts, axis = list(call.args[0].fields), int(call.attrs.axis) % call.ty.ndim
        lengths = [dims_of(each)[axis] for each in parts]
        if not any(map(self.grows, lengths[:-1])):
            return self._as_it_is(call)

        def element(index: list[PrimExpr], *tensors: Tensor, first: int = 0) -> PrimExpr:
            offset = index[axis] - as_index(simplified(sum(lengths[:first])))
            own = tensors[first](*index[:axis], offset, *index[axis + 1 :])
            if first == len(parts) - 1:
                return own
            return tirx.if_then_else(offset < lengths[first], own, element(index, *tensors, first=first + 1))

        return self._compute("concat", dims_of(call), element, *parts)

    def _take(self, call: Expr) -> Expr:
        x, indices = call.args
        is_checked = is_tensor(indices) and op_name(self._source(indices, VIEWS)) == CHECK_INDEX
        if call.attrs.axis is None or (self.grows(dims_of(x)[int(call.attrs.axis)]) and not is_checked):
            raise NeedsTheSize("indices are clipped to it")
        return self._as_it_is(call)

    def _along_axes(self, call: Expr) -> Expr:
        x, name = call.args[0], op_name(call)
        given = call.attrs.axes if name.endswith("_norm") else call.attrs.axis
        axes = range(x.ty.ndim) if given is None else [int(each) % x.ty.ndim for each in _listed(given)]
        if not any(self.grows(dims_of(x)[axis]) for axis in axes):
            return self._as_it_is(call)
        if name == "nn.softmax":
            return rebuilt(call, [self._masked(x, axes, -math.inf)])
        if name not in _REDUCTIONS or dtype_of(x) == "bfloat16":
            raise NeedsTheSize(f"{name} is along it")
        fill = name in ("min", "prod") if dtype_of(x) == "bool" else neutral(_REDUCTIONS[name], dtype_of(x))
        return rebuilt(call, [self._masked(x, axes, fill)])

    def _matmul(self, call: Expr) -> Expr:
        left, right = call.args
        return rebuilt(
            call, [self._masked(left, [left.ty.ndim - 1], 0), self._masked(right, [max(right.ty.ndim - 2, 0)], 0)]
        )

    def _attention(self, call: Expr) -> Expr:
        old = AttentionCall.of(call)
        if self.mentions_axis(old.query) or any(map(self.grows, dims_of(old.value)[:-2])):
            raise NeedsTheSize("an attention's queries have it")
        steps = [step._replace(operands=tuple(map(self._argument, step.operands))) for step in old.steps]
        softmax = [step.operator for step in steps].index("softmax")
        barred = relax.const(-math.inf, dtype_of(old.scores()[softmax - 1]))
        keys = [1] * (old.query.ty.ndim - 1) + dims_of(old.transposed_key)[-1:]
        steps[softmax:softmax] = [Step("where", (each, barred), 1) for each in self._is_live(keys, [len(keys) - 1])]
        # The fallback multiplies the other values by 0, so they must be finite. A cache starts as zeros.
        is_cache = op_name(self._source(old.value, (*VIEWS, "astype"))) == WRITE_ROWS
        value = self._argument(old.value) if is_cache else self._masked(old.value, [old.value.ty.ndim - 2], 0)
        return dataclasses.replace(
            old, transposed_key=self._argument(old.transposed_key), value=value, steps=tuple(steps)
        ).as_call()

    def _write_rows(self, call: Expr) -> Expr:
        buffer, rows, places, axis = call.args
        return rebuilt(call, [self._argument(buffer), self._argument(rows), self._masked(places, [1], -1), axis])

    def _check(self, call: Expr) -> Expr:
        x, conditions, failure, *own = call.args
        is_made = [*map(self._argument, conditions.fields), *self._is_live(dims_of(x), range(x.ty.ndim))]
        if not any(map(self.mentions_axis, own)):
            return rebuilt(call, [self._argument(x), relax.Tuple(is_made), failure, *own])
        if len(own[0].fields) > 1:
            raise NeedsTheSize("coordinates are checked against it")
        indices, end = as_dtype(self._argument(x), "int64"), self._real(own[0].fields[0])
        zero = like(indices, 0)
        if simplified(own[1]):
            indices = emit(op.where(indices < zero, indices + end, indices))
        is_inside = emit(op.logical_and(indices >= zero, indices < end))
        return op.where(emit(check_nonzero(is_inside, failure.value, is_made)), indices, zero)

    def _formula(self, call: Expr) -> Expr:
        """One that `compute` has made, with no reduction."""
        function, args = self._mod[call.args[0]], list(call.args[1].fields)
        stores, blocks = nodes_in(function.body, tirx.BufferStore), nodes_in(function.body, s_tir.SBlock)
        if len(stores) != 1 or not is_tensor(call) or len(function.params) != len(args) + 1:
            raise NeedsTheSize("a function has several results or a reduction")
        values = {axis.var: as_index(0) for block in blocks for axis in block.iter_vars}
        for param, arg in zip(function.params, [*args, call], strict=True):
            pairs = zip(param.ty.shape, dims_of(arg), strict=True) if is_tensor(arg) else [(param, arg)]
            values |= {own: as_index(dim) for own, dim in pairs if isinstance(own, tvm.ir.Var)}
        tensors = {param: arg for param, arg in zip(function.params, args, strict=False) if is_tensor(arg)}

        def element(index: list[PrimExpr], *operands: Tensor) -> PrimExpr:
            by_param = dict(zip(tensors, operands, strict=True))
            loads = (tvm.ir.TensorLoad, lambda load: by_param[load.source](*load.indices))
            value = tvm_ffi.structural_map(stores[0].value, loads, order="post")
            own = {at: new for at, new in zip(stores[0].indices, index, strict=True) if isinstance(at, tvm.ir.Var)}
            return substituted(value, values | own)

        return self._compute(call.args[0].name_hint.rstrip("0123456789"), dims_of(call), element, *tensors.values())

    def _source(self, x: Expr, views: Sequence[str]) -> Expr:
        """The call that `x` is a view of, in the module as it was given."""
        while op_name(self._given.get(x)) in views:
            x = self._given[x].args[0]
        return self._given.get(x)


def _listed(axes: Any) -> Sequence[Any]:
    return axes if isinstance(axes, Sequence) else [axes]
