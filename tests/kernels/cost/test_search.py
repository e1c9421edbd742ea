"""The search, on made-up GPUs that disagree with the cost model in known ways."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest

from tcsched._cuda.gpus import GPUS
from tcsched._kernels.configs.rank import describe_kernels, estimate_seconds, rank
from tcsched._kernels.configs.space import legal_configs
from tcsched._kernels.cost.model import CostModel, shipped_model
from tcsched._search.log.record import config_key
from tcsched._search.tuner.search import Observation, Search
from tcsched._workloads.spec import as_workload

GPU = GPUS["a100"]
WORKLOAD, OTHER = as_workload("dense:m=2048,n=2048,k=1024"), as_workload("dense:m=1536,n=3072,k=768")


@functools.cache
def space(workload=WORKLOAD, gpu=GPU):
    return legal_configs(workload, gpu)


def run(search, measure, trials, batch=8):
    made = []
    while len(made) < trials and (configs := search.ask(batch)):
        for config in configs:
            made.append((config, measure(config)))
            search.tell(*made[-1])
    return made


def as_modelled(config):
    return estimate_seconds(WORKLOAD, GPU, config)


def test_starts_from_the_models_best():
    assert Search(WORKLOAD, GPU, space()).ask(4)[0] == space()[rank(WORKLOAD, GPU, space()).argmin()]


def test_a_seed_fixes_the_trials():
    first, again, other = (run(Search(WORKLOAD, GPU, space(), seed=seed), as_modelled, 16) for seed in (-1, -1, 2))
    assert first == again != other


@pytest.mark.parametrize("result", [1e-5, None, 0.0, math.nan, math.inf])
def test_proposes_every_config_once_whatever_it_is_told(result):
    configs = space()[::60]
    search = Search(WORKLOAD, GPU, configs + configs[:3])
    made = run(search, lambda config: result, 10_000)
    assert sorted(config_key(config) for config, _ in made) == sorted(map(config_key, configs))
    assert (search.remaining, search.ask(5)) == (0, [])


def test_asking_again_before_telling_gives_other_configs():
    search = Search(WORKLOAD, GPU, space())
    assert len({config_key(config) for _ in range(3) for config in search.ask(120)}) == 360


@pytest.mark.parametrize("size", [0, 1])
def test_a_space_may_be_tiny(size):
    assert Search(WORKLOAD, GPU, space()[:size]).ask(8) == space()[:size]


def test_resumes_without_repeating_a_trial():
    configs = space()[::60]
    history = [Observation(WORKLOAD, dict(reversed(config.items())), 1e-4) for config in configs[2:]]
    assert sorted(map(config_key, Search(WORKLOAD, GPU, configs, history=history).ask(8))) == sorted(
        map(config_key, configs[:2])
    )


def test_history_may_hold_other_operators_and_unknown_configs():
    conv = as_workload("conv2d:n=1,h=14,w=14,ci=64,co=64,kernel=3")
    history = [
        Observation(conv, space(conv)[0], None),
        Observation(WORKLOAD, {"template": "mine", "unroll": 4}, 1e-4),
        Observation(WORKLOAD, {**space()[0], "stages": 7}, 1e-4),
        Observation(OTHER, {"template": "mma", "block_m": 64}, 1e-4),
    ]
    assert len(Search(WORKLOAD, GPU, space(), history=history).ask(8)) == 8


def test_tries_every_template_early():
    gpu = GPUS["h100"]
    assert {config["template"] for config in Search(WORKLOAD, gpu, space(gpu=gpu)).ask(8)} == {"wmma", "mma", "wgmma"}


def test_moves_to_a_template_that_the_model_underrates():
    made = run(Search(WORKLOAD, GPU, space()), lambda c: as_modelled(c) * (2 if c["template"] == "mma" else 1), 24)
    assert sum(config["template"] == "wmma" for config, _ in made[16:]) >= 7


@pytest.mark.slow
def test_finds_a_fast_config_though_all_the_models_favourites_fail():
    favourites = [space()[index] for index in rank(WORKLOAD, GPU, space()).argsort()[:32]]
    smallest = min(config["block_m"] * config["block_n"] for config in favourites)

    def fails(config):
        return config["block_m"] * config["block_n"] >= smallest

    def best_found(seed):
        search = Search(WORKLOAD, GPU, space(), seed=seed)
        made = run(search, lambda config: None if fails(config) else as_modelled(config), 32)
        return min(seconds or math.inf for _, seconds in made)

    best = rank(WORKLOAD, GPU, [config for config in space() if not fails(config)]).min()
    # About two seeds in three get this close, so a single seed would pass or fail by chance.
    assert np.median([best_found(seed) for seed in range(15)]) < 1.1 * best


def test_learns_from_other_workloads():
    favourite = Search(WORKLOAD, GPU, space()).ask(1)[0]["block_k"]
    history = [
        Observation(OTHER, config, estimate_seconds(OTHER, GPU, config) * (2 if config["block_k"] == favourite else 1))
        for config in space(OTHER)[::11]
    ]
    assert Search(WORKLOAD, GPU, space(), history=history).ask(1)[0]["block_k"] != favourite


@pytest.mark.parametrize("seed", range(3))
def test_finds_the_best_where_the_models_own_order_does_not(seed):
    parameters = replace(shipped_model().parameters, barrier_cycles=900, block_start_cycles=9000)
    seconds = CostModel(parameters).simulate(describe_kernels(WORKLOAD, GPU, space()), GPU).seconds
    seconds *= [
        1.4 if config["warps_m"] * config["warps_n"] != 16 and config["stages"] > 2 else 1 for config in space()
    ]
    seconds *= np.random.default_rng(seed).lognormal(0, 0.01, len(seconds))
    true = dict(zip(map(config_key, space()), seconds, strict=True))

    made = run(Search(WORKLOAD, GPU, space(), seed=seed), lambda config: true[config_key(config)], 32)
    assert seconds[rank(WORKLOAD, GPU, space()).argsort()[:32]].min() > 1.1 * seconds.min()
    assert min(seconds for _, seconds in made) < 1.05 * seconds.min()
