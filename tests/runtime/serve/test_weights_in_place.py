"""Weights that are a model's inputs, as in `torch.compile`. Functions named `child_...` run on a mock driver."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Failed
from tcsched._runtime.gpu import open_device
from tcsched._runtime.serve.weights import ModelWithWeights
from tcsched.emulator._driver import driver_counts
from tests.compiler.passes.models import model, op
from tests.runtime.on_mock import mock_gpu_fixture
from tests.runtime.serve.models import ROWS, assert_outputs, inputs_for, two_layers, two_layers_in_numpy
from tests.runtime.serve.test_on_a_gpu import uploaded

on_gpu = mock_gpu_fixture("h100")


def child_moves_a_weight(path):
    """The model's input `y` is the weight. Each call finds new values in it."""
    device, idle, counts = open_device(), driver_counts()["bytes_in_use"], []
    nbytes = inputs_for(0)["y"].nbytes
    memory = device.allocate(3 * nbytes + 2)
    first, second, unaligned = memory, memory + nbytes, memory + 2 * nbytes + 2
    with ModelWithWeights(path, "gpu", 1) as loaded:
        for seed, address in enumerate([first, first, second, second, second, first, *[unaligned] * 3, first]):
            arrays = inputs_for(seed)
            device.upload(address, arrays["y"])
            inputs, before = loaded.read([uploaded(arrays)["x"]]), driver_counts()
            results = loaded.run(inputs, (address,))
            made = driver_counts() - before
            counts.append((made["graph_instantiations"], made["graph_launches"], made["copies"]))
            assert_outputs(dict(zip(loaded.outputs, results, strict=True)), two_layers_in_numpy(**arrays))
    device.free(memory)
    del inputs, results
    assert driver_counts()["bytes_in_use"] == idle
    return counts


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.slow
def test_a_graph_reads_weights_where_they_lie_and_is_captured_again_where_they_recur(
    on_gpu, static, tmp_path, is_dynamic
):
    def body(x, y):
        return two_layers(x, op.strided_slice(y, [0], [0], [x.ty.shape[0]], assume_inbound=True))

    bypassed, captured, replayed = (0, 0, 2), (1, 1, 3), (0, 1, 3)  # two of the copies are of the results
    path, start = static.path, [(1, 0, 2), replayed]
    if is_dynamic:
        mod = model(body, (("rows", 64), "float16"), ((ROWS, 64), "float16"))
        path, start = tcsched.compile(mod, "h100", tmp_path / "dynamic.so").path, [bypassed, captured]
    aligned = [*start, bypassed, captured, replayed, replayed]
    assert on_gpu(child_moves_a_weight, path) == [*aligned, (0, 0, 3), (1, 1, 4), (0, 1, 4), replayed]


def child_runs_out_of_memory(path):
    cudart = ctypes.CDLL(str(Path(tcsched.emulator._driver.__file__).with_name("libcudart.so.13")))
    with tcsched.load(path) as loaded:
        loaded({"x": np.ones((2, 1), "float32")})
        with pytest.raises(Failed, match="out of memory"):  # once the first result's buffer has grown
            loaded({"x": np.ones((10**6, 1), "float32")})
        assert cudart.cudaPeekAtLastError() == 0
        return loaded({"x": np.ones((2, 1), "float32")})["output_1"].tolist()


def test_a_failed_allocation_is_not_left_as_the_runtimes_last_error_and_spoils_no_capture(on_gpu, tmp_path):
    mod = model(lambda x: (op.flip(x, 0), x + op.permute_dims(x)), (("n", 1), "float32"))
    compiled = tcsched.compile(mod, "h100", tmp_path / "square.so")
    assert on_gpu(child_runs_out_of_memory, compiled.path) == [[2, 2], [2, 2]]
