"""Emitting a loop's step as a function, and the call that repeats it. `graph/loops.py` describes the result."""

from collections.abc import Sequence

import tvm
from tvm import relax, tirx

from tcsched._compiler.frontend.ops.compute import as_index
from tcsched._compiler.frontend.ops.slicing import slice_at
from tcsched._compiler.frontend.ops.subgraphs import Body, call_subgraph
from tcsched._compiler.frontend.ops.tensors import reshaped, with_shape
from tcsched._compiler.frontend.values import current_builder, emit
from tcsched._compiler.graph.exprs import (
    GEMMS,
    dims_of,
    dtype_of,
    is_constant,
    op_name,
    simplified,
    size_of,
    variables_of,
)
from tcsched._compiler.graph.loops import LOOP, STOPS_EARLY, append_row, next_state, row_pitch
from tcsched._compiler.graph.shape_checks import sizes_in
from tcsched._tvm.aliases import Dim, Expr, PrimExpr
from tcsched._tvm.walks import substituted


def new_size(name: str) -> tirx.Var:
    return tirx.Var(current_builder().get_unique_name(name), "int64")


def row_at(x: Expr, axis: int, position: Dim) -> Expr:
    """`x` without that axis, at a position within it."""
    return emit(relax.op.take(x, relax.prim_value(as_index(position)), axis, mode="clip"))


class LoopBody(Body):
    """One walk of a loop's step."""

    def __init__(self) -> None:
        super().__init__()
        self.step, self._end = new_size("step"), new_size("end")
        self._initial: dict[Expr, Expr] = {}  # by the parameter of each carried tensor
        self._at_first: dict[Dim, PrimExpr] = {}  # each size that a parameter defines, and what it is in the first step
        self._anchor = relax.Var("sizes", relax.AnyType())  # stands for those parameters
        self._define(self.step, 0)

    def _define(self, size: tirx.Var, at_first: Dim) -> tirx.Var:
        self._at_first[size] = as_index(at_first)
        current_builder().define(size, self._anchor)
        return size

    def carry(self, initial: Expr, shape: Sequence[Dim | None]) -> Expr:
        """The tensor as a step gets it. An extent of None may be anything in each step."""
        pairs = zip(shape, dims_of(initial), strict=True)
        dims = [self._define(new_size("extent"), first) if dim is None else as_index(dim) for dim, first in pairs]
        self._initial[param := relax.Var("carried", relax.TensorType(dims, dtype_of(initial)))] = initial
        return param

    def is_invariant(self, dim: Dim) -> bool:
        inner = {self._anchor, *(binding.var for binding in self.bindings)} if variables_of(dim) else set()
        return all(current_builder().is_defined_outside(each, inner) for each in variables_of(dim))

    def may_copy(self, value: Expr) -> bool:
        """A step must not work out again what grows with the number of steps."""
        return op_name(value) not in GEMMS and not sizes_in(value.ty)

    def data_dependent(self, new_values: Sequence[Expr]) -> set[Expr]:
        """The variables that follow from anything but constants and sizes, in any step."""
        inner = {*self._initial, *(binding.var for binding in self.bindings)}
        reads = [
            (binding.var, [each for each in relax.analysis.free_vars(binding.value) if not tvm.ir.is_prim_expr(each)])
            for binding in self.bindings
        ]
        reads += [(param, [self._initial[param], new]) for param, new in zip(self._initial, new_values, strict=True)]
        found = {each for _, read in reads for each in read if each not in inner and not is_constant(each)}
        while True:
            count = len(found)
            for var, read in reads:
                if not found.isdisjoint(read):
                    found.add(var)
            if len(found) == count:
                return found

    def repeated(
        self, layer: str, count: Dim, new_values: Sequence[Expr], rows: Sequence[Expr], goes_on: PrimExpr | None
    ) -> tuple[Dim, list[Expr], list[Expr]]:
        """The number of steps taken, the last value of each carried tensor, and each row's values in all steps."""
        unknown: dict[tirx.Var, PrimExpr] = {}  # the extents that only the first row tells, and their next values
        stacks, shapes, appended = {}, [], []
        with self.resumed():
            for row in rows:
                shapes.append(shape := [self._row_extent(dim, unknown) for dim in dims_of(row)])
                row = with_shape(row, [substituted(as_index(dim), unknown) for dim in shape])
                stack = relax.Var("stack", relax.TensorType(dtype=dtype_of(row), ndim=2))
                appended.append(emit(append_row(stack, row, self.step, count if goes_on is None else self.step + 1)))
                pitch = substituted(as_index(row_pitch(shape, dtype_of(row))), dict.fromkeys(unknown, as_index(0)))
                stacks[stack] = [0, simplified(pitch)]
        end = self._end if goes_on is None else tirx.Select(goes_on, self._end, self.step + 1)
        sequence = self.giving(
            next_state(relax.ShapeExpr([self.step + 1, end, *unknown.values()]), *new_values, *appended)
        )
        progress = relax.Var("progress", relax.ShapeType([self.step, self._end, *unknown]))
        params = {progress: relax.ShapeExpr([0, count, *[0] * len(unknown)]), **self._initial}
        params |= {stack: emit(relax.op.zeros(shape, dtype_of(stack))) for stack, shape in stacks.items()}
        for size in self._at_first:
            current_builder().define(size, progress)
        attrs = {LOOP: len(params)} | ({} if goes_on is None else {STOPS_EARLY: True})
        call = emit(call_subgraph(layer, sequence, params, attrs))

        last = {size: new_size("extent") for size in (*self._at_first, self._end, *unknown)}
        kinds = [substituted(progress.ty, last)]
        last[self.step] = as_index(count) if goes_on is None else last[self.step]
        taken, shapes = simplified(last[self.step]), [[_at(dim, last) for dim in shape] for shape in shapes]
        kinds += [relax.TensorType([_at(dim, last) for dim in dims_of(each)], dtype_of(each)) for each in self._initial]
        for shape, dtype in zip(shapes, map(dtype_of, rows), strict=True):
            kinds.append(relax.TensorType([taken, row_pitch(shape, dtype)], dtype))
        whole = current_builder().match_cast(call, relax.TupleType(kinds))
        results = [emit(relax.TupleGetItem(whole, at)) for at in range(1, len(kinds))]
        stacked = [
            reshaped(slice_at(stack, 1, 0, size_of(shape)), [taken, *shape])
            for stack, shape in zip(results[len(self._initial) :], shapes, strict=True)
        ]
        return taken, results[: len(self._initial)], stacked

    def _row_extent(self, dim: Dim, unknown: dict[tirx.Var, PrimExpr]) -> Dim:
        """Every row must have the shape of the first."""
        if self.is_invariant(first := _at(dim, self._at_first)):
            return first
        size = new_size("extent")
        unknown[size] = tirx.Select(tirx.EQ(self.step, as_index(0)), dim, size)
        return size


def _at(dim: Dim, values: dict[Dim, PrimExpr]) -> Dim:
    return simplified(substituted(as_index(dim), values))
