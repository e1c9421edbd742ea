"""Attention through tune, the log, verify, explain, bench, a pack and a C export."""

import json
import sys

import pytest

import tcsched
from tcsched._tools.cli.main import main
from tcsched._workloads.samples import sample_inputs
from tcsched.emulator._driver import call_on_mock_driver, run_on_mock_driver
from tests.kernels.attention.support import assert_close, attend_as
from tests.search.log.records import lines
from tests.tools.export.test_functions import child_calls_packed, child_calls_plainly, compile_library

SHAPE = "attention:b=1,heads=4,seq_q=2,seq_kv=150,head_dim=16,kv_heads=2"
SPEC = f"{SHAPE},scale=0.3,window=140,soft_cap=5,mask=bool,mask_axes=k,lengths=1,starts=1,dynamic=b+seq_q+seq_kv"
SPACE = 'template = "flash"\n[space]\nblock_m = [16]\nblock_n = [32]\nwarps = [1]\nstages = [2]\nsplit_k = [2, 3]\n'
TUNE = ["tune", SPEC, "--gpu", "a100", "--space", "space.toml", "--log", "log.jsonl", "--trials", "2"]


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "space.toml").write_text(SPACE)


def report(capsys, *args):
    capsys.readouterr()
    assert main([*args, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def assert_both_passed(log):
    records = lines(log)
    assert sorted((one["config"]["split_k"], one["status"]) for one in records) == [(2, "ok"), (3, "ok")]
    assert {one["workload"] for one in records} == {SPEC}


@pytest.mark.slow
def test_a_tuned_config_reaches_every_command_and_runs_from_c(capsys, tmp_path):
    assert main(TUNE) == 0
    assert_both_passed(tmp_path / "log.jsonl")
    kernel, options = tcsched.build(SPEC, log="log.jsonl"), (SPEC, "--gpu", "a100", "--log", "log.jsonl")
    assert kernel.config in [one["config"] for one in lines(tmp_path / "log.jsonl")]

    (explained,) = report(capsys, "explain", *options)["ops"]
    assert (explained["config"], explained["launches"]) == (kernel.config, 1)
    assert "float16 probabilities" in explained["notes"]
    (verified,) = report(capsys, "verify", *options)["ops"]
    assert (verified["config"], verified["passed"]) == (kernel.config, True)
    (timed,) = report(capsys, "bench", *options)["ops"]
    assert (timed["config"], timed["passed"]) == (kernel.config, True)
    assert timed["seconds"] > 0

    assert main(["export", *options, "-o", "c", "--name", "net"]) == 0
    sizes = {"b": 3, "seq_q": 5, "seq_kv": 333}, {"b": 60, "seq_q": 1, "seq_kv": 40}  # the second is too large to split
    jobs = [(kernel, sample_inputs(kernel.workload.at(**extents), exact=False), extents) for extents in sizes]
    outputs = call_on_mock_driver("a100", child_calls_plainly, compile_library(tmp_path / "c"), jobs)
    for output, (_, inputs, extents) in zip(outputs, jobs, strict=True):
        assert_close(output, *attend_as(kernel.workload.at(**extents), inputs))


@pytest.mark.full
def test_a_packed_function_reads_its_extents_from_a_merged_projection(tmp_path):
    shape = "b=2,heads=2,seq_q=40,seq_kv=40,head_dim=16,layout=BSHD,pitch=96,offset=0x32x64"
    spec = f"attention:{shape},scale=-0.5,causal=1,mask=bool,mask_axes=bk,dynamic=b+seq_q+seq_kv"
    assert main(["export", spec, "--gpu", "a100", "-o", "c", "--name", "net"]) == 0
    kernel, extents = tcsched.build(spec), {"b": 3, "seq_q": 21, "seq_kv": 21}
    workload = kernel.workload.at(**extents)
    merged, *_, mask = sample_inputs(workload, exact=False)
    inputs = [merged, merged, merged, mask]
    library = compile_library(tmp_path / "c")
    (output,) = call_on_mock_driver("a100", child_calls_packed, library, [(kernel, inputs, extents)])
    assert_close(output, *attend_as(workload, inputs))


@pytest.mark.full
def test_it_is_tuned_through_the_driver(tmp_path):
    done = run_on_mock_driver([sys.executable, "-m", "tcsched", *TUNE], "a100", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_both_passed(tmp_path / "log.jsonl")


@pytest.mark.full
def test_a_pack_checks_it(tmp_path):
    assert main(["pack", SPEC, "--gpu", "a100", "--space", "space.toml", "-o", "pack.pyz"]) == 0
    command = [sys.executable, "-I", "pack.pyz", "--time", "480", "--out", "results"]
    done = run_on_mock_driver(command, "a100", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_both_passed(tmp_path / "results" / "records.jsonl")


def test_explain_says_why_turing_is_declined(capsys):
    (declined,) = report(capsys, "explain", SPEC, "--gpu", "t4")["ops"]
    assert (declined["implementation"], "from sm_80" in declined["reason"]) == ("tvm", True)
