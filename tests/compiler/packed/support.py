"""Quantized weights in NumPy, and what the passes make of a model that has some."""

import math

import numpy as np

from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.exprs import array_in, is_constant
from tcsched._compiler.graph.rewrite import expressions_in
from tcsched._compiler.partition.sites import find_sites
from tcsched._compiler.passes import prepare
from tests.compiler.passes.models import A100


def fields(bits, *shape, signed=False, seed=0):
    lowest = -(2 ** (bits - 1)) * signed
    return np.random.default_rng([seed, *shape]).integers(lowest, lowest + 2**bits, shape)


def scales(*shape, dtype="float16", seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.01, 0.03, shape).astype(dtype)


def in_words(values, bits, dtype="uint8"):
    """Along the last axis, the low bits first, and padded to whole words."""
    count = 8 * np.dtype(dtype).itemsize // bits
    padded = np.pad(values % 2**bits, [*[(0, 0)] * (values.ndim - 1), (0, -values.shape[-1] % count)])
    return (padded.reshape(*values.shape[:-1], -1, count) << bits * np.arange(count)).sum(-1).astype(dtype)


def spread(by_block, block, length, axis=1):
    return np.repeat(by_block, block, axis).take(range(length), axis)


def prepared(model, **options):
    return prepare(load_model(model, **options))


def sites_of(mod):
    """Each one's spec, or why it stays in the fallback."""
    return [site.declined or str(site.workloads[0]) for site in find_sites(mod, A100)[1]]


def constant_bytes(mod):
    """Equal constants count once, as in a library."""
    arrays = (array_in(each) for each in expressions_in(mod) if is_constant(each))
    return sum(len(content) for _, content in {(each.shape, each.tobytes()) for each in arrays})


def assert_never_widened(report, *shape):
    """The library has no room for the matrix in float16, and its one launch cannot have stored it for another."""
    assert report["memory"]["weights"] < 1.5 * math.prod(shape)
    assert report["launches"] == 1
