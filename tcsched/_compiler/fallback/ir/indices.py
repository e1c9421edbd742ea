"""Indices and sizes: polynomials with integer coefficients, each with a range.

They are whole numbers that never overflow, since the C type of each follows from its range. A remainder is written as
x − d × (x // d), so taking an offset apart and putting it together again gives the same polynomial. That is how
neighbouring elements are seen to be neighbours in memory, through any chain of reshapes.
"""

import math
from collections.abc import Iterator
from typing import TypeAlias

from tcsched._compiler.fallback.ir.values import FALSE, TRUE, Value, all_of, apply, cast, constant, limits, value

Monomial: TypeAlias = tuple[Value, ...]
Terms: TypeAlias = dict[Monomial, int]


class Index:
    __slots__ = ("constant", "high", "key", "low", "terms")

    def __init__(self, terms: Terms, constant: int, low: int, high: int, key: object = None) -> None:
        self.terms, self.constant = terms, constant
        self.low, self.high = (low, high) if terms else (constant, constant)
        self.key = frozenset(terms.items()) if key is None else key  # equal for indices that differ by a constant

    @property
    def static(self) -> int | None:
        return None if self.terms else self.constant

    def __hash__(self) -> int:
        return hash((self.key, self.constant))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Index):
            return self.constant == other.constant and self.key == other.key
        return not self.terms and self.constant == other

    def __add__(self, other: "Number") -> "Index":
        if isinstance(other, int) or not other.terms:
            step = other if isinstance(other, int) else other.constant
            return Index(self.terms, self.constant + step, self.low + step, self.high + step, self.key)
        if not self.terms:
            return other + self.constant
        terms = dict(self.terms)
        for monomial, factor in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        constant, low, high = self.constant + other.constant, self.low + other.low, self.high + other.high
        if len(terms) == len(self.terms) + len(other.terms):
            return Index(terms, constant, low, high)
        return _polynomial(terms, constant).within(low, high)

    __radd__ = __add__

    def __sub__(self, other: "Number") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __mul__(self, other: "Number") -> "Index":
        if isinstance(other, int) or not other.terms:
            factor = other if isinstance(other, int) else other.constant
            if factor == 1:
                return self
            terms = {monomial: own * factor for monomial, own in self.terms.items()} if factor else {}
            return Index(terms, self.constant * factor, *sorted((self.low * factor, self.high * factor)))
        if not self.terms:
            return other * self.constant
        terms = {}
        for first, a in (*self.terms.items(), ((), self.constant)):
            for second, b in (*other.terms.items(), ((), other.constant)):
                monomial = tuple(sorted(first + second, key=lambda each: each.serial))
                terms[monomial] = terms.get(monomial, 0) + a * b
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        constant = terms.pop(())
        return _polynomial(terms, constant).within(min(corners), max(corners))

    __rmul__ = __mul__

    def __floordiv__(self, divisor: "Number") -> "Index":
        """By a divisor that is positive."""
        return self if divisor == 1 else _quotient(self, index(divisor))

    def __divmod__(self, divisor: "Number") -> tuple["Index", "Index"]:
        quotient = self // divisor
        return quotient, (self - quotient * divisor).within(0, max(index(divisor).high - 1, 0))

    def __mod__(self, divisor: "Number") -> "Index":
        return divmod(self, divisor)[1]

    def within(self, low: int, high: int) -> "Index":
        """The same index, given that it is always in this range."""
        return Index(self.terms, self.constant, max(self.low, low), min(self.high, high), self.key)

    def is_multiple_of(self, number: int) -> bool:
        return math.gcd(self.constant, *self.terms.values()) % number == 0

    def factors(self) -> Iterator[Value]:
        return (factor for monomial in self.terms for factor in monomial)


Number: TypeAlias = Index | int


def index(number: Number) -> Index:
    return number if isinstance(number, Index) else Index({}, number, number, number)


ZERO, ONE = index(0), index(1)


def _of(factor: Value) -> Index:
    return Index({(factor,): 1}, 0, factor.low, factor.high)


def term_range(monomial: Monomial, coefficient: int) -> tuple[int, int]:
    low = high = coefficient
    for factor in monomial:
        corners = (low * factor.low, low * factor.high, high * factor.low, high * factor.high)
        low, high = min(corners), max(corners)
    return low, high


def _polynomial(terms: Terms, constant: int) -> Index:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    ranges = [term_range(*term) for term in terms.items()]
    return Index(terms, constant, constant + sum(low for low, _ in ranges), constant + sum(high for _, high in ranges))


def variable(extent: Number) -> Index:
    """A new variable that runs from 0 to below `extent`."""
    extent = index(extent)
    return ZERO if extent.high <= 1 else _of(Value("variable", "index", (extent,), 0, extent.high - 1))


def size_variable(greatest: int) -> Index:
    """A new dynamic extent."""
    return _of(Value("size", "index", (), 0, greatest))


