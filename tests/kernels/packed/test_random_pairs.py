"""Seeded pairs of packed workload and config, against NumPy."""

import pytest

import tcsched
from tests.kernels.packed.support import random_pair, random_pair_that_widens_first
from tests.kernels.support import sampled
from tests.kernels.test_rotary import assert_right


@pytest.mark.parametrize("seed", sampled(4, 10, 320))
def test_a_random_pair_matches_numpy(seed):
    kernel = tcsched.build(*random_pair(seed))
    assert_right(kernel)
    for rows in (1, kernel.workload.m + 1 + seed % 60) if kernel.workload.dynamic else ():
        assert_right(kernel, m=rows)
    assert seed % 2 or kernel.resources.defect is None


@pytest.mark.parametrize("seed", sampled(1, 4, 40))
def test_a_random_pair_that_widens_first_matches_numpy(seed):
    kernel = tcsched.build(*random_pair_that_widens_first(seed))
    assert [launch.is_prologue for launch in kernel.launches[:2]] == [True, False]
    assert_right(kernel)
    for rows in (1, kernel.workload.m + 1 + seed) if kernel.workload.dynamic else ():
        assert_right(kernel, m=rows)
    assert kernel.resources.defect is None
