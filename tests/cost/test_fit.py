"""The scripts that fit and score the model."""

import itertools

import numpy as np
import pytest

from benchmarks.cost.data import log_sweeps
from benchmarks.cost.fit import fit
from benchmarks.cost.regret import regret
from tcsched._configs.rank import describe_kernels
from tcsched._configs.space import legal_configs
from tcsched._cost.model import CostModel
from tcsched._cost.parameters import GpuParameters, Parameters
from tcsched._gpus import GPUS
from tcsched._log.record import Record
from tcsched._templates.registry import TEMPLATES
from tcsched._workloads.spec import as_workload

GPU = GPUS["a10"]
MADE_UP = CostModel(Parameters(barrier_cycles=150), {"a10": GpuParameters(l2_bytes_per_cycle=10, launch_seconds=4e-6)})


def made_up_records(spec, step):
    workload = as_workload(spec)
    configs = legal_configs(workload, GPU)[::step]
    times = MADE_UP.simulate(describe_kernels(workload, GPU, configs), GPU).seconds
    return [
        Record(spec, GPU.name, GPU.arch, config, TEMPLATES[config["template"]].version, None, "measured", "ok", seconds)
        for config, seconds in zip(configs, times.tolist(), strict=True)
    ]


def sweeps_of(records, path):
    path.write_text("".join(record.to_line() + "\n" for record in records))
    return log_sweeps(path)


def test_a_fit_to_a_log_predicts_another_shape(tmp_path):
    specs = ("dense:m=2048,n=2048,k=2048", "dense:m=128,n=384,k=384", "dense:m=16,n=4096,k=4096")
    model = fit(sweeps_of([record for spec in specs for record in made_up_records(spec, 9)], tmp_path / "a.jsonl"), [])
    (unseen,) = sweeps_of(made_up_records("dense:m=512,n=768,k=3072", 9), tmp_path / "b.jsonl")

    def error(model):
        return np.abs(np.log(model.simulate(unseen.kernels, GPU).seconds / unseen.seconds)).mean()

    assert error(CostModel()) > 0.25
    assert error(CostModel.from_json(model.to_json())) < 0.08


def test_only_current_measurements_are_fitted_to(tmp_path):
    good, *others = made_up_records("dense:m=512,n=512,k=512", 50)
    changes = (
        {"origin": "estimated"},
        {"status": "wrong", "seconds": None},
        {"template_version": 999},
        {"config": {**good.config, "block_m": 96}},
        {"config": {"template": "mine"}},
    )
    spoilt = [record._replace(**change) for record, change in zip(others, changes, strict=False)]
    (sweep,) = sweeps_of([good, *spoilt], tmp_path / "log.jsonl")
    assert sweep.seconds.tolist() == [good.seconds]


@pytest.mark.parametrize("choices", [1, 2, 3, 9])
def test_regret_is_the_mean_over_every_way_to_break_ties(choices):
    scores, seconds = np.array([1, 2, 2, 2, 3.0]), np.array([5, 9, 4, 3, 2.0])
    orders = (sorted(order, key=scores.__getitem__) for order in itertools.permutations(range(5)))
    expected = np.mean([seconds[order[:choices]].min() / 2 - 1 for order in orders])
    assert regret(scores, seconds, choices) == pytest.approx(expected)
