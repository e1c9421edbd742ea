"""Whole models in a pack."""

import dataclasses
import json
import math
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tcsched._base.errors import Failed
from tcsched._search.pack.archive import Pack
from tcsched._search.pack.main import summary_text
from tcsched._search.pack.models import aten_graph, pytorch
from tcsched._search.pack.models import run as models_run
from tcsched._search.pack.models.results import MODELS_FILE
from tcsched._search.pack.run import exit_status
from tcsched._search.tuner.progress import Progress
from tcsched._tools.cli.main import main
from tcsched.emulator._driver import run_on_mock_driver
from tests.search.log.records import lines
from tests.search.tuner.fakes import device_of


class Text(nn.Module):
    """It has tied weights, a buffer that is compiled in, a dtype and a device in its graph, and two outputs."""

    def __init__(self):
        super().__init__()
        self.words, self.norm, self.head = nn.Embedding(48, 32), nn.LayerNorm(32), nn.Linear(32, 48)
        self.head.weight = self.words.weight
        self.register_buffer("order", torch.arange(32).flip(0))

    def forward(self, ids):
        with torch.no_grad():
            positions = torch.arange(ids.shape[1], device=ids.device).to(torch.float16)[:, None] / 8
        hidden = self.norm(self.words(ids) + positions)[..., self.order]
        return self.head(hidden), hidden.view(ids.shape[0], -1)


def text_program():
    torch.manual_seed(0)
    length = torch.export.Dim("length", max=16)
    return torch.export.export(Text().half().eval(), (torch.zeros(2, 8).long(),), dynamic_shapes=[{1: length}])


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pack")
    torch.export.save(text_program(), folder / "text.pt2")
    options = [f"--model={folder}/text.pt2", "--profile=ids=2x5", "--profile=ids=2x16", f"--output={folder}/pack.pyz"]
    assert main(["pack", "--gpu=h100", *options]) == 0
    return folder / "pack.pyz"


