"""Checks of indices, divisors and assertions. One that can be made now raises ValueError if it fails."""

import contextlib
from collections.abc import Iterable, Iterator

from tvm import relax

from tcsched._compiler.frontend.ops.tensors import as_dtype, reshaped
from tcsched._compiler.frontend.relations import Relations
from tcsched._compiler.frontend.values import current_builder, emit
from tcsched._compiler.graph.checks import ZERO_DIVISOR, check_index, check_nonzero, checked_constant
from tcsched._compiler.graph.exprs import array_in, as_constant, dtype_of, is_constant, is_float
from tcsched._tvm.aliases import Dim, Expr


class CheckingBuilder(relax.BlockBuilder):
    def __init__(self, relations: Relations | None = None, changed: Iterable[Expr] = ()) -> None:
        super().__init__()
        self.relations = relations or Relations()
        self.changed = set(changed)  # the parameters that the model changes in place
        self.conditions: list[Expr] = []  # of the branches that are being emitted
        self.assertions: list[Expr] = []  # the results of the checks that `require` has emitted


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


@contextlib.contextmanager
def only_if(condition: Expr) -> Iterator[None]:
    """Both sides of a branch are computed, but the checks within count only if this bool with no axes is true."""
    current_builder().conditions.append(condition)
    try:
        yield
    finally:
        current_builder().conditions.pop()


def _emitted(check: Expr) -> Expr:
    x = check.args[0]
    try:
        known = checked_constant(check, array_in(x)) if is_constant(x) else None
    except ValueError as error:
        raise ValueError(f"it {error}") from None
    return emit(check) if known is None else as_constant(known)
