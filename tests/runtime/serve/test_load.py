"""`tcsched.load` in the emulator."""

import lzma
import os
import pickle
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Failed, Refused
from tcsched._runtime.serve.emulated import _process_for, emulated_gpu
from tcsched.emulator._driver import driver_counts
from tests.release.models import MODELS, whole_numbers
from tests.release.support import FIRST_RELEASE
from tests.runtime.serve.models import (
    ROWS,
    assert_outputs,
    decoder_in_numpy,
    inputs_for,
    two_layers_in_numpy,
    write_without_barriers,
)


@pytest.fixture(scope="module")
def loaded(static):
    with tcsched.load(static.path, "emulator") as model:
        yield model


def process_of(model):
    return _process_for(emulated_gpu(model._manifest))


def test_threads_share_a_model_and_earlier_results_stay_valid(loaded):
    calls = [inputs_for(seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(loaded, calls))
    for inputs, found in zip(calls, results, strict=True):
        assert_outputs(found, two_layers_in_numpy(**inputs))


def test_it_describes_its_tensors_and_runs_at_every_size(dynamic):
    with tcsched.load(dynamic.path, "emulator") as model:
        assert list(map(str, model.inputs.values())) == ["x: float16[past, 64]", "y: float16[new, 64]"]
        assert [each.shape for each in model.outputs.values()] == [("past + new", 64), ("past", 64), ("new", 0)]
        assert model.outputs["output_0"].ranges == {"past": (1, None), "new": (1, 8)}
        for rows in ((1, 1), (70, 8), (3, 2)):
            inputs = inputs_for(0, *rows)
            assert_outputs(model(inputs), decoder_in_numpy(**inputs))
        with pytest.raises(Refused, match=r"new has size 9.*1 to 8"):
            model(inputs_for(0, 4, 9))
    with pytest.raises(Refused, match="closed"):
        model(inputs)


def test_out_is_written_and_returned_and_the_rest_is_new(loaded):
    inputs = inputs_for(1)
    wanted = two_layers_in_numpy(**inputs)
    found = loaded({"x": np.asfortranarray(inputs["x"]), "y": inputs["y"]}, out={"output_0": inputs["y"]})
    assert found["output_0"] is inputs["y"]
    assert_outputs(found, wanted)


def test_pytorch_tensors_come_back_as_such(loaded):
    torch = pytest.importorskip("torch")
    inputs = inputs_for(2)
    found = loaded({name: torch.from_numpy(array.T.copy()).T for name, array in inputs.items()})
    assert all(isinstance(tensor, torch.Tensor) for tensor in found.values())
    assert_outputs(found, two_layers_in_numpy(**inputs))
    with pytest.raises(Refused, match=r"'x'.*requires a gradient"):
        loaded({**inputs, "x": torch.from_numpy(inputs["x"]).requires_grad_()})


SHARED = np.full((ROWS, 64), 7, "float16")


@pytest.mark.parametrize(
    ("out", "words"),
    [
        ({"output_3": SHARED}, "unknown output 'output_3'"),
        ({"output_0": SHARED, "output_1": np.zeros(ROWS, "float32")}, r"is float32\[24\].*gives float16\[24\]"),
        ({"output_0": SHARED[1:]}, r"is float16\[23, 64\]"),
        ({"output_1": SHARED[:, 0]}, "not contiguous"),
        ({"output_0": np.frombuffer(bytes(SHARED), "float16").reshape(ROWS, 64)}, "read-only"),
        ({"output_0": SHARED, "output_1": SHARED[3, :ROWS]}, "overlap"),
        ({"output_0": [1]}, "must be a tensor"),
        (SHARED, "out is a dict"),
    ],
)
def test_a_bad_out_is_refused_and_nothing_is_written(loaded, out, words):
    with pytest.raises(Refused, match=words):
        loaded(inputs_for(0), out)
    assert (SHARED == 7).all()


def test_bad_arguments_are_refused(loaded, static):
    for inputs in ([SHARED, SHARED], SHARED, None):
        with pytest.raises(Refused, match=r"a dict by the model's names \('x', 'y'\)"):
            loaded(inputs)
    with pytest.raises(Refused, match="unknown input 'z'"):
        loaded({**inputs_for(0), "z": SHARED})
    with pytest.raises(Refused, match="unknown device 'cuda'"):
        tcsched.load(static.path, "cuda")
    with pytest.raises(Refused, match="path of a compiled model"):
        tcsched.load(static.report)


def test_models_share_one_process_and_give_their_memory_back(loaded, static):
    loaded(inputs_for(0))
    process = process_of(loaded)
    pid, before = process.call(os.getpid), process.call(driver_counts)["bytes_in_use"]
    for _ in range(2):
        tcsched.load(static.path, "emulator")(inputs_for(0))
    assert (process.call(os.getpid), process.call(driver_counts)["bytes_in_use"]) == (pid, before)


def test_a_fault_fails_its_own_call_alone(loaded, static, tmp_path):
    write_without_barriers(static.path, tmp_path / "broken.so")
    with tcsched.load(tmp_path / "broken.so", "emulator") as model, pytest.raises(Failed, match="model failed"):
        model(inputs_for(0))
    assert_outputs(loaded(inputs_for(3)), two_layers_in_numpy(**inputs_for(3)))


def test_the_result_of_compile_loads_once_and_can_still_be_pickled(static):
    for seed in range(2):
        assert_outputs(static(inputs_for(seed), device="emulator"), two_layers_in_numpy(**inputs_for(seed)))
    assert list(static._loaded) == ["emulator"]
    assert pickle.loads(pickle.dumps(static)) == static


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the release compiled these for an x86-64 host")
def test_a_library_of_the_release_is_replayed_as_a_graph(tmp_path):
    old, path = MODELS["h100-split-k"], tmp_path / "old.so"
    path.write_bytes(lzma.decompress((FIRST_RELEASE / "models" / "h100-split-k.xz").read_bytes()))
    with tcsched.load(path, "emulator") as model:
        before = process_of(model).call(driver_counts)
        x = whole_numbers(old.shapes[0], old.dtype)
        for given in (x, x[::-1], -x):
            np.testing.assert_equal(model({"x": given}), old.expected(given))
        assert (process_of(model).call(driver_counts) - before)["graph_launches"] == 2