def run(python, pack, out):
    done = run_on_mock_driver([python, pack, "--out", out, "--json"], "h100", capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.slow
def test_a_model_runs_without_tvm_is_checked_once_pytorch_is_there_and_a_wrong_one_is_caught(
    pack, tmp_path, bare_python, python_with_pytorch
):
    for absent in ("tvm", "tvm_ffi", "tcsched", "msgspec", "ml_dtypes"):
        assert subprocess.run([python_with_pytorch, "-c", f"import {absent}"], cwd="/", capture_output=True).returncode
    status, summary = run(bare_python, pack, tmp_path / "results")
    assert (status, [row["status"] for row in summary["models"]]) == (1, ["unchecked", "untried"])
    assert "not installed" in summary["models"][0]["detail"]

    status, summary = run(python_with_pytorch, pack, tmp_path / "results")
    row = summary["models"][0]
    assert (status, row["status"], row["inputs"], row["seconds"]) == (0, "ok", "ids=2x5", None)
    assert 0 < row["relative_error"] < 2e-3
    assert lines(tmp_path / "results" / MODELS_FILE)[-1] == {"format": 1, **row}

    with zipfile.ZipFile(pack) as right, zipfile.ZipFile(tmp_path / "wrong.pyz", "w") as wrong:
        for name in right.namelist():
            content = right.read(name)
            wrong.writestr(name, content.replace(b"aten.add.", b"aten.mul.") if "graph.json" in name else content)
    status, summary = run(python_with_pytorch, tmp_path / "wrong.pyz", tmp_path / "other")
    assert (status, summary["models"][0]["status"]) == (1, "wrong")


@pytest.mark.slow
def test_the_packed_graph_computes_what_the_module_does(pack, tmp_path):
    (packed := Pack(pack)).unpack_models(tmp_path)
    (model,) = packed.models
    module, weights = Text().half().eval(), list(map(model.weight, range(len(model.weights))))
    by_shape = {each.shape: torch.from_numpy(each) for each in weights if each.shape != (32,)}
    scale, shift = sorted((each for each in weights if each.shape == (32,)), key=lambda each: -each.mean())
    assert scale.min() > 0.5 and shift.any()
    module.words.weight.data, module.head.bias.data = by_shape[48, 32], by_shape[48,]
    module.norm.weight.data, module.norm.bias.data = torch.from_numpy(scale), torch.from_numpy(shift)
    for case in model.cases:
        (ids,) = case.drawn()
        assert ids.max() > 1
        with torch.no_grad():
            found = pytorch.prepared_call(tmp_path, model, case, "cpu", compiled=False)()
            torch.testing.assert_close(found, list(module(torch.from_numpy(ids))), rtol=0, atol=0)
        assert {each.dtype.name for each in pytorch.reference_outputs(tmp_path, model, case, "cpu")} == {"float32"}


class PretendWorker:
    """It answers for a GPU. The first model's library faults at its second shapes."""

    def __init__(self, interrupted_at=None):
        self.calls, self._interrupted_at = [], interrupted_at

    def call(self, function, *args, timeout):
        if function is pytorch.find_pytorch:
            return "2.11", True
        _, model, case, *rest = args
        self.calls.append(step := (function.__name__, model.name, model.cases.index(case), *rest))
        if step == self._interrupted_at:
            raise KeyboardInterrupt
        if step == ("run_compiled", "first", 1):
            raise Failed("a planted fault")
        outputs = [np.ones(3), np.ones(2)]
        times = (4e-3, 3e-3) if rest == [True] else (6e-3, 5e-3)
        return {"run_compiled": (outputs, 1e-3), "reference_outputs": outputs}.get(function.__name__, times)

    def replace(self): ...

    def close(self): ...


@pytest.mark.slow
def test_a_run_that_is_cut_off_leaves_its_figures_and_resumes(pack, tmp_path, monkeypatch):
    packed = Pack(pack)
    packed.models = [dataclasses.replace(packed.models[0], name=name) for name in ("first", "second")]

    def run_with(worker):
        monkeypatch.setattr(models_run, "Worker", lambda: worker)
        return models_run.run_models(packed, tmp_path, device_of("NVIDIA H100", 90, 132), math.inf, Progress())

    with pytest.raises(KeyboardInterrupt):
        run_with(PretendWorker(interrupted_at=("time_pytorch", "second", 0, True)))
    saved = {(row["model"], row["inputs"]): row for row in lines(tmp_path / MODELS_FILE)}
    assert [(row["status"], row["eager_seconds"], row["torch_compile_seconds"]) for row in saved.values()] == [
        ("ok", 6e-3, 4e-3),
        ("failed", None, None),
        *[("ok", 6e-3, None)] * 2,
    ]
    rows, notes = run_with(second := PretendWorker())
    assert second.calls == [("run_compiled", "first", 1), *(("time_pytorch", "second", at, True) for at in (0, 1))]
    summary = {"models": rows, "workloads": [], "notes": notes}
    assert exit_status(summary) == 1
    assert "a planted fault" in summary_text(summary)
    assert summary_text(summary).splitlines()[1].split()[2:12:2] == [f"{ms},000.0" for ms in (1, 6, 5, 4, 3)]


def test_a_view_that_other_strides_would_break_is_a_reshape():
    call = {"function": "aten.view.default", "args": [{"input": 0}, [-1]], "kwargs": {}}
    module = aten_graph.build({"calls": [call], "outputs": [{"result": 0}]}, 1, None, "cpu", False)
    assert module(torch.arange(6).view(2, 3).T)[0].tolist() == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--model=model.onnx"], "is not a file from torch.export.save"),
        (["--model=layer.pt2", "--model=layer.pt2"], "one file name"),
        (["--model=layer.pt2", "--profile=ids=1x8"], "no --model has these inputs: 'ids'"),
        (["--model=layer.pt2", "--cuda=12"], "needs CUDA 13"),
    ],
)
def test_what_cannot_be_packed_is_refused(options, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(b"\x08\x0a")
    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(2),)), "layer.pt2")
    assert main(["pack", "--gpu=h100", *options]) == 2
    assert words in capsys.readouterr().err
    assert not Path("pack.pyz").exists()
