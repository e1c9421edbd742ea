"""What each element of a tensor is, as a formula in the columns of one row of a projection.

Operators are applied to arrays of formulas as they would be to arrays of numbers. So the result holds for every value,
and does not depend on how the slices, transposes and products were written. Casts between floats are left out, since a
kernel keeps all of this in float32.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm_ffi
from tvm import relax

from tcsched._compiler.graph.exprs import (
    RESHAPES,
    dims_of,
    dtype_of,
    is_constant,
    is_one,
    is_static,
    op_name,
    same_shape,
    shape_of,
)
from tcsched._compiler.graph.products import Product
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.graph.views import static_slices
from tcsched._tvm.aliases import Dim, Expr

NONE = -1
# sign × column × factor. If `span` is not 0, the column is first divided by the root of `epsilon` plus the mean square
# of its aligned run of `span` columns, and multiplied by `weight`. A factor or a weight is an element of an `Operand`.
TERM = np.dtype([*((name, "int32") for name in ("sign", "column", "factor", "span", "weight")), ("epsilon", "float32")])
FORMULA = np.dtype([("first", TERM), ("second", TERM)])  # their sum
NO_TERM = np.array((0, NONE, NONE, 0, NONE, 0), TERM)
_FLOATS = ("float16", "float32")


@dataclass(frozen=True, eq=False)
class Formulas:
    """A tensor with some axes that run over the projection's rows. In `array` they have the extent 1."""

    array: np.ndarray
    row_axes: tuple[int, ...]  # the outermost first


