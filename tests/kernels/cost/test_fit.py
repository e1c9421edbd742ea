"""The scripts that fit and score the model."""

import itertools

import numpy as np
import pytest

from benchmarks.cost.data import log_sweeps
from benchmarks.cost.fit import fit
from benchmarks.cost.regret import regret
from tcsched._cuda.gpus import GPUS
from tcsched._kernels.configs.space import legal_configs
from tcsched._kernels.cost.model import CostModel
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._search.log.record import Record
from tcsched._workloads.spec import as_workload
from tests.kernels.cost import toy_gpu

GPU = GPUS["a10"]


def toy_records(m, n, k, step):
    spec = f"dense:m={m},n={n},k={k}"
    configs = [
        each for each in legal_configs(as_workload(spec), GPU) if (each["template"], each["split_k"]) == ("mma", 1)
    ]
    common = TEMPLATES["mma"].version, None, "measured", "ok"
    return [
        Record(spec, GPU.name, GPU.arch, config, *common, toy_gpu.dense_seconds(GPU, m, n, k, config))
        for config in configs[::step]
    ]


def sweeps_of(records, path):
    path.write_text("".join(record.to_line() + "\n" for record in records))
    return log_sweeps(path)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """To shapes that are bound by tensor cores, by the launch and by DRAM."""
    shapes = (2048, 2048, 2048), (128, 128, 128), (16, 8192, 2048)
    records = [record for shape in shapes for record in toy_records(*shape, 7)]
    return CostModel.from_json(fit(sweeps_of(records, tmp_path_factory.mktemp("fit") / "log.jsonl"), []).to_json())


def test_a_fit_finds_another_simulators_launch_time_and_bandwidth(fitted):
    """Its tensor share is not found: the fit follows the bulk of the configs, and tensor cores bound only a few."""
    found = fitted.gpu_parameters(GPU)
    assert found.launch_seconds == pytest.approx(toy_gpu.LAUNCH_SECONDS, rel=0.2)
    assert found.dram_share == pytest.approx(toy_gpu.DRAM_SHARE, rel=0.2)


@pytest.mark.parametrize("shape", [(512, 768, 3072), (4096, 1024, 512), (64, 256, 256), (32, 4096, 4096)], ids=str)
def test_a_fit_predicts_that_simulators_times_for_another_shape(fitted, tmp_path, shape):
    (unseen,) = sweeps_of(toy_records(*shape, 7), tmp_path / "log.jsonl")
    before, after = (model.simulate(unseen.kernels, GPU).seconds for model in (CostModel(), fitted))
    error_before, error_after = (np.abs(np.log(each / unseen.seconds)).mean() for each in (before, after))
    assert error_after < min(0.15, error_before / 2)
    assert regret(after, unseen.seconds, 1) < 0.1


def test_only_current_measurements_are_fitted_to(tmp_path):
    good, *others = toy_records(512, 512, 512, 10)
    changes = (
        {"origin": "estimated"},
        {"status": "wrong", "seconds": None},
        {"template_version": 999},
        {"config": {**good.config, "block_m": 96}},
        {"config": {"template": "mine"}},
    )
    spoilt = [record._replace(**change) for record, change in zip(others[: len(changes)], changes, strict=True)]
    (sweep,) = sweeps_of([good, *spoilt], tmp_path / "log.jsonl")
    assert sweep.seconds.tolist() == [good.seconds]


@pytest.mark.parametrize("choices", [1, 2, 3, 9])
def test_regret_is_the_mean_over_every_way_to_break_ties(choices):
    scores, seconds = np.array([1, 2, 2, 2, 3.0]), np.array([5, 9, 4, 3, 2.0])
    orders = (sorted(order, key=scores.__getitem__) for order in itertools.permutations(range(5)))
    expected = np.mean([seconds[order[:choices]].min() / 2 - 1 for order in orders])
    assert regret(scores, seconds, choices) == pytest.approx(expected)
