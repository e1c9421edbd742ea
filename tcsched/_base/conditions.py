"""Conditions on a model's dynamic axes, such as `n % 2 == 0`, in the language of `sizes.py`."""

import functools
from collections.abc import Mapping

from tcsched._base.sizes import Size, Symbolic, bind, parse


@functools.lru_cache(maxsize=1024)
def parse_condition(text: str) -> Size:
    """The condition, and that none of its divisors is 0: the model that it came from would have failed there."""
    return _with_nonzero_divisors(parse(text))


def holds(text: str, sizes: Mapping[str, int]) -> bool:
    """Raises ValueError if the text is not arithmetic on these sizes."""
    try:
        return _is_true(parse_condition(text), sizes)
    except (ValueError, KeyError) as error:
        raise ValueError(f"{text!r} is not a condition on the inputs' sizes") from error


def _with_nonzero_divisors(condition: Size) -> Size:
    divisors: list[Size] = []

    def rebuilt(size: Size) -> Size:
        if not isinstance(size, Symbolic):
            return size
        if size.op in ("and", "or"):  # `n == 0 or 4 % n == 0` holds at 0
            return Symbolic(size.op, tuple(map(_with_nonzero_divisors, size.operands)))
        operands = tuple(map(rebuilt, size.operands))
        if size.op in ("/", "//", "%"):
            divisors.append(operands[1])
        return Symbolic(size.op, operands)

    value = rebuilt(condition)
    return Symbolic("and", (value, *divisors)) if divisors else value


def _is_true(condition: Size, sizes: Mapping[str, int]) -> bool:
    if isinstance(condition, Symbolic) and condition.op in ("and", "or"):
        return (all if condition.op == "and" else any)([_is_true(each, sizes) for each in condition.operands])
    try:
        return bool(bind(condition, sizes))
    except (OverflowError, ValueError):  # a power that no float holds, or the root of a negative number
        return False