@dataclass(frozen=True, eq=False)
class _Statistic:
    """The squares of `of`, or else their mean over the last axis, plus `epsilon`, to a power."""

    of: Formulas
    is_mean: bool = False
    epsilon: float = 0.0
    power: float = 1.0


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor that multiplies the columns. Its elements in one row are numbered from `first`."""

    tensor: Expr
    dims: tuple[Dim, ...]  # with as many axes as the product
    rows: dict[int, Dim]  # the product's row axes, in order, and their extents
    first: int

    @property
    def numbers(self) -> np.ndarray:
        shape = [1 if axis in self.rows else dim for axis, dim in enumerate(self.dims)]
        return self.first + np.arange(math.prod(shape)).reshape(shape)


def plain_columns(columns: np.ndarray) -> np.ndarray:
    array = np.empty(columns.shape, FORMULA)
    array["first"], array["second"] = NO_TERM, NO_TERM
    array["first"]["column"], array["first"]["sign"] = columns, 1
    return array


class Interpreter:
    """Follows a projection through its readers, as far as formulas can say what they compute."""

    def __init__(self, graph: Graph, projection: Expr) -> None:
        self._graph = graph
        self._operands: dict[Hashable, Operand] = {}
        *rows, width = dims_of(projection)
        start = plain_columns(np.arange(width).reshape(*[1] * len(rows), width))
        row_axes = tuple(axis for axis, dim in enumerate(rows) if not is_one(dim))
        self.known: dict[Expr, Formulas | _Statistic] = {projection: Formulas(start, row_axes)}  # in the block's order
        pending = set(self.readers(projection))
        while pending:
            pending.remove(var := min(pending, key=graph.places.__getitem__))
            found = self._apply(graph.given(var)) if shape_of(var) and dtype_of(var) in _FLOATS else None
            if isinstance(found, _Statistic) or (found and _has_shape(found, dims_of(var))):
                self.known[var] = found
                pending.update(self.readers(var))

    @property
    def operands(self) -> list[Operand]:
        return list(self._operands.values())

    def readers(self, var: Expr) -> list[Expr]:
        """Its users. A tuple that only gathers a call's arguments is looked through."""
        found = []
        for user in self._graph.users(var):
            is_gathered = isinstance(self._graph.given(user), relax.Tuple) and isinstance(user, relax.DataflowVar)
            found += self.readers(user) if is_gathered else [user]
        return found

    def _apply(self, call: Expr) -> Formulas | _Statistic | None:
        name, arguments = op_name(call), self._graph.arguments(call)
        known = [self.known.get(argument) for argument in arguments]
        if name == "astype":
            return known[0]
        if statistic := self._statistic(call, known):
            return statistic
        match name, known:
            case "multiply", [Formulas() as x, None] | [None, Formulas() as x]:
                return self._times(x, call, arguments[known.index(None)])
            case "multiply", [Formulas() as x, _Statistic() as by] | [_Statistic() as by, Formulas() as x]:
                return _normalized(x, by)
            case "divide", [Formulas() as x, _Statistic() as by]:
                return _normalized(x, replace(by, power=-by.power))
            case "nn.rms_norm", [Formulas() as x, None] if _is_last_axis(call.attrs.axes, x):
                normalized = _normalized(x, _Statistic(x, True, call.attrs.epsilon, -0.5))
                return normalized and self._times(normalized, call, arguments[1])
            case "negative", [Formulas() as x]:
                return _negated(x)
            case "add" | "subtract", [Formulas() as x, Formulas() as y]:
                return _sum(x, y if name == "add" else _negated(y))
            case "concat" | "stack", parts if all(isinstance(part, Formulas) for part in parts):
                return _joined(parts, call)  # type: ignore[arg-type]
            case _, [Formulas() as x, *others] if not any(others):
                return self._moved(x, call)
        return None

    def _statistic(self, call: Expr, known: Sequence[Formulas | _Statistic | None]) -> _Statistic | None:
        """A step on the way from a tensor to the inverse of its root mean square."""
        name, scalar = op_name(call), None
        if name in ("add", "divide", "power") and None in known:
            constant = self._graph.constant(call.args[known.index(None)])
            scalar = float(constant.item()) if constant is not None and constant.size == 1 else None
        match name, known:
            case "square" | "multiply", [Formulas() as x, *other] if other in ([], [x]):
                return _Statistic(x)
            case "power", [Formulas() as x, None] if scalar == 2 and call.ty.ndim == x.array.ndim:
                return _Statistic(x)
            case "mean", [_Statistic(is_mean=False) as squares] if call.attrs.keepdims:
                return replace(squares, is_mean=True) if _is_last_axis(call.attrs.axis, squares.of) else None
            case "add", [_Statistic() as mean, None] | [None, _Statistic() as mean] if scalar is not None:
                is_bare = mean.is_mean and mean.power == 1 and not mean.epsilon
                return replace(mean, epsilon=scalar) if is_bare and scalar >= 0 else None
            case "sqrt" | "rsqrt", [_Statistic(is_mean=True) as mean]:
                return replace(mean, power=mean.power * (0.5 if name == "sqrt" else -0.5))
            case "power", [_Statistic(is_mean=True) as mean, None] if scalar is not None:
                return replace(mean, power=mean.power * scalar)
            case "divide", [None, _Statistic(is_mean=True) as mean] if scalar == 1:
                return replace(mean, power=-mean.power)
        return None

    def _times(self, x: Formulas, call: Expr, tensor: Expr) -> Formulas | None:
        """A normalized column's first multiplier is its weight, if it is the same in every row."""
        tensor, dims = self._graph.before(tensor, "broadcast_to"), dims_of(call)
        array, term = x.array.copy(), x.array["first"]
        if shape_of(tensor) is None or not _has_shape(x, dims) or _has_factors(x):
            return None
        if not is_static(
            [dim for axis, dim in enumerate(dims_of(tensor), len(dims) - tensor.ty.ndim) if axis not in x.row_axes]
        ):
            return None
        operand = self._operand(tensor, dims, x.row_axes)
        is_weight = (term["span"] > 0).all() and (term["weight"] == NONE).all()
        is_weight &= all(is_one(operand.dims[axis]) for axis in x.row_axes)
        array["first"]["weight" if is_weight else "factor"] = operand.numbers
        return Formulas(array, x.row_axes)

    def _operand(self, tensor: Expr, dims: Sequence[Dim], row_axes: Sequence[int]) -> Operand:
        """Views of one tensor that differ only in axes of extent 1 give its elements the same numbers."""
        own = (*[1] * (len(dims) - tensor.ty.ndim), *dims_of(tensor))
        places = {axis: place for place, axis in enumerate(axis for axis, dim in enumerate(own) if not is_one(dim))}
        source = self._graph.before(tensor, *RESHAPES)
        key = (
            tvm_ffi.StructuralKey(source) if is_constant(source) else source,
            tuple(Product.of(own[axis]) for axis in places),
            tuple((places.get(axis), Product.of(dims[axis])) for axis in row_axes),
        )
        rows = {axis: dims[axis] for axis in row_axes}
        operand = Operand(tensor, own, rows, sum(each.numbers.size for each in self.operands))
        return replace(operand, first=self._operands.setdefault(key, operand).first)

    def _moved(self, x: Formulas, call: Expr) -> Formulas | None:
        name, rank = op_name(call), x.array.ndim
        if name in RESHAPES:
            return _reshaped(x, dims_of(call.args[0]), dims_of(call))
        if name == "permute_dims":
            order = [int(axis) % rank for axis in call.attrs.axes or reversed(range(rank))]
            return Formulas(x.array.transpose(order), tuple(map(order.index, x.row_axes)))
        taken: dict[int, Sequence[int]] = {}
        if name == "strided_slice":
            taken.update(static_slices(call) or {})
        elif name == "take" and call.attrs.axis is not None:
            axis, indices = int(call.attrs.axis) % rank, self._graph.constant(call.args[1])
            if indices is not None and indices.ndim == 1 and ((indices >= 0) & (indices < x.array.shape[axis])).all():
                taken[axis] = indices.tolist()
        if not taken or taken.keys() & x.row_axes or not all(taken.values()):
            return None
        array = x.array
        for axis, positions in taken.items():
            array = array.take(positions, axis)
        return Formulas(array, x.row_axes)


