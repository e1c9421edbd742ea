"""The pin on TVM's ffi, and a command line that starts quickly."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

from tcsched._base.versions import PIN_REMEDY, PINNED


def python(*args, **environment):
    command = [sys.executable, *args]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=300)


@pytest.fixture
def wrong_ffi(tmp_path):
    """An environment whose ffi is of a later release, and ends the process if it is imported."""
    (tmp_path / "apache_tvm_ffi-0.1.16.dist-info").mkdir()
    (tmp_path / "apache_tvm_ffi-0.1.16.dist-info" / "METADATA").write_text("Name: apache-tvm-ffi\nVersion: 0.1.16\n")
    (tmp_path / "tvm_ffi.py").write_text("import os; os._exit(139)")
    (tmp_path / "model.onnx").write_text("")
    (tmp_path / "model.so").write_text("")
    return {"PYTHONPATH": str(tmp_path), "TCSCHED_CACHE_DIR": str(tmp_path / "cache")}


def test_the_pins_are_those_that_the_package_requires():
    assert {f"{package}=={version}" for package, version in PINNED.items()} <= set(metadata.requires("tcsched"))


def test_each_fault_has_its_remedy(wrong_ffi, tmp_path):
    child = python("-m", "tcsched", "doctor", **{**wrong_ffi, "TCSCHED_CACHE_DIR": str(tmp_path / "model.so" / "x")})
    assert child.returncode == 1
    for expected in ("apache-tvm-ffi is at 0.1.16", PIN_REMEDY, "cannot be written", "Set TCSCHED_CACHE_DIR"):
        assert expected in child.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        "verify dense:m=8,n=8,k=8 --gpu t4",
        "explain dense:m=8,n=8,k=8 --gpu nvidia/nvidia-t4",
        "tune dense:m=8,n=8,k=8 --gpu t4 --log {0}/log.jsonl",
        "compile {0}/model.onnx --gpu t4",
        "run {0}/model.so --inputs {0}/in.npz --outputs {0}/out.npz --device emulator",
        "export dense:m=8,n=8,k=8 --gpu t4 -o {0}/c",
        "pack dense:m=8,n=8,k=8 --gpu t4 -o {0}/pack.pyz",
    ],
)
def test_a_wrong_ffi_gives_every_command_a_message(wrong_ffi, tmp_path, arguments):
    child = python("-m", "tcsched", *arguments.format(tmp_path).split(), **wrong_ffi)
    assert (child.returncode, PIN_REMEDY in child.stderr, "Traceback" in child.stderr) == (2, True, False)


@pytest.mark.parametrize("use", ["build('dense:m=8,n=8,k=8', 't4')", "topi.dense", "pipeline()"])
def test_a_wrong_ffi_gives_every_function_a_message(wrong_ffi, use):
    child = python("-c", f"import tcsched; tcsched.{use}", **wrong_ffi)
    assert (child.returncode, PIN_REMEDY in child.stderr) == (1, True)


def test_help_imports_nothing_heavy():
    child = python("-X", "importtime", "-m", "tcsched", "--help")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in child.stderr.splitlines()}
    assert child.returncode == 0
    assert "click" in imported
    assert not imported & {"numpy", "tvm", "tvm_ffi", "cuda", "xgboost", "torch", "onnx", "rich"}
