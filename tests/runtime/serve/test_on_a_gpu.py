"""`tcsched.load` with tensors on a GPU.

Functions named `child_...` run on a mock driver that puts off all work until something waits for it.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._runtime.gpu import open_device
from tcsched.emulator._driver import driver_counts, mock_driver_environment
from tests.compiler.passes.models import integers, model, op
from tests.runtime.on_mock import current_context, mock_gpu_fixture, new_stream, on_mock, write_later
from tests.runtime.serve.models import (
    assert_outputs,
    decoder_in_numpy,
    inputs_for,
    two_layers_in_numpy,
    write_without_barriers,
)
from tests.tools.operators.producers import cupy_like, jax_like, torch_like

on_gpu = mock_gpu_fixture("h100")


def uploaded(arrays, ordinal=0):
    import tvm

    return {name: tvm.runtime.tensor(array, tvm.cuda(ordinal)) for name, array in arrays.items()}


def child_repeats(path, cuda_graph):
    idle = driver_counts()["bytes_in_use"]
    with tcsched.load(path, cuda_graph=cuda_graph) as loaded:
        calls = [uploaded(inputs_for(seed)) for seed in range(3)]
        results = [loaded(inputs) for inputs in calls[:2]]
        out = uploaded({name: np.zeros(each.shape, each.dtype) for name, each in loaded.outputs.items()})
        before = driver_counts()
        results.append(loaded(calls[2], out))
        counts = driver_counts() - before
    assert all(results[2][name] is out[name] for name in out)
    for seed in range(3):
        assert_outputs(results[seed], two_layers_in_numpy(**inputs_for(seed)))
    del calls, results, out
    assert driver_counts()["bytes_in_use"] == idle
    del counts["blocks"]
    return dict(counts)


def test_a_repeat_call_is_one_graph_launch_with_no_allocation_and_no_wait(on_gpu, static):
    assert on_gpu(child_repeats, static.path, True) == {"graph_launches": 1, "copies": 4}
    assert on_gpu(child_repeats, static.path, False) == {"kernel_launches": 3, "copies": 2}


def child_alternates_tensors(path):
    with mock.patch("tcsched._runtime.serve.shapes._LARGE_BYTES", 1), tcsched.load(path) as loaded:
        zeros = {name: np.zeros(each.shape, each.dtype) for name, each in loaded.outputs.items()}
        turns = [(uploaded(inputs_for(0)), uploaded(zeros)) for _ in range(2)]
        for seed, (inputs, out) in enumerate(turns * 3):
            for name, array in inputs_for(seed).items():
                inputs[name].copyfrom(array)
            before = driver_counts()
            found = loaded(inputs, out)
            counts = driver_counts() - before
            assert_outputs(found, two_layers_in_numpy(**inputs_for(seed)))
    del counts["blocks"]
    return dict(counts)


def test_each_graphs_tensor_maps_hold_the_callers_own_tensors(on_gpu, static):
    assert on_gpu(child_alternates_tensors, static.path) == {"graph_launches": 1}


def child_uses_streams(path, cuda_graph):
    """Each input is ready only in its own stream's order, and the streams are waited for last first."""
    device, work = open_device(), []
    with tcsched.load(path, cuda_graph=cuda_graph) as loaded:
        for seed, framework in enumerate((torch_like, cupy_like)):
            stream, arrays = new_stream(), inputs_for(seed)
            tensor = framework(stream)
            inputs = {name: tensor(np.zeros_like(array)) for name, array in arrays.items()}
            for name, array in arrays.items():
                write_later(inputs[name]._address, array, stream)
            work.append((stream, arrays, loaded(inputs)))
        assert all((found["output_1"].host() == 77).all() for *_, found in work), "a call must only enqueue"
        for stream, arrays, found in reversed(work):
            device.synchronize(stream)
            assert_outputs(found, two_layers_in_numpy(**arrays))
        assert [type(found["output_0"]).__name__ for *_, found in work] == ["Tensor", "ndarray"]

        arrays, array = inputs_for(5), jax_like()
        assert_outputs(loaded({name: array(arrays[name]) for name in arrays}), two_layers_in_numpy(**arrays))
        with pytest.raises(Refused, match="a JAX tensor and another a TVM one"):
            loaded({**uploaded(arrays), "x": array(arrays["x"])})
        elsewhere = type("Elsewhere", (array,), {"ordinal": 1})
        with pytest.raises(Refused, match="on GPU 1, and the model on GPU 0"):
            loaded({**arrays, "x": elsewhere(arrays["x"])})
    with pytest.raises(Refused, match="no GPU 2"):
        tcsched.load(path, "gpu:2")


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_a_call_runs_on_the_callers_stream(static, cuda_graph):
    # An imitation of a framework is bound to its stream for the life of the process.
    on_mock(child_uses_streams, static.path, cuda_graph, gpu="h100")


