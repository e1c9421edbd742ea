"""The operators that are made of several steps. PyTorch's own gives the value, and the steps give the error."""

import math

import torch
from torch.nn import functional

from tests.compiler.fallback.random_graphs import bounds
from tests.compiler.fallback.random_graphs.bounds import Bounded, exact, inexact, monotonic, moved, rounded

EPSILON = 1e-5


def step(function, *operands):
    return rounded(monotonic(function, *operands))


def library(function, ulps):
    """A function of CUDA's maths library that rises or falls, with its documented error."""
    return lambda x: inexact(monotonic(function, x), ulps)


def divide(a, b):
    """It may be a multiplication by the reciprocal."""
    return inexact(bounds.away_from_zero(monotonic(torch.div, a, b), b), 1)


def rsqrt(x):
    return inexact(bounds.away_from_zero(monotonic(torch.rsqrt, x), x), 2)


def gated(function, slope):
    """x times a gate from 0 to 1, whose error is absolute."""
    return lambda x: inexact(bounds.sloped(function, x, slope), 4, of=x.magnitude)


def where(mask, a, b):
    chosen = moved(lambda a, b: torch.where(mask.value != 0, a, b), a, b)
    return Bounded(chosen.value, chosen.error.masked_fill(mask.undecided, math.inf))


def _count(x, axes):
    return math.prod(x.value.shape[axis] for axis in axes)


def total(x, axes, keep=True):
    return bounds.summed(lambda x: x.sum(axes, keep), x, _count(x, axes), keeps_whole=True)


def mean(x, axes, keep=True):
    return inexact(moved(lambda sums: sums / _count(x, axes), total(x, axes, keep)), 1)


def cumsum(x, axis):
    """One thread may add a whole row, and the errors of a running sum of like terms do not cancel."""
    return bounds.summed(lambda x: x.cumsum(axis), x, x.value.shape[axis] ** 2, keeps_whole=True)


def _centred(x, axes):
    """A mean that is merged from the means of parts is not exact, even for integers."""
    return step(torch.sub, x, inexact(bounds.summed(lambda x: x.mean(axes, True), x, _count(x, axes)), 1))


def _mean_square(x, axes, keep=True):
    return mean(step(torch.mul, x, x), axes, keep)


def _with_value(value, steps):
    return Bounded(value, steps.error)


def variance(x, axes, keep):
    return _with_value(x.value.var(axes, correction=0, keepdim=keep), _mean_square(_centred(x, axes), axes, keep))


def _scaled_to_unit(x, axes, gamma):
    scale = rsqrt(inexact(step(torch.add, _mean_square(x, axes), exact(EPSILON)), 1))
    return step(torch.mul, step(torch.mul, x, scale), gamma)


def rms_norm(x, gamma):
    steps = _scaled_to_unit(x, list(range(-gamma.value.ndim, 0)), gamma)
    return _with_value(functional.rms_norm(x.value, gamma.value.shape, gamma.value, EPSILON), steps)


def layer_norm(x, gamma, beta):
    axes = list(range(-gamma.value.ndim, 0))
    steps = step(torch.add, _scaled_to_unit(_centred(x, axes), axes, gamma), beta)
    return _with_value(functional.layer_norm(x.value, gamma.value.shape, gamma.value, beta.value, EPSILON), steps)


def group_norm(x, gamma, beta, groups):
    shape = x.value.shape
    grouped = moved(lambda x: x.reshape(shape[0], groups, shape[1] // groups, -1), x)
    scale, shift = (moved(lambda x: x.reshape(groups, -1, 1), weight) for weight in (gamma, beta))
    steps = step(torch.add, _scaled_to_unit(_centred(grouped, [2, 3]), [2, 3], scale), shift)
    value = torch.group_norm(x.value.contiguous(), groups, gamma.value, beta.value, EPSILON)
    return _with_value(value, moved(lambda x: x.reshape(shape), steps))


def _shifted_and_total(x, axis):
    shifted = step(torch.sub, x, bounds.extreme(lambda x: x.amax(axis, True), x))
    powers = library(torch.exp, 2)(shifted)
    return shifted, powers, total(powers, [axis])


def softmax(x, axis):
    _, powers, sums = _shifted_and_total(x, axis)
    return _with_value(x.value.softmax(axis), divide(powers, sums))


def log_softmax(x, axis):
    shifted, _, sums = _shifted_and_total(x, axis)
    return _with_value(x.value.log_softmax(axis), step(torch.sub, shifted, library(torch.log, 1)(sums)))


def doubled_bilinearly(x):
    """An edge pixel's neighbour has a weight of 0, or is the pixel itself, so what an infinity gives there is open."""
    near_infinity = functional.max_pool2d(x.value.isfinite().logical_not().double(), 3, 1, 1)
    result = bounds.summed(lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"), x, 8)
    undecided = functional.interpolate(near_infinity, scale_factor=2) > 0
    return Bounded(result.value, result.error.masked_fill(undecided, math.inf))
