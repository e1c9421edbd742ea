"""`compile --dump`."""

import pytest

import tcsched
from tcsched._compiler.passes import STAGES
from tcsched._cuda.nvrtc import compile_cuda
from tests.compiler.passes.models import const, integers, model, nn, op

X = integers(16, 64)


def layer(x):
    return nn.softmax(op.matmul(x, const(integers(64, 32))))


def test_it_holds_each_stage_in_order_and_each_kernel(tmp_path):
    (folder := tmp_path / "dump").mkdir()
    for name in ("stage-99-gone.txt", "kernel-gone.cu", "notes.txt", "mine.cu"):
        (folder / name).write_text("earlier")
    report = tcsched.compile(model(layer, X), "a100", tmp_path / "model.so", dump=folder).report

    stages = {path.stem[len("stage-00-") :]: path.read_text() for path in sorted(folder.glob("stage-*"))}
    assert list(stages) == ["import", *(stage.name.replace(" ", "-") for stage in STAGES if not stage.is_for_cpu)]
    assert ["R.matmul" in stages[name] for name in ("import", "merge", "offload")] == [True, True, False]
    assert ["softmax" in stages[name] for name in ("offload", "fallback")] == [True, False]

    dense, softmax = sorted(folder.glob("kernel-*"))
    assert softmax.name == f"kernel-{report['fallback'][0]['name']}.cu"
    assert dense.stem.removeprefix("kernel-").removesuffix("_0") in stages["offload"]
    assert ["mma.sync" in compile_cuda(path.read_text(), "sm_80").ptx for path in (dense, softmax)] == [True, False]
    assert [(folder / name).read_text() for name in ("notes.txt", "mine.cu")] == ["earlier"] * 2


def test_a_file_in_the_folders_place_is_refused_and_kept(tmp_path):
    (path := tmp_path / "dump").write_text("mine")
    with pytest.raises(tcsched.TcschedError, match="cannot dump into"):
        tcsched.compile(model(layer, X), "a100", tmp_path / "model.so", dump=path)
    assert path.read_text() == "mine"
