"""The doctor's checks take both ways of adding a split reduction's parts."""

import pytest

import tcsched
from tcsched._cuda.gpus import GPUS
from tcsched._kernels.configs.rank import describe_kernels
from tcsched._tools.doctor.cases import kernel_cases
from tcsched._tools.doctor.model import call_and_compare, encoder_layer
from tcsched._workloads.spec import as_workload


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "template"), [("a100", "mma"), ("a100", "flash"), ("h100", "wgmma"), ("b200", "tcgen05")]
)
def test_a_template_is_checked_with_one_launch_and_with_two(gpu, template):
    split = [(spec, config) for _, spec, config in kernel_cases(GPUS[gpu]) if config.get("split_k", 1) > 1]
    traits = [describe_kernels(as_workload(spec), GPUS[gpu], [c]) for spec, c in split if c["template"] == template]
    assert {bool(each.reduction_rounds[0]) for each in traits} == {True, False}


@pytest.mark.slow
def test_the_model_has_overlapped_launches_and_counters(tmp_path):
    compiled = tcsched.compile(encoder_layer(dynamic=False), "h100", tmp_path / "model.so")
    assert all(word in compiled.path.read_bytes() for word in (b"griddepcontrol.wait", b"atom.acq_rel"))
    assert "matched" in call_and_compare(compiled.path, "emulator", dynamic=False)
