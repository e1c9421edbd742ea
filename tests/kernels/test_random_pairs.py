"""Seeded shapes, dtypes, epilogues and configs, for every template."""

import random

import pytest

import tcsched
from tests.kernels.support import GPUS, assert_right, random_pair

# How many pairs `make test` runs, and how many `make test-full` does.
PAIRS = {"wmma": (16, 150), "mma": (40, 500), "wgmma": (20, 200), "tcgen05": (12, 240)}
SMALL = "dense:m=40,n=48,k=136"


def quick_then_full(counts):
    return [
        pytest.param(template, index, marks=[pytest.mark.full] * (index >= quick))
        for template, (quick, full) in counts.items()
        for index in range(full)
    ]


def shuffled_space(template):
    configs = [config for config in tcsched.space(SMALL, GPUS[template][0]) if config["template"] == template]
    return random.Random(0).sample(configs, len(configs))


SPACES = {template: shuffled_space(template) for template in GPUS}


@pytest.mark.parametrize(("template", "seed"), quick_then_full(PAIRS))
def test_a_random_pair_matches_numpy(template, seed):
    assert_right(tcsched.build(*random_pair(template, seed)))


@pytest.mark.parametrize(("template", "index"), quick_then_full({name: (5, len(SPACES[name])) for name in SPACES}))
def test_every_offered_config_compiles_and_is_right(template, index):
    assert_right(tcsched.build(SMALL, GPUS[template][0], SPACES[template][index]))
