"""Helpers for code that runs in a process on the mock driver."""

import ctypes

import pytest

from tcsched._cuda.driver import checked
from tcsched._runtime.gpu import open_device
from tcsched.emulator._driver import MockProcess, mock_driver_environment
from tcsched.emulator._driver.child import call_in_environment

STORE_SEVEN = b"""
.version 8.0
.target sm_80
.address_size 64
.visible .entry store(.param .u64 target) {
  .reg .b64 %rd<2>;
  .reg .b32 %r<2>;
  ld.param.u64 %rd1, [target];
  mov.u32 %r1, 7;
  st.global.u32 [%rd1], %r1;
  ret;
}
\0"""


def on_mock(function, *args, gpu="a100", **options):
    return call_in_environment(mock_driver_environment(gpu, **options), function, *args)


def mock_gpu_fixture(gpu, **options):
    """A fixture that calls functions in one process on the mock driver, which a module's tests share."""

    @pytest.fixture(scope="module")
    def fixture():
        process = MockProcess(environment=mock_driver_environment(gpu, **options))
        yield process.call
        process.stop()

    return fixture


def status_of(result):
    return result[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def launch(cuda, function, address, grid=(1, 1, 1), block=(1, 1, 1), shared_bytes=0, stream=0):
    return cuda.cuLaunchKernel(function, *grid, *block, shared_bytes, stream, ((address,), (ctypes.c_void_p,)), 0)


def store_seven(device):
    with device.current():
        module = checked(device.cuda.cuModuleLoadData(STORE_SEVEN), "loading")
        return checked(device.cuda.cuModuleGetFunction(module, b"store"), "finding")


def new_stream(ordinal=0, *, blocking=False):
    device = open_device(ordinal)
    with device.current():
        return int(checked(device.cuda.cuStreamCreate(int(not blocking)), "making a stream"))


def write_later(address, array, stream, ordinal=0):
    """The values arrive only in the stream's order."""
    device = open_device(ordinal)
    with device.current():
        checked(device.cuda.cuMemcpyHtoDAsync(address, array, array.nbytes, stream), "copying")


def plant_fault(stream):
    """Enqueues a kernel that writes outside all memory. Nothing fails until something waits for it."""
    device = open_device()
    with device.current():
        checked(launch(device.cuda, store_seven(device), 256, stream=stream), "launching")


def current_context():
    return int(open_device().cuda.cuCtxGetCurrent()[1] or 0)
