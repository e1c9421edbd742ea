"""Building with CUDA 12, for the drivers before 580. The mock driver plays 535. tests/install has every template."""

import re
import subprocess
import sys

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused, TcschedWarning
from tcsched._base.versions import installed_version
from tcsched._cuda import wheels
from tcsched._cuda.nvrtc import compiler_version
from tcsched._kernels.toolchain import choice
from tcsched._kernels.toolchain.choice import CUDA_VARIABLE, choose_cuda
from tcsched._runtime.check import check_kernel
from tcsched._search.tuner.session import local_runner
from tcsched._tools.cli.main import main
from tcsched.emulator._driver import mock_driver_environment
from tcsched.emulator._driver.child import call_in_environment
from tests.kernels import golden
from tests.runtime.kernels import CASES, assert_right, inputs_of
from tests.search.log.records import lines
from tests.tools.operators import producers
from tests.tools.operators.support import K, M, N, integers, matmul

SPEC = CASES["plain"].spec
TOO_OLD = r"supports CUDA 12\.2, and these kernels need CUDA 13 \(driver 580 or later\)\. .* cuda12 extra"


@pytest.fixture(autouse=True)
def nothing_asked(monkeypatch):
    monkeypatch.delenv(CUDA_VARIABLE, raising=False)


def driver_535(gpu="a100"):
    return mock_driver_environment(gpu, driver_version=12020)


def version_without_the_extra(package):
    return None if package.endswith("-cu12") else installed_version(package)


@pytest.mark.parametrize(
    ("option", "variable", "driver", "has_extra", "arch", "chosen"),
    [
        (None, "", None, True, "sm_80", 13),
        (None, "", 12020, True, "sm_90a", 12),
        (None, "", 12090, True, "sm_80", 12),
        (None, "", 13000, True, "sm_80", 13),
        (None, "", 14000, True, "sm_80", 13),
        (None, "", 11080, True, "sm_80", 13),
        # These two builds can only be for the emulator or another machine.
        (None, "", 12020, False, "sm_80", 13),
        (None, "", 12020, True, "sm_110", 13),
        (None, "12", 13000, True, "sm_80", 12),
        (None, " 13", 12020, True, "sm_80", 13),
        (13, "12", 12020, True, "sm_80", 13),
        (12, "13", None, True, "sm_80", 12),
    ],
)
def test_the_option_comes_first_then_the_variable_then_the_driver(
    monkeypatch, option, variable, driver, has_extra, arch, chosen
):
    monkeypatch.setenv(CUDA_VARIABLE, variable)
    monkeypatch.setattr(choice, "driver_version", lambda: driver)
    if not has_extra:
        monkeypatch.setattr(wheels, "installed_version", version_without_the_extra)
    assert choose_cuda(option, arch) == chosen


def test_what_cannot_be_built_is_refused_with_the_way_out(monkeypatch, tmp_path, capsys):
    for wrong in (11, 12.8, "cu12", True, 0):
        with pytest.raises(Refused, match="12 or 13, not"):
            tcsched.build(SPEC, cuda=wrong)
    with pytest.raises(Refused, match=r"NVRTC 12\.\S+ cannot compile for sm_110\. .* build with CUDA 13"):
        tcsched.build(SPEC, "thor", cuda=12)
    monkeypatch.setattr(wheels, "installed_version", version_without_the_extra)
    monkeypatch.chdir(tmp_path)
    for command, *options in (
        ["export", "-o", "c"],
        ["pack"],
        ["tune", "--log", "l"],
        ["verify"],
        ["explain"],
        ["bench"],
    ):
        assert main([command, SPEC, "--gpu", "a100", "--cuda", "12", *options]) == 2
        assert "Install the cuda12 extra: pip install '" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setenv(CUDA_VARIABLE, "twelve")
    with pytest.raises(Refused, match=r"TCSCHED_CUDA is .* not 'twelve'"):
        tcsched.build(SPEC)


