"""Seeded shapes, layouts, masks and configs, against float64."""

import pytest

import tcsched
from tests.kernels.attention.support import assert_right, random_pair

QUICK, FULL = 8, 320


@pytest.mark.parametrize("seed", [pytest.param(i, marks=[pytest.mark.full] * (i >= QUICK)) for i in range(FULL)])
def test_a_random_pair_matches_numpy(seed):
    assert_right(tcsched.build(*random_pair(seed)), seed)
