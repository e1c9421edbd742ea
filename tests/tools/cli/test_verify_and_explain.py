"""`tcsched verify` and `tcsched explain`."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tcsched
from tcsched._cuda.binary import Resources
from tcsched._tools.cli.main import main
from tcsched._tools.inspect import kernels
from tcsched._tools.inspect.facts import facts_of
from tests.runtime.test_check import built, writing_nothing

SPEC = "dense:m=40,n=24,k=64"


def run(capsys, *args):
    status = main([*map(str, args), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_verify_says_where_it_ran(capsys):
    assert main(["verify", SPEC, "--gpu", "a100", "--device", "emulator"]) == 0
    text = capsys.readouterr().out
    assert "ok, all 960 outputs" in text
    assert "the emulator" in text


@pytest.mark.slow
def test_verify_samples_a_huge_product_and_says_so(capsys):
    status, report = run(capsys, "verify", "dense:m=16384,n=16384,k=16384", "--gpu", "a100", "--device", "emulator")
    (op,) = report["ops"]
    assert (status, report["sampled"], op["outputs_total"]) == (0, True, 16384**2)
    assert op["outputs_checked"] >= 4 * op["config"]["block_m"] * op["config"]["block_n"]


def test_verify_exits_1_on_a_wrong_kernel(capsys, monkeypatch):
    build = kernels.build_kernels
    monkeypatch.setattr(kernels, "build_kernels", lambda *args: list(map(writing_nothing, build(*args))))
    status, report = run(capsys, "verify", SPEC, "--gpu", "a100", "--device", "emulator")
    assert (status, report["passed"]) == (1, False)


@pytest.mark.parametrize("command", ["verify", "explain", "bench"])
@pytest.mark.parametrize(
    ("target", "gpu", "cause"),
    [
        (f"{SPEC},dtype=float32", "a100", "float32 × float32"),
        (f"{SPEC},weight_dtype=float32", "a100", "float16 × float32"),
        ("dense:m=8,n=8,kk=8", "a100", "Did you mean 'k'"),
        (SPEC, "a1000", "Did you mean 'a100'"),
        (SPEC, "sm_70", "too old"),
        ("missing.onnx", "a100", "missing.onnx"),
    ],
)
def test_bad_input_exits_2_with_its_cause(capsys, command, target, gpu, cause):
    status, report = run(capsys, command, target, "--gpu", gpu)
    assert status == 2
    assert cause in report["error"]


def test_explain_reports_the_kernel_that_build_gives(capsys):
    kernel = tcsched.build(SPEC)
    status, report = run(capsys, "explain", SPEC, "--gpu", "a100", "--source")
    (op,) = report["ops"]
    assert (status, report["tensor_core_share"]) == (0, 1)
    assert (op["config"], op["origin"], op["source"]) == (kernel.config, kernel.origin, kernel.source)
    templates = {"wmma", "mma", "wgmma", "tcgen05"}
    assert {loser["name"] for loser in op["passed_over"]} == templates - {op["implementation"]}
    assert main(["explain", SPEC, "--gpu", "a100"]) == 0
    text = capsys.readouterr().out
    assert f"{kernel.resources.registers} a thread" in text
    assert "__global__" not in text


def test_occupancy_and_waste_by_hand():
    kernel = built("ragged")
    assert facts_of(kernel).padding_waste == pytest.approx(1 - 200 * 168 * 72 / (224 * 192 * 96))

    def resident(registers, threads, shared_bytes):
        changed = kernel.with_first_launch(block=(threads, 1, 1), shared_bytes=shared_bytes)
        facts = facts_of(replace(changed, resources=Resources(registers, 0, 0)))
        return facts.blocks_per_sm, facts.limited_by, facts.occupancy

    assert resident(230, 128, 49152) == (2, "registers", 0.125)
    assert resident(64, 128, 82 * 1024) == (1, "shared memory", 0.0625)  # the system keeps 1 KiB of each block
    assert resident(24, 256, 1024) == (8, "threads", 1)


def test_a_float32_model_is_explained_and_is_verified_only_when_cast(capsys, tmp_path):
    onnx = pytest.importorskip("onnx")
    x, y = (onnx.helper.make_tensor_value_info(*tensor) for tensor in [("x", 1, ["rows", 64]), ("y", 1, ["rows", 24])])
    weight = onnx.numpy_helper.from_array(np.ones((64, 24), np.float32), "w")
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [weight])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), tmp_path / "m.onnx")
    target = (tmp_path / "m.onnx", "--gpu", "a100", "--shape", "x=40x64")

    status, report = run(capsys, "explain", *target)
    assert (status, report["tensor_core_share"]) == (0, 0)
    assert "float32 × float32" in report["ops"][0]["reason"]
    status, report = run(capsys, "verify", *target)
    assert status == 2
    assert "--cast float16" in report["error"]
    status, report = run(capsys, "verify", *target, "--cast", "float16", "--device", "emulator")
    assert (status, report["ops"][0]["outputs_total"]) == (0, 960)