def _is_never_negative(x: Index) -> bool:
    """By its range, or else with each variable that is subtracted at its last value."""
    if x.low >= 0 or not x.terms or any(factor.low < 0 for factor in x.factors()):
        return x.low >= 0
    least = index(x.constant)
    for monomial, coefficient in x.terms.items():
        at_worst = (each.args[0] - 1 if coefficient < 0 and each.op == "variable" else _of(each) for each in monomial)
        least += math.prod(at_worst, start=index(coefficient))
    return least.low >= 0


def less(a: Number, b: Number) -> Value:
    margin = index(b) - a - 1
    if margin.high < 0:
        return FALSE
    # Dividing by the common factor makes the test the same for all elements of an aligned vector.
    margin = margin // math.gcd(*margin.terms.values()) if margin.terms else margin
    return TRUE if _is_never_negative(margin) else value("not_negative", "bool", margin)


def in_range(position: Index, extent: Index) -> Value:
    return all_of(less(-1, position), less(position, extent))


def _quotient(x: Index, divisor: Index) -> Index:
    if divisor.high <= 0:  # a size of an empty tensor, of which no element is ever used
        return ZERO
    whole = _evident_quotient(x, divisor)
    rest = x - whole * divisor
    if divisor.static and rest.low // divisor.constant == rest.high // divisor.constant:
        return whole + rest.low // divisor.constant
    if divisor.terms and rest.low >= 0 and (rest == 0 or less(rest, divisor) is TRUE):
        return whole
    common = math.gcd(divisor.constant, *divisor.terms.values(), *rest.terms.values())
    rest, reduced = _divided(rest, common), _divided(divisor, common)
    result = whole + _of(value("quotient", "index", rest, reduced, **_quotient_range(rest, reduced)))
    return result.within(**_quotient_range(x, divisor))


def _quotient_range(x: Index, divisor: Index) -> dict[str, int]:
    corners = [end // max(by, 1) for end in (x.low, x.high) for by in (divisor.low, divisor.high)]
    return {"low": min(corners), "high": max(corners)}


def _divided(x: Index, by: int) -> Index:
    """x // by, where `by` divides every coefficient but perhaps the constant."""
    terms = {monomial: factor // by for monomial, factor in x.terms.items()}
    return Index(terms, x.constant // by, x.low // by, x.high // by)


def _evident_quotient(x: Index, divisor: Index) -> Index:
    """Of the terms that the divisor's leading term divides."""
    leading, by = max(divisor.terms.items(), key=lambda term: len(term[0]), default=((), divisor.constant))
    terms: Terms = {(): 0 if leading else x.constant // by}
    for monomial, factor in x.terms.items():
        if factor % by == 0 and all(monomial.count(each) >= leading.count(each) for each in leading):
            left = list(monomial)
            for each in leading:
                left.remove(each)
            terms[tuple(left)] = factor // by
    constant = terms.pop(())
    return _polynomial(terms, constant)


def ceil_div(x: Index, divisor: int) -> Index:
    return (x + (divisor - 1)) // divisor


def minimum(a: Number, b: Number) -> Index:
    a, b = index(a), index(b)
    return choose(less(b, a), b, a).within(min(a.low, b.low), min(a.high, b.high)) if less(a, b + 1) is not TRUE else a


def maximum(a: Number, b: Number) -> Index:
    a, b = index(a), index(b)
    return choose(less(a, b), b, a).within(max(a.low, b.low), max(a.high, b.high)) if less(b, a + 1) is not TRUE else a


def choose(condition: Value, if_true: Index, if_false: Index) -> Index:
    if condition is TRUE or condition is FALSE:
        return if_true if condition is TRUE else if_false
    low, high = min(if_true.low, if_false.low), max(if_true.high, if_false.high)
    return _of(value("select", "index", condition, if_true, if_false, low=low, high=high))


def as_value(x: Index, dtype: str) -> Value:
    return cast(value("index", "int32" if max(-x.low, x.high) < 2**31 else "int64", x), dtype)


def as_index(x: Value) -> Index:
    """A number that depends on a tensor's contents. A uint64 stops at the largest int64, which is beyond any axis."""
    low, high = limits(x.dtype)
    if x.dtype == "uint64":
        x = apply("minimum", x, constant(high := limits("int64")[1], "uint64"))
    return _of(value("data", "index", x, low=low, high=high))


def subscript(x: Value, extent: Index) -> Index:
    """A gather's index. A negative one counts from the end, and one that is out of range is clamped."""
    given = as_index(x)
    wrapped = choose(less(given, 0), maximum(given, extent * -1) + extent, minimum(given, extent - 1))
    # As a factor of its own, so that it is computed in no more bits than its range needs.
    narrow = value("data", "index", as_value(maximum(wrapped, 0), "int64"), low=0, high=max(extent.high - 1, 0))
    return _of(narrow)
