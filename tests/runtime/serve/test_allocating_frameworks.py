"""Outputs are written by their addresses, so a framework must have allocated exactly what was asked for."""

import contextlib
import os
import types

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._cuda.driver import NoGpu, local_device
from tests.compiler.passes.models import integers, model, op

X = integers(6, 40, dtype="float32", limit=100)


def statistics(x):
    return op.argmax(x, 1), op.negative(x), op.max(x), op.min(x)


def assert_right(outputs, x, to_numpy):
    for found, wanted in zip(outputs.values(), (x.argmax(1), -x, x.max(), x.min()), strict=True):
        np.testing.assert_array_equal(to_numpy(found), wanted, strict=True)


def array_class(empty, dtypes=("int64", "float32", "float16")):
    """A framework of the array API standard, in host memory, whose `empty` is this function of a shape and a dtype."""

    class Array:
        device = "cpu"

        def __init__(self, values):
            self.values, self.__dlpack__ = values, values.__dlpack__
            self.__dlpack_device__ = values.__dlpack_device__

        def __setitem__(self, index, source):
            self.values[index] = source.values

        def __array_namespace__(self):
            names = {name: name for name in dtypes}
            return types.SimpleNamespace(empty=lambda shape, dtype, device: Array(empty(shape, dtype)), **names)

    return Array


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    compiled = tcsched.compile(model(statistics, X), "h100", tmp_path_factory.mktemp("statistics") / "model.so")
    with tcsched.load(compiled.path, "emulator") as loaded:
        yield loaded


def narrowed(shape, dtype):
    return np.empty(shape, {"int64": "int32", "float16": "int8"}.get(dtype, dtype))


def test_a_framework_that_allocates_what_is_asked_gets_its_own_tensors(emulated):
    assert_right(emulated({"x": array_class(np.empty)(X.T.copy().T)}), X, lambda array: array.values)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (array_class(narrowed), r"int64\[6\] was asked for, and its framework gave int32\[6\]"),
        (array_class(lambda shape, dtype: np.empty(shape, dtype, order="F")), "not stored row by row"),
        (array_class(np.empty, ["float32"]), "cannot hold int64"),
    ],
)
def test_a_framework_that_allocates_something_else_is_refused(emulated, kind, words):
    with pytest.raises(Refused, match=words):
        emulated({"x": kind(X)})
    out = {name: np.empty(each.shape, each.dtype) for name, each in emulated.outputs.items()}
    assert_right(emulated({"x": kind(X)}, out), X, np.asarray)


def test_an_operator_refuses_such_a_framework_too():
    x = array_class(narrowed)(integers(16, 16))
    with pytest.raises(Refused, match=r"float16\[16, 16\] was asked for"):
        tcsched.dense(x, x, device="emulator")


@pytest.fixture(scope="module")
def loaded_on_gpu(tmp_path_factory):
    try:
        local_device()
    except NoGpu as reason:
        pytest.skip(str(reason))
    compiled = tcsched.compile(model(statistics, X), "local", tmp_path_factory.mktemp("statistics") / "model.so")
    with tcsched.load(compiled.path) as loaded:
        yield loaded


@contextlib.contextmanager
def jax_with_64_bits(jax, enabled):
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", enabled)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_jax_on_a_gpu(loaded_on_gpu):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of the GPU from later tests
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA support")
    with jax_with_64_bits(jax, False):
        x = jax.numpy.asarray(X)
        with pytest.raises(Refused, match=r"gave int32\[6\].*jax_enable_x64"):
            loaded_on_gpu({"x": x})
        assert_right(loaded_on_gpu({"x": x}, {"output_0": np.empty(6, "int64")}), X, np.asarray)
        halves = integers(32, 64)
        product = tcsched.dense(jax.numpy.asarray(halves), jax.numpy.asarray(halves))
        np.testing.assert_array_equal(np.asarray(product), halves.astype(float) @ halves.T)
    with jax_with_64_bits(jax, True):
        results = [loaded_on_gpu({"x": jax.numpy.asarray(X * factor)}) for factor in (1, -2, 3)]
        for factor, outputs in zip((1, -2, 3), results, strict=True):
            assert all(isinstance(output, jax.Array) for output in outputs.values())
            assert_right(outputs, X * factor, np.asarray)


@pytest.mark.gpu
def test_cupy_on_a_gpu(loaded_on_gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        results = [loaded_on_gpu({"x": cupy.asarray(X * factor)}) for factor in (1, -2)]
        results.append(loaded_on_gpu({"x": cupy.asarray(X.T.copy() * 3).T}))
        halves = integers(32, 64)
        product = tcsched.dense(cupy.asarray(halves), cupy.asarray(halves))
        stream.synchronize()
    for factor, outputs in zip((1, -2, 3), results, strict=True):
        assert_right(outputs, X * factor, cupy.ndarray.get)
    np.testing.assert_array_equal(product.get(), halves.astype(float) @ halves.T)
