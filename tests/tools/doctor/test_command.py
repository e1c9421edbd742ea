"""`tcsched doctor` on the mock driver, sound and with the faults of faults.py."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tcsched
from tcsched._cuda.gpus import GPUS, describe_device, resolve_gpu
from tcsched._cuda.gpus.table import SM_LIMITS
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._tools.doctor.cases import kernel_cases
from tcsched.emulator._driver import mock_driver_environment

DOCTOR = [sys.executable, "-m", "tcsched", "doctor"]
_QUICK_ARCHS = (75, 90, 100)
_OTHER_ARCHS = sorted(set(SM_LIMITS) - set(_QUICK_ARCHS))
ONE_KERNEL = ["--check", "kernel on the GPU"]


@pytest.fixture
def environment(tmp_path):
    """Gives the variables of a machine with these faults, and with the mock driver if a GPU is named."""
    for folder in ("site", "tmp"):
        (tmp_path / folder).mkdir()
    shutil.copy(Path(__file__).with_name("faults.py"), tmp_path / "site" / "sitecustomize.py")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))

    def variables(gpu=None, faults="", **mock):
        machine = mock_driver_environment(gpu, **mock) if gpu else {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        places = {"TMPDIR": str(tmp_path / "tmp"), "HUNG_PIDS": str(tmp_path / "pid")}
        return {**machine, **places, "PYTHONPATH": path, "FAULTS": faults}

    return variables


def doctor(variables, *options):
    """The exit status, the report, and its findings by name."""
    child = subprocess.run([*DOCTOR, *options, "--json"], env=variables, capture_output=True, text=True)
    report = json.loads(child.stdout)
    assert "Traceback" not in child.stderr
    return child.returncode, report, {finding["name"]: finding for finding in report.get("findings", ())}


def outcomes(findings):
    return {name: finding["check"]["outcome"] for name, finding in findings.items() if finding["check"]}


@pytest.mark.parametrize("arch", [*_QUICK_ARCHS, *(pytest.param(n, marks=pytest.mark.full) for n in _OTHER_ARCHS)])
def test_the_cases_reach_every_template_that_a_gpu_has_with_each_dtype_and_split(arch):
    gpu = resolve_gpu(f"sm_{arch}")
    cases = kernel_cases(gpu)
    assert len({name for name, _, _ in cases}) == len(cases)
    grouped = "conv2d:n=1,h=8,w=8,ci=64,co=64,kernel=3x3,groups=8"
    specs = [f"{spec},dtype={dtype}" for spec in ("dense:m=64,n=64,k=4096", grouped) for dtype in ("float16", "int8")]
    specs += ["attention:b=1,heads=1,seq_q=1,seq_kv=4096,head_dim=64"] * (arch >= 80)

    def paths(spec, config):
        return {(config["template"], "int8" in spec), (config["template"], "split" * (config.get("split_k", 1) > 1))}

    possible = {path for spec in specs for config in tcsched.space(spec, gpu) for path in paths(spec, config)}
    assert possible <= {path for _, spec, config in cases for path in paths(spec, config)}


@pytest.mark.slow
def test_the_cases_leave_no_template_out_and_suit_the_smallest_gpu():
    gpus = GPUS["b200"], describe_device("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 90, 16), describe_device("Orin", 87, 4)
    configs = [config for gpu in gpus for _, _, config in kernel_cases(gpu)]
    assert {config["template"] for config in configs} == set(TEMPLATES)
    assert {config.get("tiles_in_flight") for config in configs} == {None, 1, 2}


def test_the_report_of_a_kernel_on_the_second_gpu(environment, tmp_path):
    variables = {**environment("a100", second_gpu="t4", exclusive_locks=tmp_path), "NVIDIA_API_KEY": "a secret"}
    status, report, findings = doctor(variables, "--device", "gpu:1", *ONE_KERNEL)
    assert (status, report["ok"], outcomes(findings)) == (0, True, {"kernel on the GPU (gpu:1)": "passed"})
    assert "known here as t4" in findings["GPU (gpu:1)"]["detail"]
    assert [(gpu["ordinal"], gpu["sms"]) for gpu in report["gpus"]] == [(1, 40)]
    libraries = {library["name"]: library for library in report["libraries"]}
    packages = {package["name"]: package["version"] for package in report["packages"]}
    assert packages["nvidia-cuda-nvrtc"].startswith(libraries["libnvrtc"]["version"] + ".")
    assert libraries["libcuda"]["version"] == report["driver"]["cuda"] == "13.0"
    assert libraries["libcuda"]["path"].startswith(report["environment"]["LD_LIBRARY_PATH"].split(os.pathsep)[0])
    assert "a secret" not in json.dumps(report)
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize(
    "gpu",
    [pytest.param("t4", marks=pytest.mark.slow), *(pytest.param(n, marks=pytest.mark.full) for n in ("h20", "thor"))],
)
def test_two_sound_gpus_in_exclusive_mode_pass_everything(gpu, environment, tmp_path):
    status, _, findings = doctor(environment(gpu, exclusive_locks=tmp_path), "--timeout", "600")
    everywhere = ["compiler and emulator", "model in the emulator", "dynamic model on the GPU"]
    on_each = [f"{what} on the GPU{which}" for what in ("kernel", "model") for which in ("", " (gpu:1)")]
    names = [*everywhere, *on_each, *(name for name, _, _ in kernel_cases(GPUS[gpu]))]
    assert (status, outcomes(findings)) == (0, dict.fromkeys(names, "passed"))
    assert findings["GPU"]["status"] == "ok"


@pytest.mark.slow
def test_each_way_to_fail_is_reported_and_the_rest_still_run(environment):
    expected = {
        "mma dense float16": "mismatch",
        "mma transposed float16": "timeout",
        "mma unaligned rows": "cuda_error",
        "mma run-time extents": "crash",
        "mma conv int8": "passed",
    }
    variables = environment("a100", "break_kernels", visible="0")
    status, report, findings = doctor(variables, "--timeout", "15", *(f"--check={name}" for name in expected))
    assert (status, report["ok"], outcomes(findings)) == (1, False, expected)
    wrong, hung, trapped, crashed, _ = (findings[name] for name in expected)
    assert "outputs" in wrong["detail"] and "CUDA_ERROR" in trapped["detail"] and "signal 11" in crashed["detail"]
    assert "in hang" in hung["check"]["output"] and "in load_broken" in crashed["check"]["output"]
    assert (
        tcsched.build(wrong["check"]["spec"], "a100", wrong["check"]["config"]).cubin_hash
        == (wrong["check"]["cubin_sha256"])
    )
    status, _, again = doctor(variables, *shlex.split(wrong["check"]["command"])[2:])
    assert (status, outcomes(again)) == (1, {"mma dense float16": "mismatch"})
    assert again["mma dense float16"]["detail"] == wrong["detail"]


@pytest.mark.slow
def test_a_graph_that_replays_on_the_wrong_input_is_caught(environment):
    status, _, findings = doctor(environment("a100", "break_replay", visible="0"), "--check", "model on the GPU")
    check = findings["model on the GPU"]["check"]
    assert (status, check["outcome"], check["error"][:14]) == (1, "mismatch", "in call 2 of 3")
    assert {kernel["spec"].partition(":")[0] for kernel in check["kernels"]} == {"dense", "attention"}


@pytest.mark.slow
def test_a_failure_of_nvrtc_names_it_and_no_cpp_compiler(environment):
    status, _, findings = doctor(environment("t4", "break_nvrtc"))
    assert (status, set(outcomes(findings))) == (1, {"compiler and emulator", "model in the emulator"})
    finding = findings["compiler and emulator"]
    assert "absent.h" in finding["detail"] and "libnvrtc.so" in finding["remedy"] and "C++" not in finding["remedy"]


@pytest.mark.slow
def test_what_only_compile_needs_is_checked_without_a_gpu(environment):
    status, _, findings = doctor(environment(faults="break_nvfatbin"))
    assert (status, findings["GPU"]["status"]) == (1, "note")
    assert outcomes(findings) == {"compiler and emulator": "passed", "model in the emulator": "error"}
    assert "libnvfatbin" in findings["model in the emulator"]["detail"]


@pytest.mark.slow
def test_a_cuda_12_driver_runs_kernels_and_is_told_of_cuda_compat(environment):
    status, report, findings = doctor(environment("t4", driver_version=12020, visible="0"), "--check", "* on the GPU")
    assert (status, outcomes(findings)) == (0, {"kernel on the GPU": "passed"})
    assert (findings["kernels"]["status"], report["gpus"][0]["kernels_cuda"]) == ("ok", 12)
    assert findings["models"]["status"] == "note" and "cuda-compat" in findings["models"]["remedy"]


@pytest.mark.slow
def test_a_cuda_12_driver_without_the_extra_is_told_of_it(environment):
    variables = environment("t4", "remove_cuda12", driver_version=12020, visible="0")
    status, _, findings = doctor(variables, "--device", "gpu")
    assert (status, outcomes(findings), findings["kernels"]["status"]) == (0, {}, "note")
    assert "Install the cuda12 extra" in findings["kernels"]["remedy"]


@pytest.mark.slow
def test_a_gpu_that_another_process_holds_is_one_fault(environment, tmp_path):
    variables = environment("t4", exclusive_locks=tmp_path, visible="0")
    hold = "from tcsched._runtime.gpu import open_device; open_device(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", hold], env=variables, **pipes) as holder:
        holder.stdout.readline()
        status, _, findings = doctor(variables, "--device", "gpu:0")
    assert (status, outcomes(findings)) == (1, {"context": "cuda_error"})
    assert "exclusive mode" in findings["context"]["remedy"]


def test_without_a_linker_there_is_no_model_to_check(environment, tmp_path):
    status, report, _ = doctor({**environment(), "PATH": str(tmp_path)}, "--device", "emulator", "--check", "model*")
    assert status == 2 and report["error"].endswith("Choose from: compiler and emulator.")


def test_a_driver_that_hangs_is_a_fault(environment):
    status, _, findings = doctor(environment("t4", "break_driver"), "--device", "gpu", "--timeout", "1", *ONE_KERNEL)
    assert (status, outcomes(findings)) == (1, {"GPU": "timeout"})


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_child_behind(number, environment, tmp_path):
    pid = tmp_path / "pid"
    options = {"stdout": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(DOCTOR, env=environment("t4", "break_driver"), text=True, **options) as parent:
        wait_until(lambda: pid.exists() and pid.read_text())
        assert "libcuda" not in Path(f"/proc/{parent.pid}/maps").read_text()
        parent.send_signal(number)
        printed = parent.stdout.read()
    child, its_child = pid.read_text().split()
    wait_until(lambda: not is_alive(child))
    if number == signal.SIGKILL:
        os.kill(int(its_child), signal.SIGKILL)
    else:
        wait_until(lambda: not is_alive(its_child), seconds=10)
        assert (parent.returncode, "apache-tvm" in printed, list((tmp_path / "tmp").iterdir())) == (130, True, [])


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--device", "gpu:2"], "emulator, gpu:0, gpu:1"), (["--device", "emulator", "--check", "mma"], "unknown check")],
)
def test_an_unknown_device_or_check_is_refused(options, words, environment):
    status, report, _ = doctor(environment("t4"), *options)
    assert status == 2 and words in report["error"]
