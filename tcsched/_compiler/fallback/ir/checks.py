"""Errors that depend on values. A kernel sets a flag in memory, and goes on with a value that keeps it in bounds."""

from typing import NamedTuple

from tcsched._compiler.fallback.ir.indices import ONE, Index, as_index, in_range, less
from tcsched._compiler.fallback.ir.tensors import IS_IN_BOUNDS, Read
from tcsched._compiler.fallback.ir.values import FALSE, Value, all_of, any_of, value


class Check(NamedTuple):
    variable: str  # the name of the binding that it belongs to
    failure: str


def checked(read: Read, x: Value, fails: Value, check: Check) -> Value:
    """`x`. Computing it sets the check's flag if `fails`, unless the element is only padding."""
    fails = all_of(read(IS_IN_BOUNDS, ()), fails)
    return x if fails is FALSE else after(x, value("set_flag", "bool", fails, check))


def after(x: Value, *earlier: Value) -> Value:
    """`x`, once the others have been computed. A gather along an axis of 1 needs no index, but must check it."""
    return value("after", x.dtype, x, *earlier) if earlier else x


def is_outside(x: Value, low: Index, end: Index) -> Value:
    return any_of(less(as_index(x), low), less(end - 1, as_index(x)))


def is_zero(x: Value) -> Value:
    """As tests of an index, which fusion counts as free."""
    return in_range(as_index(x), ONE)
