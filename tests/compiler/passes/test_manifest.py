"""The manifest lists the calls that the library keeps, each with what was said of it when it was emitted."""

import numpy as np
from tvm import relax

import tcsched
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.model.run import run_model
from tests.compiler.passes.models import const, integers, model, op


def test_a_call_that_is_dropped_leaves_no_layer_to_the_next_call_of_its_function(tmp_path):
    def body(x, y):
        builder, weight = relax.BlockBuilder.current(), const(integers(32, 32))
        only_its_shape = builder.emit(op.matmul(x, weight), "dropped")
        return op.zeros_like(only_its_shape), builder.emit(op.matmul(y, weight), "kept")

    path = tcsched.compile(model(body, *[(("rows", 32), "float16")] * 2), "a100", tmp_path / "model.so").path
    calls = read_manifest(path).calls
    (on_tensor_cores,) = (call for call in calls if not call.schedule)
    assert "kept" in on_tensor_cores.layers
    assert "dropped" not in on_tensor_cores.layers
    assert on_tensor_cores.extents == {"m": "rows"}
    launches = run_model(path, dict.fromkeys("xy", np.ones((3, 32), "float16")), "emulator").launches
    assert sum(launches.values()) == len(calls)
