"""Calling a kernel with NumPy arrays, on the emulator."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcsched._base.errors import Failed, Refused
from tcsched._cuda.driver import NoGpu, local_device
from tcsched._runtime.emulated import emulate
from tcsched._runtime.program import Pointer, Scalar, TensorMap
from tcsched._workloads.samples import mismatch, sample_inputs
from tcsched.emulator import KernelFault
from tests.runtime.kernels import CASES, assert_right, inputs_of, kernel_of


def test_the_cases_cover_every_kind_of_launch():
    launches = [launch for name in CASES for launch in kernel_of(name).launches]
    assert {type(argument) for launch in launches for argument in launch.args} == {Pointer, Scalar, TensorMap}
    assert kernel_of("opt_in").launches[0].shared_bytes > 48 * 1024
    assert kernel_of("workspace").workspace_bytes and kernel_of("tensor_maps_split").workspace_bytes


@pytest.mark.parametrize("name", CASES)
def test_the_emulator_gives_the_right_result(name):
    assert_right(name, kernel_of(name)(*inputs_of(name), device="emulator"))


def shifted(array):
    storage = np.empty(array.size + 1, array.dtype)
    storage[1:] = array.ravel()
    return storage[1:].reshape(array.shape)


VIEWS = [np.asfortranarray, shifted, lambda a: a[::-1].copy()[::-1], lambda a: np.repeat(a, 2, axis=1)[:, ::2]]


@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_right_result_and_stay_unchanged(view):
    inputs = [view(array) for array in inputs_of("plain")]
    assert_right("plain", kernel_of("plain")(*inputs, device="emulator"))
    for array, original in zip(inputs, inputs_of("plain"), strict=True):
        assert array.flags.writeable and np.array_equal(array, original)


def test_one_array_may_be_both_operands():
    x = emulate(kernel_of("extents"), inputs_of("extents")).output[:, :32].copy() % 3
    output = kernel_of("extents")(x, x, device="emulator")
    np.testing.assert_array_equal(output, x.astype("float32") @ x.transpose(0, 2, 1))


@settings(max_examples=10)
@given(st.integers(1, 4), st.integers(1, 200))
def test_run_time_extents_are_read_from_the_shapes(b, m):
    workload = kernel_of("extents").workload.at(b=b, m=m)
    inputs = sample_inputs(workload, exact=True)
    assert mismatch(workload, inputs, kernel_of("extents")(*inputs, device="emulator"), exact=True) is None


@pytest.mark.parametrize("device", ["emulator", "gpu"])
@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("plain", lambda x, w: [x], r"takes 2 inputs \(x, w\), not 1"),
        ("plain", lambda x, w: [x.astype("float32"), w], "x is float32, but .* takes float16"),
        ("plain", lambda x, w: [x, w.astype(">f2")], "w is >f2"),
        ("plain", lambda x, w: [x, w.T], r"w has shape \[64, 24\], but .* takes \[24, 64\]"),
        ("plain", lambda x, w: [x[None], w], r"x has shape \[1, 40, 64\]"),
        ("plain", lambda x, w: [x.tolist(), w], "NumPy array, not list"),
        ("plain", lambda x, w: [np.ma.masked_equal(x, 0), w], "not MaskedArray"),
        ("extents", lambda x, w: [x, w[:2]], r"w has shape \[2, 32, 32\], but .* takes \[b=3, 32, 32\]"),
        ("extents", lambda x, w: [x[:, :0], w], "m=0 is out of range"),
    ],
)
def test_wrong_inputs_are_refused_before_any_device_is_used(name, spoil, words, device):
    with pytest.raises(Refused, match=words):
        kernel_of(name)(*spoil(*inputs_of(name)), device=device)


def test_an_unknown_device_is_refused():
    with pytest.raises(Refused, match="Did you mean 'emulator'"):
        kernel_of("plain")(*inputs_of("plain"), device="emulate")


def test_without_a_gpu_the_error_points_to_the_emulator():
    try:
        local_device()
    except NoGpu:
        with pytest.raises(Refused, match='device="emulator"') as caught:
            kernel_of("plain")(*inputs_of("plain"))
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    else:
        pytest.skip("this machine has a GPU")


def test_outputs_that_no_block_writes_are_reported():
    kernel = kernel_of("extents")
    with pytest.raises(Failed, match="outputs unwritten"):
        kernel.with_first_launch(grid=(1, 1, 1))(*inputs_of("extents"), device="emulator")


def test_the_gpus_shared_memory_limit_applies():
    with pytest.raises((KernelFault, Refused), match="shared"):
        kernel_of("plain").with_first_launch(shared_bytes=200 * 1024)(*inputs_of("plain"), device="emulator")


def test_chosen_blocks_run_alone_and_are_counted():
    kernel, inputs = kernel_of("extents"), inputs_of("extents")
    whole, part = emulate(kernel, inputs), emulate(kernel, inputs, blocks=lambda index, grid: [0])
    written = part.runs[0].written(part.output)
    assert 0 < len(written) < part.output.size
    np.testing.assert_array_equal(part.output.ravel()[written], whole.output.ravel()[written])
    assert 0 < part.runs[0].counters.macs < kernel.workload.at(b=3, m=131).macs <= whole.runs[0].counters.macs
