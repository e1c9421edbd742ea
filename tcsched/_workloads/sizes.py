"""Extents that may be known only at run time."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Derived:
    """(extent × multiplier + offset) // divisor, as a convolution's output height follows from its input's."""

    key: str
    multiplier: int
    offset: int
    divisor: int

    def __str__(self) -> str:
        text = f"({self.key}{f'*{self.multiplier}' * (self.multiplier != 1)}{f'{self.offset:+}' * bool(self.offset)})"
        return text if self.divisor == 1 else f"({text}/{self.divisor})"


@dataclass(frozen=True)
class Symbolic:
    """A constant times one or more run-time extents, each named by its key in the spec or derived from one."""

    scale: int
    names: tuple[str | Derived, ...]

    def __mul__(self, other: "Size") -> "Size":
        if isinstance(other, Symbolic):
            return Symbolic(self.scale * other.scale, tuple(sorted(self.names + other.names, key=str)))
        return Symbolic(self.scale * other, self.names) if other else 0

    __rmul__ = __mul__

    def __str__(self) -> str:
        return "*".join(map(str, self.names if self.scale == 1 else (self.scale, *self.names)))


Size: TypeAlias = int | Symbolic


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def derived(size: Size, multiplier: int = 1, offset: int = 0, divisor: int = 1) -> Size:
    """(size × multiplier + offset) // divisor, of a number or of one run-time extent."""
    if isinstance(size, int):
        return (size * multiplier + offset) // divisor
    (key,) = size.names
    assert isinstance(key, str) and size.scale == 1
    if (offset, divisor) == (0, 1):
        return size * multiplier
    return Symbolic(1, (Derived(key, multiplier, offset, divisor),))


def known_factor(size: Size) -> int:
    """The largest number that is sure to divide `size`."""
    return size.scale if isinstance(size, Symbolic) else size


def bind(size: Size, extents: Mapping[str, Any]) -> Any:
    """The value of `size`, given the run-time extents as numbers or as TVM expressions."""
    if isinstance(size, Symbolic):
        return math.prod((_factor(name, extents) for name in size.names), start=size.scale)
    return size


def _factor(name: str | Derived, extents: Mapping[str, Any]) -> Any:
    if isinstance(name, str):
        return extents[name]
    return (extents[name.key] * name.multiplier + name.offset) // name.divisor


def ceil_div(numerator: Any, denominator: int) -> Any:
    return (numerator + (denominator - 1)) // denominator


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
