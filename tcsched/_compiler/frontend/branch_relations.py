"""What one branch knows and needs of the model's dynamic axes.

It learns relations as a model does, so its shapes are as simple. But they are its own: the host checks them as it
enters the branch, and a call that takes the other branch need not meet them.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tcsched._base.conditions import parse_condition
from tcsched._base.errors import Refused
from tcsched._compiler.frontend.relations import Learned, Relations
from tcsched._compiler.graph.exprs import same_shape, simplified
from tcsched._tvm.aliases import Dim, Expr, PrimExpr
from tcsched._tvm.sizes import as_tir, truth

_MARGINS = {
    tirx.LT: lambda a, b: b - a - 1,
    tirx.LE: lambda a, b: b - a,
    tirx.GT: lambda a, b: a - b - 1,
    tirx.GE: lambda a, b: a - b,
}


def margin_of(condition: Any) -> PrimExpr | None:
    """Of an inequality of sizes: what is not negative just where it holds."""
    is_of_sizes = type(condition) in _MARGINS and str(condition.a.ty.dtype) == "int64"
    return _MARGINS[type(condition)](condition.a, condition.b) if is_of_sizes else None


def conjuncts(condition: Any) -> list[Any]:
    return [*conjuncts(condition.a), *conjuncts(condition.b)] if isinstance(condition, tirx.And) else [condition]


class BranchRelations(Relations):
    def __init__(self, outer: Relations) -> None:
        vars(self).update({name: copy.copy(vars(outer)[name]) for name in vars(Relations())})
        self.lengths = outer.lengths  # so that no two in a model have one name
        self._known = outer
        self._outer_clamped = list(self._clamped)

    def assume(self, condition: Expr, is_true: bool) -> None:
        """The branch is taken only if its condition has this value."""
        self.taken[tvm_ffi.StructuralKey(condition)] = is_true
        if tvm.ir.is_prim_expr(condition):
            opposite = self.simplified(tirx.Not(condition))
            self.taken[tvm_ffi.StructuralKey(opposite)] = not is_true
            for claim in conjuncts(condition if is_true else opposite):
                self._assume(claim)
        self._known = BranchRelations(self)

    def _assume(self, claim: PrimExpr) -> None:
        if type(claim) in (tirx.EQ, tirx.NE, *_MARGINS) and str(claim.a.ty.dtype) == "int64":
            a, b, self.is_stale = self.restated(claim.a), self.restated(claim.b), False
            if self._terms(a - b) is None:  # from any other claim `equate` would guess
                return
            with contextlib.suppress(ValueError, Refused, Learned):  # no size meets it, so the branch is never taken
                if isinstance(claim, tirx.EQ):
                    self.equate(a, b)
                elif isinstance(claim, tirx.NE):
                    for gap in filter(self.proves_not_negative, (a - b, b - a)):
                        self.require_not_negative(gap - 1)
                elif self.proves_not_negative(-(margin := _MARGINS[type(claim)](a, b))):
                    self.equate(margin, 0)
                else:
                    self.require_not_negative(margin)

    def begin_walk(self) -> None:
        """From here on, every shape that the branch reads is `restated`."""
        self.is_stale, self._clamped, self.conditions = False, list(self._outer_clamped), []

    def equate(self, one: Dim, other: Dim) -> None:
        """Unlike a whole model, a branch may be for one size of a dynamic axis."""
        if (terms := self._terms(self.restated(one - other))) is None:
            if self._may_take_slices_whole(one, other):
                super().equate(one, other)
            return
        constant = terms.pop("")
        if len(terms) == 1:
            ((name, factor),) = terms.items()
            (variable, axis), size = self.axes[name], -constant // factor
            if constant % factor == 0 and axis.least <= size <= (axis.high or size):
                self.fix(variable, size)
                return
        super().equate(one, other)

    def _may_take_slices_whole(self, one: Dim, other: Dim) -> bool:
        """It may be for the sizes that cut a slice short, if the extents could not be equal otherwise."""
        try:
            with contextlib.suppress(Learned):
                Relations.equate(BranchRelations(self), one, other)
        except (ValueError, Refused):
            return False
        return True

    def expect_equal(self, one: Dim, other: Dim) -> None:
        self.equate(one, other)
        if not same_shape([self.restated(one)], [self.restated(other)]):
            self.require(one, "==", other)  # so that the error names the branch

    def limit(self, extent: PrimExpr, high: int) -> None:
        """A table that is too short for some sizes must not keep the branch from the others."""

    @property
    def newly_derived(self) -> dict[str, PrimExpr]:
        """The axes that are derived because an operator of the branch needs that."""
        return {name: value for name, value in self.derived.items() if name not in self._known.derived}

    def needs(self) -> Iterator[tuple[PrimExpr, str]]:
        """Each claim about sizes that the branch has learned, and its text."""
        variables = {name: variable for name, (variable, _) in self.axes.items()}
        for name, value in self.newly_derived.items():
            yield tirx.EQ(variables[name], value), f"{self.text(variables[name])} == {self.text(simplified(value))}"
        for name, (variable, axis) in self.axes.items():
            known = self._known.axes[name][1]
            if axis.low is not None and axis.low != known.low:
                yield variable >= axis.low, f"{self.text(variable)} >= {axis.low}"
            if axis.high is not None and axis.high != known.high:
                yield variable <= axis.high, f"{self.text(variable)} <= {axis.high}"
        known_margins = set(map(str, self._known.not_negative))
        for margin in (each for each in self.not_negative if str(each) not in known_margins):
            yield margin >= 0, f"{self.text(margin)} >= 0"
        for text in dict.fromkeys(self.conditions):
            yield truth(as_tir(parse_condition(text), variables)), self.text(text)