def child_shares_between_threads(path):
    import tvm
    import tvm_ffi

    def call(seed):
        stream, inputs = new_stream(), uploaded(inputs_for(seed))
        with tvm_ffi.use_raw_stream(tvm.cuda(), stream):
            return stream, inputs, models[seed % 2](inputs)

    models = [tcsched.load(path) for _ in range(2)]
    with ThreadPoolExecutor(3) as pool:
        work = list(pool.map(call, range(6)))
    for seed, (stream, _, found) in reversed(list(enumerate(work))):
        open_device().synchronize(stream)
        assert_outputs(found, two_layers_in_numpy(**inputs_for(seed)))


def test_threads_on_their_own_streams_share_two_models(on_gpu, static):
    on_gpu(child_shares_between_threads, static.path)


def child_uses_the_second_gpu(path, locks):
    arrays = inputs_for(0)

    def serve(cuda_graph, make=np.copy):
        with tcsched.load(path, "gpu:1", cuda_graph) as loaded:
            for _ in range(2):
                found = loaded({name: make(array) for name, array in arrays.items()})
                assert_outputs(found, two_layers_in_numpy(**arrays))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(serve, True).result()
    serve(False, torch_like(open_device(1).stream, 1))
    assert [each.name for each in locks.iterdir()] == ["gpu1.lock"], "GPU 0 may be somebody else's"
    with open_device(0).current():
        serve(True, cupy_like(open_device(1).stream, 1))
        assert current_context() == int(open_device(0).context)
    serve(False, lambda array: uploaded({"": array}, 1)[""])
    with pytest.raises(Refused, match=r"compiled for sm_90a, and the T4 .* is sm_75"):
        tcsched.load(path)


def test_a_model_on_the_second_gpu_leaves_the_first_alone(static, tmp_path):
    on_mock(child_uses_the_second_gpu, static.path, tmp_path, gpu="t4", second_gpu="h100", exclusive_locks=tmp_path)


def child_decodes(path):
    with tcsched.load(path) as loaded:
        wanted = integers(1, 64)
        cache, before = uploaded({"x": wanted})["x"], driver_counts()
        for step in range(5):
            new = integers(1, 64, seed=step, limit=1)
            cache = loaded({"y": new, "x": cache})["output_0"]
            wanted = decoder_in_numpy(wanted, new)["output_0"]
        counts = driver_counts() - before
        np.testing.assert_array_equal(cache.numpy(), wanted)

        # `output_1` is the input x itself, and `output_0` is written over it first.
        arrays = inputs_for(0, 3, 2)
        room = uploaded({"x": np.concatenate([arrays["x"], arrays["y"]])})["x"]
        found = loaded(
            {"x": room._create_view((3, 64)), "y": arrays["y"][:1]}, {"output_0": room._create_view((4, 64))}
        )
        assert_outputs(found, decoder_in_numpy(arrays["x"], arrays["y"][:1]))
        # A view that starts 2 bytes in.
        found = loaded({"x": room._create_view((2, 64), None, 2), "y": arrays["y"]})
        assert_outputs(found, decoder_in_numpy(room.numpy().ravel()[1:129].reshape(2, 64), arrays["y"]))
    return counts


def test_a_cache_stays_on_the_device_while_tokens_come_from_the_host(on_gpu, dynamic):
    counts = on_gpu(child_decodes, dynamic.path)
    assert (counts["bytes_to_host"], counts["bytes_to_device"], counts["graph_instantiations"]) == (0, 5 * 128, 0)


def child_slices_by_a_value(path):
    with tcsched.load(path) as loaded:
        return [loaded({"x": np.array([rows, 2])})["output"].shape for rows in (1, 3, 0, 3, 1)]


def test_a_shape_that_depends_on_values_is_never_captured(on_gpu, tmp_path):
    import tvm
    from tvm import relax

    def body(x):
        builder, sizes = relax.BlockBuilder.current(), [tvm.tirx.Var(name, "int64") for name in "ab"]
        shape = builder.emit(op.tensor_to_shape(op.abs(x)))
        builder.match_cast(shape, relax.ShapeType(sizes))
        return op.broadcast_to(op.sum(x), sizes)

    compiled = tcsched.compile(model(body, ((2,), "int64")), "h100", tmp_path / "values.so")
    assert on_gpu(child_slices_by_a_value, compiled.path) == [(1, 2), (3, 2), (0, 2), (3, 2), (1, 2)]


FAULTS = """
import sys
sys.modules["torch"] = None
import numpy as np, tcsched
model = tcsched.load(sys.argv[1])
try:
    model({name: np.zeros(each.shape, each.dtype) for name, each in model.inputs.items()})
except tcsched.TcschedError as error:
    print(error)
model.close()
"""


def test_after_a_kernels_fault_the_process_ends_cleanly(static, tmp_path):
    write_without_barriers(static.path, tmp_path / "broken.so")
    environment = mock_driver_environment("h100")
    done = subprocess.run([sys.executable, "-c", FAULTS, tmp_path / "broken.so"], env=environment, capture_output=True)
    assert (done.returncode, b"CUDA_ERROR_LAUNCH_FAILED" in done.stdout) == (0, True), done.stderr