def _has_shape(x: Formulas, dims: Sequence[Dim]) -> bool:
    """Whether a result of these dims has not broadcast it."""
    own = [dims[axis] if axis in x.row_axes else extent for axis, extent in enumerate(x.array.shape)]
    return len(dims) == x.array.ndim and same_shape(own, dims)


def _has_factors(x: Formulas) -> bool:
    return bool((x.array["first"]["factor"] != NONE).any())


def _is_last_axis(axes: Sequence[int] | None, x: Formulas) -> bool:
    last = x.array.ndim - 1
    return list(map(int, axes or ())) in ([-1], [last]) and last not in x.row_axes


def _negated(x: Formulas) -> Formulas:
    array = x.array.copy()
    for name in ("first", "second"):
        array[name]["sign"] *= -1
    return Formulas(array, x.row_axes)


def _sum(x: Formulas, y: Formulas) -> Formulas | None:
    """Of two products."""
    if (x.array.shape, x.row_axes) != (y.array.shape, y.row_axes):
        return None
    for each in (x, y):
        if (each.array["first"]["factor"] == NONE).any() or (each.array["second"] != NO_TERM).any():
            return None
    array = x.array.copy()
    array["second"] = y.array["first"]
    return Formulas(array, x.row_axes)


def _normalized(x: Formulas, by: _Statistic) -> Formulas | None:
    span, columns = x.array.shape[-1], x.array["first"]["column"]
    runs = plain_columns(columns[..., :1] // span * span + np.arange(span))
    is_own = by.of.row_axes == x.row_axes and np.array_equal(by.of.array, x.array)
    if not (is_own and by.is_mean and by.power == -0.5 and np.array_equal(x.array, runs)):
        return None
    runs["first"]["span"], runs["first"]["epsilon"] = span, by.epsilon
    return Formulas(runs, x.row_axes)


def _joined(parts: Sequence[Formulas], call: Expr) -> Formulas | None:
    row_axes, is_stack = parts[0].row_axes, op_name(call) == "stack"
    if call.attrs.axis is None or any(part.row_axes != row_axes for part in parts):
        return None
    axis = int(call.attrs.axis) % call.ty.ndim
    row_axes = tuple(each + (is_stack and each >= axis) for each in row_axes)
    join: Callable[..., np.ndarray] = np.stack if is_stack else np.concatenate
    return None if axis in row_axes else Formulas(join([part.array for part in parts], axis), row_axes)


def _reshaped(x: Formulas, old: Sequence[Dim], new: Sequence[Dim]) -> Formulas | None:
    """Rows must stay apart from columns: each row axis is kept, or they all come first and are grouped anew."""

    def starts(dims: Sequence[Dim]) -> dict[tuple[Product, Product], int]:
        return {(Product.of(*dims[:axis]), Product.of(dim)): axis for axis, dim in enumerate(dims)}

    places, rows = starts(new), Product.of(*(old[axis] for axis in x.row_axes))
    kept = {axis: places[key] for key, axis in starts(old).items() if key in places}
    if kept.keys() >= set(x.row_axes):
        row_axes = tuple(kept[axis] for axis in x.row_axes)
    else:
        count = next((count for count in range(len(new) + 1) if Product.of(*new[:count]) == rows), None)
        if count is None or list(x.row_axes) != sorted(x.row_axes) or Product.of(*old[: x.row_axes[-1] + 1]) != rows:
            return None
        row_axes = tuple(axis for axis in range(count) if not is_one(new[axis]))
    shape = [1 if axis in row_axes else dim for axis, dim in enumerate(new)]
    return Formulas(x.array.reshape(shape), row_axes) if is_static(shape) and math.prod(shape) == x.array.size else None
