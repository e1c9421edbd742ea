"""A model's split GEMMs share their counters, which each call clears. The mock driver's memory starts as 0xff."""

import numpy as np
import pytest
import tvm
from tvm import relax

import tcsched
from tcsched._base.errors import CheckFailed
from tcsched.emulator._driver import call_on_mock_driver, launch_counts
from tests.compiler.passes.models import const, integers, model, op

ROWS, WIDTH = 4, 128
TABLE, W = integers(10, WIDTH, limit=1), integers(WIDTH, WIDTH, seed=1, limit=1)
GOOD, BAD = [np.array([3, 1, 0, 9]), np.array([2, 2, 7, 5])], np.array([3, 10, 0, 9])
SPLIT = {"template": "mma", "block_m": 16, "block_n": 32, "block_k": 32, "warps_m": 1, "split_k": 4}


def layers(ids):
    x = op.take(const(TABLE), ids, 0)
    return op.matmul(op.clip(op.matmul(x, const(W)), -4, 4), const(W))


def assert_right(ids, output):
    np.testing.assert_array_equal(output, (TABLE[ids] @ W).clip(-4, 4) @ W)


def child_calls_two_models(path):
    with tcsched.load(path) as first, tcsched.load(path) as second:
        for ids in GOOD * 2:
            for loaded in (first, second):
                assert_right(ids, *loaded({"x": ids}).values())
            with pytest.raises(CheckFailed):
                first({"x": BAD})
    return set(launch_counts())


def child_calls_two_machines(path):
    """Each has a stream of its own."""
    gpu, library = tvm.cuda(), tvm.runtime.load_module(path)
    machines = [(relax.VirtualMachine(library, gpu), gpu.create_raw_stream()) for _ in GOOD]
    good, bad = [tvm.runtime.tensor(ids, gpu) for ids in GOOD], tvm.runtime.tensor(BAD, gpu)
    for _ in range(2):
        for (machine, stream), ids, on_gpu in zip(machines, GOOD, good, strict=True):
            gpu.set_raw_stream(stream)
            output = machine["main"](on_gpu)
            gpu.sync(stream)
            assert_right(ids, output.numpy())
            with pytest.raises(ValueError, match="out of range"):
                machine["main"](bad)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "rows"), [("h100", ROWS), ("a100", "rows")])
def test_counters_are_right_in_replays_in_two_models_and_after_an_error(gpu, rows, tmp_path):
    with tcsched.strategy.register("dense", "split", SPLIT):
        compiled = tcsched.compile(model(layers, ((rows,), "int64")), gpu, tmp_path / "model.so")
    assert compiled.report["launches"] - compiled.report["fallback_launches"] == 2
    assert sum(launch["operators"].count("zeros") for launch in compiled.report["fallback"]) == 1
    kernels = call_on_mock_driver(gpu, child_calls_two_models, compiled.path)
    assert not any(name.endswith("_reduce") for name in kernels)


@pytest.mark.slow
def test_counters_are_right_on_tvms_own_virtual_machine(tmp_path):
    target, path = tvm.target.Target("nvidia/nvidia-h100"), str(tmp_path / "model.so")
    with tcsched.strategy.register("dense", "split", SPLIT):
        executable = tvm.compile(model(layers, ((ROWS,), "int64")), target, relax_pipeline="tcsched")
    executable.export_library(path)
    assert b"atom.acq_rel" in (tmp_path / "model.so").read_bytes()
    call_on_mock_driver("h100", child_calls_two_machines, path)
