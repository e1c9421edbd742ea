"""Dense with packed weights through tune, the log, verify, explain, bench, a pack and a C export."""

import sys

import pytest

import tcsched
from tcsched._tools.cli.main import main
from tcsched._workloads.samples import mismatch, sample_inputs
from tcsched.emulator._driver import call_on_mock_driver, run_on_mock_driver
from tests.kernels.attention.test_commands import report
from tests.search.log.records import lines
from tests.tools.export.test_functions import child_calls_packed, child_calls_plainly, compile_library

SPEC = "dense:m=2,n=64,k=672,weight_dtype=uint4,block=32,zero_point=packed,epilogue=bias,dynamic=m"
SPACE = """template = "mma_packed"
[space]
block_m = [16]
block_n = [64]
block_k = [64]
warps_n = [2]
stages = [2]
split_k = [2, 3]
"""
OPTIONS = SPEC, "--gpu", "h100"


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "space.toml").write_text(SPACE)


def assert_both_passed(log):
    found = sorted((one["workload"], one["config"]["split_k"], one["status"]) for one in lines(log))
    assert found == [(SPEC, 2, "ok"), (SPEC, 3, "ok")]


@pytest.mark.full
def test_a_tuned_config_reaches_every_command_and_runs_from_c(capsys, tmp_path):
    options = *OPTIONS, "--log", "log.jsonl"
    assert main(["tune", *options, "--space", "space.toml", "--trials", "2"]) == 0
    assert_both_passed(tmp_path / "log.jsonl")
    kernel = tcsched.build(SPEC, "h100", log="log.jsonl")
    assert kernel.config in [one["config"] for one in lines(tmp_path / "log.jsonl")]

    (explained,) = report(capsys, "explain", *options)["ops"]
    assert (explained["config"], explained["launches"]) == (kernel.config, 1)
    for command in ("verify", "bench"):
        (checked,) = report(capsys, command, *options)["ops"]
        assert (checked["config"], checked["passed"]) == (kernel.config, True)

    assert main(["export", *options, "-o", "c", "--name", "net"]) == 0
    library = compile_library(tmp_path / "c")
    sizes = {"m": 3}, {"m": 1100}  # the second is too large to split
    jobs = [(kernel, sample_inputs(kernel.workload.at(**extents), exact=False), extents) for extents in sizes]
    for child in (child_calls_plainly, child_calls_packed):
        for output, (_, inputs, extents) in zip(call_on_mock_driver("h100", child, library, jobs), jobs, strict=True):
            assert mismatch(kernel.workload.at(**extents), inputs, output, exact=False) is None


@pytest.mark.full
def test_a_pack_checks_it(tmp_path):
    assert main(["pack", *OPTIONS, "--space", "space.toml", "-o", "pack.pyz"]) == 0
    command = [sys.executable, "-I", "pack.pyz", "--time", "480", "--out", "results"]
    done = run_on_mock_driver(command, "h100", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_both_passed(tmp_path / "results" / "records.jsonl")


@pytest.mark.full
def test_a_large_one_is_verified_by_sample(capsys):
    spec = "dense:m=1,n=128256,k=2048,weight_dtype=int4,block=128,zero_point=packed"
    (verified,) = report(capsys, "verify", spec, "--gpu", "a100")["ops"]
    assert (verified["passed"], verified["sampled"]) == (True, True)


@pytest.mark.full
def test_one_that_widens_first_is_verified_by_sample_and_runs_from_c(capsys, tmp_path):
    keys = "weight_dtype=uint4,block=32,zero_point=packed,norm=rms(1e-05),dynamic=m"
    (verified,) = report(capsys, "verify", f"dense:m=4096,n=4096,k=4096,{keys}", "--gpu", "h100")["ops"]
    assert (verified["config"]["template"], verified["passed"], verified["sampled"]) == ("wgmma", True, True)

    spec = f"dense:m=70,n=64,k=96,{keys}"
    with tcsched.strategy.pin("dense", "wgmma"):
        kernel = tcsched.build(spec, "h100")
        assert main(["export", spec, "--gpu", "h100", "-o", "c", "--name", "net"]) == 0
    inputs = sample_inputs(kernel.workload.at(m=9), exact=False)
    (output,) = call_on_mock_driver(
        "h100", child_calls_plainly, compile_library(tmp_path / "c"), [(kernel, inputs, {"m": 9})]
    )
    assert mismatch(kernel.workload.at(m=9), inputs, output, exact=False) is None
