"""`tcsched export`, and a C program that links what it writes."""

import json
import subprocess
from pathlib import Path

import pytest

import tcsched
from tcsched._kernels.templates.registry import template_named
from tcsched._search.log.record import Record
from tcsched._tools.cli.main import main
from tcsched._tools.export.source import function_name
from tcsched._workloads.spec import as_workload
from tcsched.emulator._driver import mock_driver_environment
from tcsched.emulator._driver.environment import FOLDER
from tests.runtime.kernels import kernel_of

SPEC = "dense:m=40,n=24,k=64,dtype=int8"


def export(folder, *arguments, gpu="a100"):
    return main(["export", *arguments, "--gpu", gpu, "-o", str(folder)])


def built_program(folder, *options):
    assert export(folder / "new" / "kernels", SPEC, *options) == 0
    sources = [Path(__file__).with_name("dense_program.c"), "new/kernels/tcsched.c"]
    linking = [f"-L{FOLDER}", "-l:libcuda.so.1", "-ldl", "-pthread"]
    subprocess.run(["cc", *sources, "-Inew/kernels", *linking, "-o", "program"], cwd=folder, check=True)
    return folder / "program"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return built_program(tmp_path_factory.mktemp("program"), "--cuda", "13")


@pytest.mark.parametrize(
    ("gpu", "driver_version", "printed"),
    [
        ("a100", 13000, "960 of 960 right"),
        ("rtx4090", 13000, "960 of 960 right"),
        ("t4", 13000, "built for another arch"),
        ("h100", 13000, "built for another arch"),
        ("a100", 12020, "no CUDA 13 driver (580 or later) was found; for an older one, export with --cuda 12"),
    ],
)
def test_a_c_program_gets_the_right_result_or_a_reason(program, gpu, driver_version, printed):
    environment = mock_driver_environment(gpu, driver_version=driver_version)
    done = subprocess.run([program], env=environment, capture_output=True, text=True)
    assert printed in done.stdout
    assert done.returncode == (0 if "right" in printed else 1)


def test_a_cuda_12_export_runs_on_driver_535_and_on_later_ones(tmp_path):
    program = built_program(tmp_path, "--cuda", "12")
    for driver_version, printed in [(12020, "960 of 960 right"), (13000, "960 of 960 right"), (11080, "no CUDA 12")]:
        environment = mock_driver_environment("a100", driver_version=driver_version)
        assert printed in subprocess.run([program], env=environment, capture_output=True, text=True).stdout


def test_the_logged_config_is_exported(tmp_path, capsys):
    kernel = kernel_of("workspace")
    assert kernel.config != tcsched.build(str(kernel.workload), "a100").config
    version = template_named("mma").version
    record = Record(str(kernel.workload), "a100", "sm_80", kernel.config, version, None, "measured", "ok", 1e-6)
    (tmp_path / "log.jsonl").write_text(record.to_line() + "\n")
    assert export(tmp_path, str(kernel.workload), "--log", str(tmp_path / "log.jsonl"), "--name", "net", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    (entry,) = report["kernels"]
    assert (entry["config"], entry["origin"], report["hits"]) == (kernel.config, "measured", 1)
    assert entry["function"] == "net_dense_m70_n64_k256_epilogue_bias_relu"
    assert f"{entry['function']}_workspace_bytes ((size_t){kernel.workspace_bytes})" in (tmp_path / "net.h").read_text()
    assert kernel.launches[0].name in (tmp_path / "net.c").read_text()


def test_an_export_repeats_exactly_and_replaces_only_its_own_files(tmp_path, capsys):
    assert export(tmp_path, SPEC) == 0
    first = (tmp_path / "tcsched.c").read_bytes()
    assert export(tmp_path, SPEC, SPEC) == 0
    assert (tmp_path / "tcsched.c").read_bytes() == first
    (tmp_path / "main.c").write_text("int main() {}")
    assert export(tmp_path, SPEC, "--name", "main") == 2
    assert "tcsched did not write it" in capsys.readouterr().err
    assert (tmp_path / "main.c").read_text() == "int main() {}"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["main.c", "tcsched.c", "tcsched.h"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["dense:m=16,n=16,k=16,dtype=float32"], "float32 × float32"),
        ([SPEC, "--name", "my-net"], "cannot start a C function's name"),
        ([SPEC, "--name", "../up"], "cannot start a C function's name"),
        ([SPEC, "--cast", "float16"], "apply to models"),
        ([SPEC, "--log", "missing.jsonl"], "missing.jsonl"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, capsys, arguments, words):
    assert export(tmp_path / "out", *arguments) == 2
    assert words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_near_specs_get_different_c_names():
    steps = ["clip(-1,2)", "clip(1,2)", "clip(1.5,2)", "clip(1,5.2)", "clip(-1e-07,2)", "clip(-1e+20,2)", "bias+relu"]
    names = {function_name("k", as_workload(f"dense:m=1,n=1,k=1,epilogue={step}")) for step in steps}
    assert len(names) == len(steps) and all(name.isidentifier() and name.isascii() for name in names)
