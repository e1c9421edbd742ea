"""Checks of indices, divisors and assertions. One that can be made now raises ValueError if it fails."""

from collections.abc import Container, Iterable

import tvm
from tvm import relax

from tcsched._compiler.frontend.ops.tensors import as_dtype, reshaped
from tcsched._compiler.frontend.relations import Relations
from tcsched._compiler.frontend.values import current_builder, emit
from tcsched._compiler.graph.checks import ZERO_DIVISOR, check_index, check_nonzero, checked_constant
from tcsched._compiler.graph.exprs import array_in, as_constant, dtype_of, is_constant, is_float
from tcsched._compiler.graph.shape_checks import sizes_in
from tcsched._tvm.aliases import Dim, Expr


class CheckingBuilder(relax.BlockBuilder):
    def __init__(self, relations: Relations | None = None, changed: Iterable[Expr] = ()) -> None:
        super().__init__()
        self.relations = relations or Relations()
        self.changed = set(changed)  # the parameters that the model changes in place
        self.always_runs = True  # what is being emitted, which is not so in a subgraph
        self.assertions: list[Expr] = []  # the results of the checks that `require` has emitted
        self.offsets_of_true: dict[Expr, Expr] = {}  # by mask, in the block that is being emitted
        self._definitions: dict[Dim, Expr] = {}  # the variable of the first match_cast that has each size

    @property
    def conditions(self) -> list[Expr]:
        """Of a check. One that has any is never made while compiling, since a call may not reach it."""
        return [] if self.always_runs else [relax.const(True)]

    def match_cast(self, value: Expr, wanted: tvm.ir.Type, name_hint: str = "") -> Expr:
        var = super().match_cast(value, wanted, name_hint)
        for size in sizes_in(wanted):
            self._definitions.setdefault(size, var)
        return var

    def define(self, size: Dim, param: Expr) -> None:
        """Note that a parameter of a subgraph defines this size."""
        self._definitions[size] = param

    def is_defined_outside(self, size: Dim, inner: Container[Expr]) -> bool:
        """Whether a size is an input's axis, or comes from a match_cast whose variable is not among these."""
        return size.name in self.relations.axes or (size in self._definitions and self._definitions[size] not in inner)


def checked_indices(indices: Expr, extent: Dim, *, from_end: bool = True) -> Expr:
    """As int64, from 0 to below `extent`. With `from_end`, a negative one counts from the end."""
    return _emitted(check_index(emit(indices), [extent], from_end, current_builder().conditions))


def checked_divisor(divisor: Expr) -> Expr:
    divisor = emit(divisor)
    if is_float(dtype_of(divisor)):
        return divisor
    return _emitted(check_nonzero(divisor, ZERO_DIVISOR, current_builder().conditions))


def checked_claims(claims: Expr, failure: str) -> Expr:
    """The bools themselves. One that is false is an error."""
    return _emitted(check_nonzero(emit(claims), failure, current_builder().conditions))


def require(claim: Expr, failure: str) -> None:
    """`claim` has one element. `failure` goes after a layer's name, as in "fails an assertion"."""
    if not is_constant(claim := emit(claim)):
        claim = reshaped(as_dtype(claim, "bool"), [])
    else:
        claim = as_constant(array_in(claim).astype(bool).reshape(()))
    if not is_constant(result := _emitted(check_nonzero(claim, failure, current_builder().conditions))):
        current_builder().assertions.append(current_builder().emit_output(result))


def _emitted(check: Expr) -> Expr:
    x = check.args[0]
    try:
        known = checked_constant(check, array_in(x)) if is_constant(x) else None
    except ValueError as error:
        raise ValueError(f"it {error}") from None
    return emit(check) if known is None else as_constant(known)
