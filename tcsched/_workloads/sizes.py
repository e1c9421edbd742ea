"""Extents that may be known only at run time."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Symbolic:
    """A constant times one or more run-time extents, each named by its key in the spec."""

    scale: int
    names: tuple[str, ...]

    def __mul__(self, other: "Size") -> "Size":
        if isinstance(other, Symbolic):
            return Symbolic(self.scale * other.scale, tuple(sorted(self.names + other.names)))
        return Symbolic(self.scale * other, self.names) if other else 0

    __rmul__ = __mul__

    def __str__(self) -> str:
        return "*".join(self.names if self.scale == 1 else (str(self.scale), *self.names))


Size: TypeAlias = int | Symbolic


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def known_factor(size: Size) -> int:
    """The largest number that is sure to divide `size`."""
    return size.scale if isinstance(size, Symbolic) else size


def bind(size: Size, extents: Mapping[str, Any]) -> Any:
    """The value of `size`, given the run-time extents as numbers or as TVM expressions."""
    if isinstance(size, Symbolic):
        return math.prod((extents[name] for name in size.names), start=size.scale)
    return size


def ceil_div(numerator: Any, denominator: int) -> Any:
    return (numerator + (denominator - 1)) // denominator


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
