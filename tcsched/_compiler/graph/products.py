"""Extents and strides in factored form, in which one can be divided by another exactly.

TVM's analyzer proves little about products of dynamic axes. Equal products here are equal at every size, and what is
not known to be equal or divisible counts as neither.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import tvm_ffi
from tvm import tirx

from tcsched._compiler.graph.exprs import simplified
from tcsched._tvm.aliases import Dim


@dataclass(frozen=True)
class Product:
    """An integer times powers of factors, which are dynamic axes or expressions that do not factor."""

    coefficient: int
    powers: frozenset[tuple[Hashable, int]] = frozenset()

    @staticmethod
    def of(*dims: Dim) -> "Product":
        return product(_factored(simplified(dim)) for dim in dims)

    @property
    def static(self) -> int | None:
        return None if self.powers else self.coefficient

    def __mul__(self, other: "Product") -> "Product":
        coefficient = self.coefficient * other.coefficient
        return Product(coefficient, frozenset((self._counts + other._counts).items() if coefficient else ()))

    def divided_by(self, other: "Product") -> "Product | None":
        """None unless the quotient is whole at every size."""
        if not other.coefficient or self.coefficient % other.coefficient or other._counts - self._counts:
            return None
        return Product(self.coefficient // other.coefficient, frozenset((self._counts - other._counts).items()))

    @property
    def _counts(self) -> Counter[Hashable]:
        return Counter(dict(self.powers))


ZERO, ONE = Product(0), Product(1)


def product(factors: Iterable[Product]) -> Product:
    result = ONE
    for factor in factors:
        result *= factor
    return result


def _factored(dim: Dim) -> Product:
    if isinstance(dim, int | tirx.IntImm):
        return Product(int(dim))
    if isinstance(dim, tirx.Mul):
        return _factored(dim.a) * _factored(dim.b)
    if isinstance(dim, tirx.Add | tirx.Sub):
        return _sum(_terms(dim))
    quotient = _factored(dim.a).divided_by(_factored(dim.b)) if isinstance(dim, tirx.FloorDiv) else None
    return quotient or _lone_factor(tvm_ffi.StructuralKey(dim))


def _terms(dim: Dim) -> list[Product]:
    if not isinstance(dim, tirx.Add | tirx.Sub):
        return [_factored(dim)]
    sign = Product(-1 if isinstance(dim, tirx.Sub) else 1)
    return [*_terms(dim.a), *(sign * term for term in _terms(dim.b))]


def _sum(terms: list[Product]) -> Product:
    """What the terms share is taken out, so that 12 × n + 12 is a multiple of n + 1."""
    shared = terms[0]._counts
    for term in terms:
        shared &= term._counts
    common = Product(math.gcd(*(term.coefficient for term in terms)) or 1, frozenset(shared.items()))
    return common * _lone_factor(frozenset(Counter(term.divided_by(common) for term in terms).items()))


def _lone_factor(key: Hashable) -> Product:
    return Product(1, frozenset({(key, 1)}))
