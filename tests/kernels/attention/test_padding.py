"""Tiles of keys that a padding mask hides are skipped, and only where no value changes."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import tcsched
from tcsched._runtime.emulated import emulate
from tests.emulator.mutants import mutants
from tests.emulator.test_mutations import verdict
from tests.kernels.attention.support import assert_close, attend, config, normal

QUERIES, KEYS, WIDTH, TILE = 20, 150, 24, 16
TILES = 10
HIDING = [("bool", False), ("float16", -np.inf), ("float16", -65504), ("float32", -10000), ("float32", -3.4028234e38)]
each_mask = pytest.mark.parametrize(("dtype", "fill"), HIDING)
# One for each kind of pipeline.
STAGES = {"bool": 1, "float16": 2, "float32": 3}


@functools.cache
def kernel_of(dtype, keys="", split=1):
    spec = f"attention:b=1,heads=1,seq_q={QUERIES},seq_kv={KEYS},head_dim={WIDTH},mask={dtype},mask_axes=bk{keys}"
    return tcsched.build(spec + ",dynamic=seq_kv", "a100", config(32, TILE, 2, STAGES[dtype], split))


def operands(keys=KEYS):
    return [normal(1, 1, length, WIDTH, seed=seed) for seed, length in enumerate((QUERIES, keys, keys))]


def mask_of(dtype, fill, *visible, keys=KEYS):
    mask = np.full((1, 1, 1, keys), fill, dtype)
    for first, end in visible:
        mask[..., first:end] = dtype == "bool"
    return mask


def tiles_taken(kernel, *inputs, **keys):
    """Having compared the output with that of the two matmuls."""
    emulation = emulate(kernel, inputs)
    with np.errstate(invalid="ignore", over="ignore"):
        expected, magnitude = attend(*inputs, **keys)
        assert_close(emulation.output, expected, magnitude)
    return emulation.runs[0].counters.macs / (32 * TILE * 2 * WIDTH)


@each_mask
@pytest.mark.parametrize(
    ("visible", "tiles"),
    [
        ([(0, KEYS)], TILES),
        ([(0, 17)], 2),
        ([(100, KEYS)], 4),
        ([(149, KEYS)], 1),
        ([(3, 4), (47, 49), (112, 128)], 4),
    ],
    ids=["nothing", "right", "left", "all but the last", "holes"],
)
def test_only_tiles_with_a_visible_key_are_multiplied(dtype, fill, visible, tiles):
    assert tiles_taken(kernel_of(dtype), *operands(), mask_of(dtype, fill, *visible)) == tiles


@each_mask
def test_a_finite_mask_that_hides_everything_hides_nothing(dtype, fill):
    q, k, v = operands()
    is_finite = dtype != "bool" and np.isfinite(fill)
    # A sum with the mask would round any other score coarsely.
    assert tiles_taken(kernel_of(dtype), 0 * q, k, v, mask_of(dtype, fill)) == TILES * is_finite


@each_mask
@pytest.mark.parametrize("garbage", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("key", "column"), [(32, 0), (97, 13), (KEYS - 1, WIDTH - 1)])
def test_a_hidden_key_or_value_that_is_not_finite_counts_as_in_the_matmuls(dtype, fill, garbage, key, column):
    mask = mask_of(dtype, fill, (0, 20), (50, 60))
    q, k, v = operands()
    v[0, 0, key, column] = garbage
    assert tiles_taken(kernel_of(dtype), q, k, v, mask) == TILES
    q, k, v = operands()
    k[0, 0, key, column] = garbage
    assert tiles_taken(kernel_of(dtype), q, k, v, mask) == (3 if dtype == "bool" else TILES)


@pytest.mark.parametrize(("dtype", "fill"), [("float16", -65504), ("float32", -10000)])
@pytest.mark.parametrize("cause", ["high hidden score", "low visible scores"])
def test_scores_can_outweigh_a_finite_mask(dtype, fill, cause):
    q, k, v = operands()
    q[0, 0, -1] = 256
    if cause == "high hidden score":
        q[0, 0, :-1], k[0, 0, 140] = 0, 256
    else:
        q[0, 0, :-1], k[0, 0, :20], k[0, 0, 20:], k[0, 0, 140] = 0, -256, 0, 1
    mask = mask_of(dtype, fill, (0, 20))
    np.testing.assert_allclose(attend(q, k, v, mask)[0][0, 0, -1], v[0, 0, 140])
    assert tiles_taken(kernel_of(dtype), q, k, v, mask) == TILES


def test_an_infinite_query_meets_the_hidden_keys_too():
    q, k, v = operands()
    q[0, 0, 5, 0], k[0, 0, :32, 0] = np.inf, -1  # its visible scores are −∞, so only the hidden ones make it NaN
    assert tiles_taken(kernel_of("float16"), q, k, v, mask_of("float16", -np.inf, (0, 20))) == TILES


@pytest.mark.parametrize(("keys", "tiles"), [(1, 1), (512, 2), (513, 3), (1024, 4), (1100, 5)])
def test_more_than_32_tiles_are_skipped_in_groups(keys, tiles):
    mask = mask_of("bool", False, (0, 1), (keys - 1, keys), keys=keys)
    assert tiles_taken(kernel_of("bool"), *operands(keys), mask) == tiles


@pytest.mark.parametrize(("fill", "tiles"), [(-np.inf, 2), (-10000, 8)])
def test_a_split_that_sees_no_key_cannot_rule_out_a_finite_mask(fill, tiles):
    assert tiles_taken(kernel_of("float32", split=3), *operands(), mask_of("float32", fill, (0, 20))) == tiles


def test_padding_is_skipped_within_a_window():
    kernel, mask = kernel_of("bool", ",causal=bottom_right,window=70"), mask_of("bool", False, (0, 20), (100, KEYS))
    assert tiles_taken(kernel, *operands(), mask, causal="bottom_right", window=70) == 4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "float16"])
def test_each_barrier_wait_and_bound_is_needed_for_some_mask(dtype):
    kernel, cases = kernel_of(dtype), []
    for keys, visible in ((KEYS - 2, [(40, 70), (100, KEYS)]), (KEYS - 1, [(0, 64), (100, KEYS)]), (KEYS, [(0, 20)])):
        inputs = [*operands(keys), mask_of(dtype, 0 if dtype == "bool" else -10000, *visible, keys=keys)]
        cases.append((inputs, emulate(kernel, inputs)))
    inputs = [each.copy() for each in inputs]
    inputs[2][0, 0, 90, 0] = np.nan
    disputed = [(inputs, emulate(kernel, inputs))]

    def verdicts(mutant):
        is_vote = mutant.kind.startswith("bar.red")
        if is_vote:  # each thread decides for itself
            mutant = replace(mutant, replacement="mov.pred agreed, p1;")
        for inputs, original in disputed if is_vote else cases:
            yield verdict(lambda ptx, x=inputs: emulate(replace(kernel, ptx=ptx), x, threads=1), mutant, original) or ""

    missed = [each for each in mutants(kernel.ptx) if not any(found.startswith("caught") for found in verdicts(each))]
    assert "\n".join(str(mutant) for mutant in missed if not all(verdicts(mutant))) == ""
    assert len(missed) < len(mutants(kernel.ptx)) / 2
