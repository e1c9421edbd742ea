"""A command as a process of its own: what it loads, and the standard output that it is given."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROGRAM = """
import sys
from tcsched._tools.cli.main import main
status = main()
print(status, bool(sys.modules.get("tvm")), bool(sys.modules.get("torch")))
"""


def status_and_imports(*args):
    ended = subprocess.run([sys.executable, "-c", PROGRAM, *map(str, args)], capture_output=True, text=True, check=True)
    return ended.stdout.splitlines()[-1]


def test_a_command_that_needs_only_tvm_does_without_it(tmp_path):
    (tmp_path / "model.onnx").write_text("no model")
    assert status_and_imports("compile", tmp_path / "model.onnx", "--gpu", "a100") == "2 True False"


@pytest.mark.slow
def test_a_pytorch_program_is_read_whatever_its_name(tmp_path):
    program = torch.export.export(torch.nn.Linear(16, 16).half(), (torch.ones(8, 16).half(),))
    torch.export.save(program, tmp_path / "model.pt2")
    path = (tmp_path / "model.pt2").rename(tmp_path / "model")
    assert status_and_imports("compile", path, "--gpu", "a100", "-o", tmp_path / "model.so") == "0 True True"


def test_a_locale_without_our_characters_still_gets_the_table():
    command = [sys.executable, "-m", "tcsched", "bench", "dense:m=16,n=16,k=16", "--gpu", "a100"]
    ended = subprocess.run(command, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert (ended.returncode, b"?s" in ended.stdout, b"dense:" in ended.stdout) == (0, True, True)


@pytest.mark.parametrize("options", [[], ["--json"]])
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_full_standard_output_gets_a_message(options, unbuffered):
    log = Path(__file__).parents[2] / "search" / "log" / "data" / "format-1.jsonl"
    command = [sys.executable, "-m", "tcsched", "log", "show", log, *options]
    environment = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    with Path("/dev/full").open("w") as full:
        ended = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment)
    assert (ended.returncode, ended.stderr) == (1, b"tcsched: cannot write the output: No space left on device.\n")
