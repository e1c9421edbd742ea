"""A persistent grid follows the GPU that runs it, in every host. Functions named `child_...` run on the mock driver."""

import ctypes
import functools

import numpy as np
import pytest

import tcsched
from tcsched._runtime.call import call_kernel
from tcsched._runtime.emulated import emulate
from tcsched._runtime.gpu import open_device
from tcsched._tools.export.source import function_name
from tcsched._tools.export.write import write_kernels
from tcsched.emulator._driver import MockProcess, driver_counts, mock_driver_environment
from tests.compiler.passes.models import integers, model, op
from tests.tools.export.test_functions import compile_library

SPEC = "dense:m=768,n=176,k=64"  # 132 tiles
CONFIG = {"template": "wgmma", "block_m": 64, "block_n": 16, "warps_m": 4, "stages": 2, "split_k": 1}
X, W = integers(768, 64), integers(176, 64, seed=1)
BLOCKS = {"h100-pcie": 66, "h100": 132}  # two even waves on 114 SMs, and one on 132


@functools.cache
def kernel_for(gpu):
    return tcsched.build(SPEC, gpu, CONFIG)


@pytest.fixture(scope="module")
def on_both_gpus():
    first, second = BLOCKS
    process = MockProcess(environment=mock_driver_environment(first, second_gpu=second))
    yield process.call
    process.stop()


def child_counts(call, *args):
    results = []
    for ordinal in range(2):
        before = driver_counts()["blocks"]
        results.append((call(ordinal, *args), driver_counts()["blocks"] - before))
    return results


def child_calls_kernel(ordinal, kernel):
    return call_kernel(kernel, [X, W], "gpu", ordinal)


def child_calls_c(ordinal, library, name):
    device = open_device(ordinal)
    x, w, out = (device.allocate(size) for size in (X.nbytes, W.nbytes, 2 * len(X) * len(W)))
    device.upload(x, X)
    device.upload(w, W)
    with device.current():
        assert ctypes.CDLL(library)[name](*map(ctypes.c_void_p, (x, w, out, None, device.stream))) == 0
    return device.download(out, (len(X), len(W)), "float16")


def child_calls_model(ordinal, path):
    with tcsched.load(path, f"gpu:{ordinal}", cuda_graph=False) as loaded:
        (output,) = loaded({"x": X, "y": W}).values()
    return output


def through_the_driver(kernel, folder):
    return child_calls_kernel, kernel


def through_c(kernel, folder):
    write_kernels([kernel], folder, "net")
    return child_calls_c, compile_library(folder), function_name("net", kernel.workload)


def through_tvm(kernel, folder):
    with tcsched.strategy.register("*", "case", kernel.config), tcsched.strategy.pin("*", "case"):
        dense = model(lambda x, w: op.matmul(x, op.permute_dims(w)), X, W)
        return child_calls_model, tcsched.compile(dense, kernel.gpu, folder / "model.so").path


@pytest.mark.parametrize("host", [through_the_driver, through_c, through_tvm])
def test_one_build_gets_the_grid_of_each_gpu(host, on_both_gpus, tmp_path):
    outputs, blocks = zip(*on_both_gpus(child_counts, *host(kernel_for("h100"), tmp_path)), strict=True)
    assert list(blocks) == list(BLOCKS.values())
    for output in outputs:
        np.testing.assert_array_equal(output, X.astype("float32") @ W.T)


def test_the_emulator_plays_the_gpu_that_the_kernel_was_built_for():
    grids = []
    emulation = emulate(kernel_for("NVIDIA H100 PCIe"), [X, W], blocks=lambda _, grid: grids.append(grid))
    assert grids == [(BLOCKS["h100-pcie"], 1, 1)]
    np.testing.assert_array_equal(emulation.output, X.astype("float32") @ W.T)
