"""What a TARGET can be."""

import pytest

from tcsched._base.errors import IllegalWorkload, Refused
from tcsched._cuda.gpus import GPUS
from tcsched._tools.targets import ModelOptions, work_of, workloads_of
from tcsched._workloads.suites import SUITES

A100 = GPUS["a100"]


def macs(target):
    return sum(workload.macs * count for workload, count in workloads_of(target, A100))


@pytest.mark.parametrize("gpu", GPUS.values(), ids=str)
def test_every_suite_is_legal_on_every_gpu(gpu):
    assert all(workloads_of(name, gpu) for name in SUITES)


def test_suites_add_up_to_their_networks():
    assert sum(count for _, count in workloads_of("resnet50", A100)) == 53 + 1
    assert macs("resnet50") == 4_089_184_256  # torchvision gives 4.09 G
    assert macs("resnet50-batch32") == 32 * macs("resnet50")
    assert macs("bert") == 8 * 128 * 12 * (12 * 768**2 + 2 * 128 * 768)
    embedding, norms = 128256 * 4096, 65 * 4096
    assert macs("llm-decode") == (1 + 16) * (8_030_261_248 - embedding - norms)  # Llama 3 8B's parameters


def test_equal_workloads_merge_across_targets(tmp_path):
    path = tmp_path / "layers.csv"
    path.write_text("m,n,k,count\n8,8,8,2\n16,8,8,1\n")
    found = workloads_of(["DENSE: k=8, n=8, m=8, dtype=fp16", path, str(path)], A100)
    assert [(str(workload), count) for workload, count in found] == [
        ("dense:m=8,n=8,k=8", 5),
        ("dense:m=16,n=8,k=8", 2),
    ]


def test_an_operator_names_its_part_of_the_suites():
    assert {workload.op for workload, _ in workloads_of("batch_matmul", A100)} == {"batch_matmul"}


def test_a_file_wins_over_a_suite_but_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bert").mkdir()
    (tmp_path / "squares").write_text("dense:m=8,n=8,k=8")
    assert (len(workloads_of("bert", A100)), len(workloads_of("squares", A100))) == (6, 1)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("resnet-50", "Did you mean 'resnet50'"),
        ("layers.csv", "cannot read layers.csv: No such file"),
        ("dense:m=8,n=8", "missing: k"),
        ("dense:m=8,n=8,k=" + "9" * 300, "needs a whole number"),
        ([], "no target"),
    ],
)
def test_a_bad_target_is_named(target, message):
    with pytest.raises(Refused, match=message):
        workloads_of(target, A100)


def test_an_illegal_spec_is_refused_and_cast_does_not_narrow_it():
    spec = "dense:m=8,n=8,k=8,dtype=float32"
    with pytest.raises(IllegalWorkload, match="float32 × float32"):
        work_of(spec, A100)
    with pytest.raises(Refused, match="apply to models"):
        workloads_of(spec, A100, ModelOptions(cast="float16"))
