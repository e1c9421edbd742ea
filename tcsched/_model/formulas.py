"""A size as a function of a model's dynamic axes, in a form that JSON holds."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

# A number, an axis's name, or a list of an operator and its operands.
Formula: TypeAlias = int | str | list[Any]

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": lambda left, right: left // right if right else 0,
    "FloorMod": lambda left, right: left % right if right else 0,
    "Min": min,
    "Max": max,
}


def formula_of(dim: Any, axes: Mapping[str, str], nominal: Callable[[Any], int]) -> Formula:
    """`axes` gives the shown name of each input axis. A part that depends on anything else counts as nominal."""
    if isinstance(dim, int):
        return dim
    if (kind := type(dim).__name__) in _OPERATORS:
        return [kind, formula_of(dim.a, axes, nominal), formula_of(dim.b, axes, nominal)]
    return axes.get(getattr(dim, "name", "")) or nominal(dim)


def value_of(formula: Formula, sizes: Mapping[str, int]) -> int:
    if not isinstance(formula, list):
        return sizes[formula] if isinstance(formula, str) else formula
    return functools.reduce(_OPERATORS[formula[0]], (value_of(each, sizes) for each in formula[1:]))
