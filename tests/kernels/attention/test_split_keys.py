"""Split keys in one launch: a tile's last block merges the parts."""

import itertools

import pytest

import tcsched
from tcsched._kernels.templates.attention.split_keys import last_block_merge
from tcsched._kernels.templates.flash.plan import Plan
from tcsched._workloads.spec import as_workload
from tests.kernels.attention.support import assert_right, config, random_pair


def pair_in_one_launch(seed):
    def has_one_launch(spec, _gpu, knobs):
        return knobs["template"] == "flash" and last_block_merge(
            plan := Plan.of(as_workload(spec), knobs), plan.threads
        )

    pairs = map(random_pair, itertools.count(2000 * (seed + 1) + 1, 2))
    return next(pair for pair in pairs if has_one_launch(*pair))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed < 3 else pytest.mark.full) for seed in range(12)]
)
def test_random_pairs_are_right_in_one_launch(seed):
    kernel = tcsched.build(*pair_in_one_launch(seed))
    (launch,) = kernel.launches
    assert launch.uses_counters
    assert_right(kernel, seed)


@pytest.mark.slow
def test_many_parts_take_a_second_launch():
    kernel = tcsched.build("attention:b=1,heads=2,seq_q=3,seq_kv=200,head_dim=32", "h100", config(16, 16, 1, 2, 11))
    assert (len(kernel.launches), kernel.program.counters) == (2, 0)
    assert_right(kernel)
