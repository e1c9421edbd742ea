"""A newcomer's mistakes get a message that names the mistake, and a hint that works as printed."""

import json
import shlex
import struct
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import tcsched
from tcsched._base import versions
from tcsched._base.errors import Refused
from tcsched._cuda.driver import NoGpu
from tcsched._cuda.gpus import resolve_gpu
from tcsched._tools.cli.main import main

SPEC = "dense:m=16,n=16,k=16"


@pytest.fixture
def refusal(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        assert main(shlex.split(line)) == 2
        return capsys.readouterr().err

    return run


def write_archive(path, *members):
    with zipfile.ZipFile(path, "w") as archive:
        for member in members:
            archive.writestr(f"archive/{member}", "")


@pytest.mark.parametrize("command", ["compile", "explain", "tune --log tuned.jsonl"])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model.safetensors", "is a safetensors file, which holds no graph"),
        ("pytorch_model.bin", "is a file from torch.save"),
        ("weights.pt", "is a file from torch.save"),
        ("traced.pt", "is a TorchScript file"),
        ("model.gguf", "is a GGUF file"),
        ("model.so", "is compiled already"),
        ("snapshot", "is a folder"),
        ("timm/resnet18.a1_in1k", "a hub's model"),
        ("build/absent.onnx", "No such file"),
    ],
)
def test_a_file_in_a_models_place_is_named_for_what_it_is(refusal, command, name, words):
    header = json.dumps({"w": {"dtype": "F16", "shape": [1], "data_offsets": [0, 2]}}).encode()
    Path("model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(2))
    write_archive("pytorch_model.bin", "data.pkl", "data/0")
    write_archive("weights.pt", "data.pkl", "data/0")
    write_archive("traced.pt", "data.pkl", "constants.pkl")
    Path("model.gguf").write_bytes(b"GGUF\3\0\0\0")
    Path("model.so").symlink_to(sys.executable)
    Path("snapshot").mkdir()
    assert words in refusal(f"{command} {name} --gpu a100")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("tuen", "Did you mean 'tune'?"),
        ("compile model.onnx --gpu a100 --cuda 12", "cuda-compat"),
        (f"explain {SPEC} --gpu v100", "too old"),
        (f"explain {SPEC} --gpu 'Tesla V100-SXM2-16GB'", "too old"),
        (f"explain {SPEC} --gpu 'NVIDIA GeForce GTX 1080 Ti'", "too old"),
        (f"explain {SPEC} --gpu 'NVIDIA A10G'", "--query-gpu=compute_cap"),
    ],
)
def test_a_slip_gets_its_way_out(refusal, line, words):
    assert words in refusal(line)


@pytest.mark.parametrize("name", ["rtx2080", "a16", "h800"])
def test_another_product_is_not_taken_for_a_typo(name):
    with pytest.raises(Refused, match="give its arch") as caught:
        resolve_gpu(name)
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize(("given", "meant"), [("cpu", "emulator"), ("cuda", "gpu")])
def test_another_librarys_device_is_translated(given, meant):
    x = np.ones((16, 16), "float16")
    with pytest.raises(Refused, match=f"Did you mean '{meant}'"):
        tcsched.dense(x, x, device=given)


def test_an_extras_hint_installs_all_of_it_from_any_folder(monkeypatch):
    words = shlex.split(versions.install_command("onnx"))
    assert [word.partition(">")[0] for word in words] == ["pip", "install", "onnx", "onnxruntime"]

    def not_installed(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", not_installed)
    checkout, _, extra = shlex.split(versions.install_command("onnx"))[2].rpartition("[")
    assert Path(checkout, "pyproject.toml").is_file() and extra == "onnx]"


def test_a_filter_that_matches_no_record_says_what_the_log_has(capsys, tmp_path):
    log = tmp_path / "tuned.jsonl"
    tcsched.tune(SPEC, "a100", log, trials=1)
    for command in ("show", "best"):
        assert main(["log", command, str(log), "--gpu", "h100"]) == 0
        assert "No record matches. The log has 1 record, for a100." in capsys.readouterr().out


def test_the_command_that_pack_prints_can_be_pasted(capsys, tmp_path):
    assert main(["pack", SPEC, "--gpu", "a100", "--trials", "1", "-o", str(tmp_path / "my pack.pyz")]) == 0
    summary, hint = capsys.readouterr().out.splitlines()
    assert "1 candidate of 1 workload for" in summary and summary.endswith("MB.")
    assert shlex.split(hint.partition("run: ")[2])[:2] == ["python3", "my pack.pyz"]


def test_local_without_a_gpu_says_to_name_one(refusal, monkeypatch):
    def no_driver():
        raise NoGpu("no NVIDIA driver was found.")

    monkeypatch.setattr("tcsched._cuda.gpus.names.local_device", no_driver)
    assert "name the GPU to build for" in refusal(f"explain {SPEC} --gpu local")


def test_a_cast_may_be_numpys_dtype():
    from tcsched._compiler.frontend.load import cast_named

    assert cast_named(np.float16) == cast_named(np.dtype("float16")) == "float16"