def test_an_export_that_this_machine_cannot_run_warns_unless_it_was_asked_for(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(choice, "driver_version", lambda: 12020)
    monkeypatch.setattr(wheels, "installed_version", version_without_the_extra)
    for options in ([], ["--cuda", "13"]):
        assert main(["export", SPEC, "--gpu", "a100", "-o", str(tmp_path), *options]) == 0
        assert bool(re.search(TOO_OLD, capsys.readouterr().err)) == (not options)


def child_on_driver_535(built_with_13):
    with pytest.raises(Refused, match=TOO_OLD):
        built_with_13(*inputs_of("plain"))
    with pytest.raises(Refused, match=f"cannot measure: .*{TOO_OLD}"):
        local_runner(built_with_13.gpu, must_measure=True, cuda=13)
    kernel = tcsched.build(SPEC, "local", built_with_13.config)
    assert kernel.cuda == 12
    assert_right("plain", kernel(*inputs_of("plain")))

    kind = producers.jax_like()
    x, w = kind(integers(M, K)), kind(integers(K, N)).viewed(np.transpose)
    np.testing.assert_array_equal(tcsched.dense(x, w).host(), matmul(x.host(), w.host()))
    # With equal scores, attention is the mean of the values.
    zeros, values = kind(np.zeros((1, 1, 16, 64), np.float16)), kind(integers(1, 1, 16, 64))
    mean = np.broadcast_to(values.host().mean(2, keepdims=True, dtype=float), (1, 1, 16, 64))
    np.testing.assert_array_equal(tcsched.attention(zeros, zeros, values).host(), mean)


def test_kernels_and_operators_follow_the_local_driver():
    built = [tcsched.build(SPEC, "a100", CASES["plain"].config, cuda=cuda) for cuda in (13, 12, 13)]
    assert [kernel.cuda for kernel in built] == [13, 12, 13]  # the cache keeps them apart
    call_in_environment(driver_535(), child_on_driver_535, built[0])


@pytest.mark.full
@pytest.mark.parametrize("cuda", [12, 13])
def test_a_pack_runs_on_driver_535_or_is_refused_before_any_trial(tmp_path, cuda):
    assert main(["pack", SPEC, "--gpu", "a100", "--trials", "1", "--cuda", str(cuda), "-o", str(tmp_path / "p")]) == 0
    command = [sys.executable, "p", "--out", "results"]
    done = subprocess.run(command, env=driver_535(), cwd=tmp_path, capture_output=True, text=True)
    if cuda == 12:
        (record,) = lines(tmp_path / "results" / "records.jsonl")
        assert (record["status"], record["versions"]["nvrtc"][:3], record["versions"]["driver"]) == (
            "ok",
            "12.",
            "12.2",
        )
    else:
        assert (done.returncode, "--cuda 12" in done.stderr, (tmp_path / "results").exists()) == (2, True, False)


def test_an_nvrtc_12_in_the_global_scope_is_not_taken_for_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    script = (
        "import ctypes, sys; ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)\n"
        "from tcsched._cuda.nvrtc import compile_cuda\n"
        "print(compile_cuda('__global__ void f() {}', 'sm_80').ptx)"
    )
    command = [sys.executable, "-c", script, wheels.load_library(12, "nvrtc")._name]
    assert f"V{compiler_version(13)}\n" in subprocess.check_output(command, text=True)


def child_compiles_a_model(path):
    from tests.compiler.passes.models import model
    from tests.runtime.serve.models import ROWS, two_layers

    with pytest.warns(TcschedWarning, match="does not apply to models"):
        compiled = tcsched.compile(model(two_layers, *[((ROWS, 64), "float16")] * 2), "local", path, check=True)
    assert compiled.report["check"]["device"] == "emulator"
    with pytest.raises(Refused, match=r"supports CUDA 12\.2, and compiled models need CUDA 13 .* cuda-compat"):
        tcsched.load(path)


@pytest.mark.slow
def test_a_model_is_all_cuda_13_whatever_the_driver_and_the_variable_say(tmp_path):
    call_in_environment({**driver_535(), CUDA_VARIABLE: "12"}, child_compiles_a_model, tmp_path / "model.so")
    library = (tmp_path / "model.so").read_bytes()
    assert library.count(b"tools, release 13.") == library.count(b"tools, release ") > 1


@pytest.mark.full
@pytest.mark.parametrize("case", golden.load(), ids=lambda case: f"{case['gpu']} {case['spec']}")
def test_each_pinned_kernel_is_as_sound_with_cuda_12(case):
    kernel = tcsched.build(case["spec"], case["gpu"], case["config"], cuda=12)
    assert (kernel.resources.defect, check_kernel(kernel, "emulator", macs=2**24).failure) == (None, None)
