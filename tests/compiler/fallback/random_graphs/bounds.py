"""Values in float64, each with the most that rounding can move it.

PyTorch gives the values, so NaN and infinities are its own. The errors follow from three rules:

- an operator passes on its operands' errors, as far as its own slope lets it;
- it adds its own: what CUDA documents for a function, or what adding in float32 in any order can lose;
- its result is rounded to its dtype once, or in a fused kernel not at all.

An error of infinity means that rounding decides: a comparison of two near values, or a result that may overflow.
Such an element, and whatever is computed from it, is not compared.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch

ULP = 2.0**-23  # of float32, in which every operator computes
# Tensor cores truncate as they add. docs/numerics.md allows them eight ulps.
TENSOR_CORE_ULPS = 8
_SMALLEST_NORMAL = 2.0**-126


class Bounded(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor

    @property
    def undecided(self):
        return self.error.isinf()

    @property
    def finite_error(self):
        return _finite(self.error)

    @property
    def magnitude(self):
        """The most that the finite values can reach."""
        return _finite(self.value).abs() + self.finite_error

    @property
    def is_whole(self):
        return not self.error.any() and bool((_finite(self.value) % 1 == 0).all())


def exact(array):
    value = torch.tensor(np.asarray(array), dtype=torch.float64)
    return Bounded(value, torch.zeros_like(value))


def _finite(tensor):
    return tensor.nan_to_num(0, 0, 0)


def _distance(one, other):
    same = (one == other) | (one.isnan() & other.isnan())
    return torch.where(same, 0, (one - other).abs().nan_to_num(math.inf, math.inf))


def _settled(value, error, undecided):
    """NaN or an infinity has no error to speak of: it is either certain or undecided."""
    error = torch.where(value.isfinite() | error.isinf(), error, 0)
    return Bounded(value, error.masked_fill(undecided, math.inf))


def rounded(x, dtype="float32"):
    if "float" not in dtype:
        return x
    info = np.finfo(dtype)
    half_ulp = (x.magnitude * float(info.eps)).clamp(min=float(info.smallest_subnormal)) / 2
    stays = (x.error == 0) & (x.value.to(getattr(torch, dtype)).double() == x.value)
    halfway_to_infinity = (float(info.max) + 2.0**info.maxexp) / 2
    may_overflow = x.value.isfinite() & (x.magnitude >= halfway_to_infinity)
    return _settled(x.value, x.error + torch.where(stays, 0, half_ulp), may_overflow)


def inexact(x, ulps, of=None):
    """With an error of `ulps` of its own magnitude, or of another."""
    own = ulps * ULP * (x.magnitude if of is None else of) + _SMALLEST_NORMAL
    return _settled(x.value, x.error + own, x.undecided)


def moved(function, *operands):
    """For an operator that only copies elements."""
    return Bounded(function(*(x.value for x in operands)), function(*(x.error for x in operands)))


def monotonic(function, *operands):
    """For an elementwise function that rises or falls with each operand, and so is furthest off at a corner."""
    value = function(*(x.value for x in operands)).double()
    ends = [(x.value - x.finite_error, x.value + x.finite_error) if x.error.any() else (x.value,) for x in operands]
    error = torch.zeros_like(value)
    for corner in itertools.product(*ends):
        error = error.maximum(_distance(function(*corner).double(), value))
    return _settled(value, error, sum(x.undecided for x in operands) > 0)


def sloped(function, x, slope):
    """For an elementwise function that is nowhere steeper than `slope`."""
    return _settled(function(x.value), x.error * slope, x.undecided)


def away_from_zero(result, x):
    """For a function with a pole where `x` is 0, at which even the sign of a zero decides."""
    return _settled(*result, x.value.abs() <= x.error)


def decided(x):
    """For a boolean or an index, which is right or wrong."""
    return _settled(*x, x.error > 0)


def extreme(function, x):
    """For the maxima or minima of sets of elements."""
    value = function(x.value)
    low, high = (_distance(function(x.value + sign * x.finite_error), value) for sign in (-1, 1))
    marks = x.undecided.double()
    return _settled(value, low.maximum(high), (function(marks) > 0) | (function(-marks) < 0))


def arg_extreme(function, x, axis, sign):
    """Decided if the winner still wins when it is at its worst and all the others are at their best."""
    winner = function(x.value, axis, keepdim=True)
    shift = sign * x.finite_error
    rival = function(x.value + shift.scatter(axis, winner, -shift.gather(axis, winner)), axis, keepdim=True)
    undecided = (rival != winner) | x.undecided.any(axis, keepdim=True)
    return _settled(winner.double(), torch.zeros(winner.shape, dtype=torch.float64), undecided)


def _summation_error(terms):
    """Per unit of the sum of the terms' magnitudes: half an ulp for each addition, in any order.

    In a long sum these errors mostly cancel, and grow as the square root (Higham and Mary, SIAM J. Sci. Comput. 41(5)).
    """
    return min(terms, 4 * math.sqrt(terms) + 16) * ULP / 2


def summed(function, x, terms, *, keeps_whole=False):
    """For a linear function with no negative coefficient. Sums of small integers are exact if it `keeps_whole`."""
    magnitude = function(x.magnitude)
    is_exact = keeps_whole and x.is_whole and (magnitude < 2**24).all()
    error = function(x.finite_error) + (0 if is_exact else _summation_error(terms)) * magnitude
    may_overflow = magnitude * terms > np.finfo("float32").max
    return _settled(function(x.value), error, (function(x.undecided.double()) > 0) | may_overflow)


def contracted(function, a, b, terms, ulps=1):
    """For a sum of products: a matmul or a convolution."""
    magnitude = function(a.magnitude, b.magnitude)
    is_exact = a.is_whole and b.is_whole and (magnitude < 2**24).all()
    error = function(a.finite_error, b.magnitude) + function(a.magnitude, b.finite_error)
    if not is_exact:
        error = error + ulps * _summation_error(terms + 1) * magnitude + terms * _SMALLEST_NORMAL

    def meet(in_a, in_b):
        return function(in_a.double(), in_b.double()) > 0 if in_a.any() and in_b.any() else False

    may_be_zero = [(x.value.abs() <= x.error) & (x.error > 0) for x in (a, b)]
    undecided = (
        (magnitude > np.finfo("float32").max) | meet(a.undecided, b.error >= 0) | meet(a.error >= 0, b.undecided)
    )
    undecided |= meet(a.value.isinf(), may_be_zero[1]) | meet(may_be_zero[0], b.value.isinf())
    return _settled(function(a.value, b.value), error, undecided)


def wrong_elements(found, right):
    """Where an array is outside the bound."""
    return (_distance(exact(found).value, right.value) > right.error).numpy()
