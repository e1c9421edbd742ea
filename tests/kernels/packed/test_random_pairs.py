"""Seeded pairs of packed workload and config, against NumPy."""

import pytest

import tcsched
from tests.kernels.packed.support import random_pair
from tests.kernels.support import sampled
from tests.kernels.test_rotary import assert_right


@pytest.mark.parametrize("seed", sampled(4, 10, 320))
def test_a_random_pair_matches_numpy(seed):
    kernel = tcsched.build(*random_pair(seed))
    assert_right(kernel)
    for rows in (1, kernel.workload.m + 1 + seed % 60) if kernel.workload.dynamic else ():
        assert_right(kernel, m=rows)
    assert seed % 2 or kernel.resources.defect is None
