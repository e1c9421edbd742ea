"""What a model's operators need of its dynamic axes, such as that a mask be one longer than the KV cache.

ONNX files name their axes but do not relate them, and PyTorch relates only some, so the relations are learned while
importing. A linear one makes an axis derived or narrows its range, and later proofs use it. Any other is a condition.
The compiled model checks them all on each call.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx

from tcsched._base.conditions import holds
from tcsched._base.errors import Refused
from tcsched._base.sizes import Symbolic, names_in
from tcsched._compiler.frontend.shapes import Dynamic
from tcsched._compiler.graph.attributes import AXIS_PREFIX
from tcsched._compiler.graph.exprs import (
    analyzer_for,
    axis_names,
    is_one,
    linear_terms,
    same_shape,
    simplified,
    variables_of,
    with_axes,
)
from tcsched._tvm.aliases import Dim, PrimExpr
from tcsched._tvm.sizes import from_tir
from tcsched._workloads.records import MAX_EXTENT


class Learned(Exception):
    """A new relation changes shapes that are converted already, so the import must start again."""


class Relations:
    """Each dynamic axis by its variable's name, with its range and its relations to the others."""

    def __init__(self) -> None:
        self.axes: dict[str, tuple[tirx.Var, Dynamic]] = {}
        self.derived: dict[str, PrimExpr] = {}  # in terms of axes that are not derived
        self.not_negative: list[PrimExpr] = []
        self.conditions: list[str] = []
        self.lengths: dict[str, int] = {}  # the upper bound of each length that depends on data
        self.traced_sizes: dict[str, int] = {}  # of the axes, where the model's format gives them
        self.taken: dict[tvm_ffi.StructuralKey, bool] = {}  # what the branches around have settled of conditions
        self._last_steps: dict[str, Dim] = {}  # of the loops around, from the innermost, by their steps' variables
        self._in_derived: set[str] = set()  # the axes that the values of `derived` may hold
        self._clamped: list[PrimExpr] = []  # each is negative where a slice is cut short
        self.is_stale = False  # whether shapes that were converted before a new relation are still in use

    @contextlib.contextmanager
    def learning_all(self) -> Iterator[None]:
        """One walk of a graph, which raises `Learned` only at its end. To start again at each relation is quadratic."""
        try:
            yield
        except (Refused, Learned):
            if not self.is_stale:  # else the stale shapes may be all that is wrong
                raise
        if self.is_stale:
            self.is_stale, self._clamped, self.conditions = False, [], []  # the next walk finds these again
            raise Learned

    @contextlib.contextmanager
    def in_loop(self, step: tirx.Var, limit: Dim | None) -> Iterator[None]:
        """Within, the step's number is below the limit, if there is one."""
        outer = self._last_steps
        self._last_steps = outer if limit is None else {step.name: limit - 1, **outer}
        try:
            yield
        finally:
            self._last_steps = outer

    def _least_in_loops(self, dim: Dim) -> Dim:
        """Its value in the last step of each loop in which it falls evenly."""
        for name, last in self._last_steps.items():
            for step in (each for each in variables_of(dim) if each.name == name):
                if isinstance(fall := simplified(dim - with_axes(dim, {name: step + 1})), int) and fall > 0:
                    dim = with_axes(dim, {name: last})
        return dim

    def new_length(self, most: Dim) -> tirx.Var:
        """The variable of a length that depends on data, and is from 0 to `most`."""
        bound = most if isinstance(most, int) else analyzer_for(most, self._range_of).const_int_bound(most).max_value
        name = f"length{len(self.lengths)}"
        self.lengths[name] = min(max(bound, 1), MAX_EXTENT)
        return tirx.Var(name, "int64")

    def resolved(self, dim: Dim) -> Dim:
        """`dim` without derived axes."""
        return with_axes(dim, self.derived)

    def simplified(self, dim: Dim) -> Dim:
        return dim if isinstance(dim, int) else simplified(analyzer_for(dim, self._range_of).simplify(dim))

    def proves_not_negative(self, dim: Dim) -> bool:
        dim = self._least_in_loops(dim)
        dim = self.resolved(dim) if self.is_stale else dim
        for margin in (simplified(dim - known) for known in (0, *self.not_negative)):
            if margin >= 0 if isinstance(margin, int) else analyzer_for(margin, self._range_of).can_prove(margin >= 0):
                return True
        return False

    def at_most(self, bound: Dim, extent: Dim) -> Dim:
        """The lesser of a slice's bound and its axis's extent."""
        if self.proves_not_negative(extent - bound):
            return bound
        if self.proves_not_negative(bound - extent):
            return extent
        self._clamped.append(simplified(extent - bound))
        return simplified(tvm.te.min(bound, extent))

    def at_least_zero(self, length: Dim) -> Dim:
        """A slice's or a range's length, which is 0 if its bounds cross."""
        if self.proves_not_negative(length):
            return simplified(length)
        if self.proves_not_negative(-length):
            return 0
        self._clamped.append(simplified(length))
        return simplified(tvm.te.max(length, 0))

    def limit(self, extent: PrimExpr, high: int) -> None:
        """Note that the model holds data only for an axis of up to `high`, as a position table does."""
        extent = self._restated(extent)
        if isinstance(extent, tirx.Var) and extent.name in self.axes:
            axis = self.axes[extent.name][1]
            if (axis.high or 0) > high:
                raise Refused(f"the model holds data for {axis.name} up to {high}, not {axis}.")
            self.require_not_negative(high - extent)

    def require(self, one: Dim, comparison: str, other: Dim) -> bool:
        """Have each call check a comparison. False if it is false already, or is not about the inputs' sizes."""
        try:
            condition = Symbolic(comparison, (from_tir(one), from_tir(other)))
        except ValueError:
            return False
        if not (names := names_in(condition)):
            return holds(str(condition), {})
        if not set(names) <= self.axes.keys():
            return False
        self.conditions.append(str(condition))
        return True

    def require_nonzero(self, divisor: Dim) -> bool:
        """Whether it will not be 0: that is proved, or else each call checks it."""
        return any(map(self.proves_not_negative, (divisor - 1, -1 - divisor))) or self.require(divisor, "!=", 0)

    def require_equal(self, one: Dim, other: Dim) -> bool:
        """Whether two extents that PyTorch takes for equal will be: that is proved, or else each call checks it."""
        if same_shape([one], [other]) or same_shape([self.simplified(one - other)], [0]):
            return True
        return not self.differ_as_traced(one, other) and self.require(one, "==", other)

    def differ_as_traced(self, one: Dim, other: Dim) -> bool:
        """Whether two extents are known to differ at the sizes that were traced."""
        difference = with_axes(one - other, self.traced_sizes)
        return isinstance(difference, int) and difference != 0

    def require_not_negative(self, dim: Dim) -> bool:
        """Have the inputs checked for this when the model runs. False if it holds already, or cannot be stated."""
        return self._require_not_negative(self._restated(dim))

    def _require_not_negative(self, dim: Dim) -> bool:
        terms = self._terms(dim)
        if terms is None or self.proves_not_negative(dim):
            return False
        constant = terms.pop("")
        if len(terms) != 1:
            if not terms:
                raise ValueError("an index is beyond the end of its axis")
            self.not_negative.append(simplified(dim))
            return True
        ((name, factor),) = terms.items()
        variable, axis = self.axes[name]
        narrowed = replace(axis, low=-(constant // factor)) if factor > 0 else replace(axis, high=constant // -factor)
        if max(narrowed.least, 1) > (MAX_EXTENT if narrowed.high is None else narrowed.high):
            end = f"from {narrowed.low}" if factor > 0 else f"up to {narrowed.high}"
            raise Refused(f"the model holds data for {axis.name} {end}, not {axis}.")
        self.axes[name] = (variable, narrowed)
        return True

    def equate(self, one: Dim, other: Dim) -> None:
        """Two extents must be equal. A relation that makes them so is learned. If none can, the caller checks."""
        if self.is_stale:
            if any(is_one(self._restated(dim)) for dim in (one, other) if axis_names(dim)):
                raise Learned  # it may broadcast, which the caller could not see
            one, other = self._restated(one), self._restated(other)
        difference = simplified(one - other)
        terms = self._terms(difference)
        if terms is None:
            if self._unclamp(axis_names(difference)):
                self.is_stale = True
                self.equate(one, other)
            return
        constant = terms.pop("")
        if len(terms) < 2:
            if terms or constant:
                raise ValueError(f"it needs the extents {self.text(one)} and {self.text(other)} to be equal")
            return

        def is_a_sum(name: str) -> bool:
            others = [constant, *(factor for key, factor in terms.items() if key != name)]
            return all(factor * terms[name] <= 0 for factor in others)

        if solvable := [name for name in self.axes if abs(terms.get(name, 0)) == 1]:
            name = max(reversed(solvable), key=is_a_sum)
            self.derive(name, simplified(self.axes[name][0] - terms[name] * difference))
            self.is_stale = True

    def expect_equal(self, one: Dim, other: Dim) -> None:
        """As `equate`, for two extents that the caller checks whatever is learned."""
        self.equate(one, other)

    def fix(self, extent: Dim, size: int) -> None:
        """An extent that only one size suits. If it is an axis, that is static from now on. Else the caller checks."""
        if isinstance(extent, tirx.Var) and extent.name in self.axes.keys() - self.derived.keys():
            self.derive(extent.name, tirx.IntImm("int64", size))
            self.is_stale = True

    def derive(self, name: str, value: PrimExpr) -> None:
        """From now on the axis is this expression of others, and its range is a condition on those."""
        axis, earlier, self.not_negative = self.axes[name][1], self.not_negative, []
        try:
            for dim in (*earlier, value - axis.least, *([axis.high - value] if axis.high else [])):
                self._require_not_negative(with_axes(dim, {name: value}))
        except ValueError:
            self.not_negative = earlier  # so that another attempt meets the same contradiction
            raise
        if name in self._in_derived:
            self.derived = {key: with_axes(each, {name: value}) for key, each in self.derived.items()}
        self.derived[name] = value
        self._in_derived.update(axis_names(value))

    def text(self, dim: Dim) -> str:
        return str(dim).replace(AXIS_PREFIX, "").replace("T.int64", "")

    def _restated(self, dim: Dim) -> Dim:
        return self.restated(dim) if self.is_stale else dim

    def restated(self, dim: Dim) -> Dim:
        """`dim` as it would be had every relation been known from the start."""

        def settled(node: PrimExpr) -> PrimExpr:
            for low, high in ((node.a, node.b), (node.b, node.a)):
                if self.proves_not_negative(high - low):
                    return low if isinstance(node, tirx.Min) else high
            return node

        if isinstance(dim := self.resolved(dim), int):
            return dim
        return simplified(tvm_ffi.structural_map(dim, [(tirx.Min, settled), (tirx.Max, settled)], order="post"))

    def _unclamp(self, names: set[str]) -> bool:
        """A slice that is cut short by its axis's end no longer fits what it meets, so the model cannot mean that."""
        distinct = {str(margin): margin for margin in map(self._restated, self._clamped)}
        self._clamped = [margin for margin in distinct.values() if axis_names(margin)]
        margins = [margin for margin in self._clamped if axis_names(margin) <= names]
        return sum(self.require_not_negative(self._least_in_loops(margin)) for margin in margins) > 0

    def _terms(self, dim: Dim) -> dict[str, int] | None:
        terms = linear_terms(dim)
        return terms if terms is not None and set(terms) <= {"", *self.axes} else None

    def _range_of(self, name: str) -> tuple[int, int]:
        if name not in self.axes:  # a length that depends on data
            return 0, self.lengths.get(name, MAX_EXTENT)
        _, axis = self.axes[name]
        return axis.least, axis.high or MAX_EXTENT
