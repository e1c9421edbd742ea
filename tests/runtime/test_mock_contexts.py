"""The mock driver's GPUs, contexts and streams. Functions named `child_...` run in a process on it."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tcsched._cuda.driver import DRIVER_LIBRARY, CudaError, checked
from tcsched._runtime.gpu import open_device
from tcsched.emulator._driver import MockProcess, mock_driver_environment
from tests.runtime.on_mock import current_context, launch, new_stream, on_mock, status_of, store_seven

LEGACY, PER_THREAD = 0, 2
NOT_INITIALIZED, UNAVAILABLE = 3, 46


def child_mixes_contexts():
    first, second = open_device(0), open_device(1)
    cuda, function, address = first.cuda, store_seven(first), first.allocate(4)
    with first.current():
        event = checked(cuda.cuEventCreate(0), "making an event")
        assert status_of(launch(cuda, function, address, stream=second.stream)) == "INVALID_HANDLE"
        assert status_of(cuda.cuEventRecord(event, second.stream)) == "INVALID_HANDLE"
        checked(launch(cuda, function, address, stream=first.stream), "launching")
        checked(cuda.cuEventRecord(event, first.stream), "recording")
        with second.current():
            assert status_of(launch(cuda, function, address)) == "INVALID_HANDLE"
            assert status_of(cuda.cuMemsetD8Async(address, 0, 4, 0)) == "INVALID_VALUE"
            assert ThreadPoolExecutor().submit(current_context).result() == 0
        assert current_context() == int(first.context)
    # Waits and copies do cross from one GPU to another.
    assert second.download(address, (1,), "int32") == -1
    with second.current():
        checked(cuda.cuStreamWaitEvent(second.stream, event, 0), "waiting")
    assert second.download(address, (1,), "int32") == 7

    if not (child := os.fork()):
        os._exit(ctypes.CDLL(DRIVER_LIBRARY).cuInit(0))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == NOT_INITIALIZED

    with second.current():
        checked(launch(cuda, store_seven(second), address), "launching")
        own = second.allocate(4)
        for free in (lambda: cuda.cuMemFree(own), lambda: cuda.cuEventDestroy(event)):
            with pytest.raises(CudaError, match="out of bounds"):
                checked(free(), "freeing")


def test_handles_and_memory_belong_to_one_context_and_frees_fail_after_a_fault():
    on_mock(child_mixes_contexts)


def child_orders():
    device = open_device()
    cuda, function = device.cuda, store_seven(device)
    cuda.cuCtxSetCurrent(device.context)
    blocking, other_blocking, free = new_stream(blocking=True), new_stream(blocking=True), new_stream()

    def sees(writer, reader, between=lambda: None):
        address, value = device.allocate(4), np.zeros(1, "int32")
        checked(launch(cuda, function, address, stream=writer), "launching")
        between()
        checked(cuda.cuMemcpyDtoHAsync(value, address, 4, reader), "copying")
        return value[0] == 7

    for one, other in ((LEGACY, blocking), (LEGACY, PER_THREAD), (free, free)):
        assert sees(one, other) and sees(other, one)
    for one, other in ((LEGACY, free), (blocking, other_blocking), (PER_THREAD, blocking)):
        assert not sees(one, other) and not sees(other, one)
    assert sees(free, LEGACY, cuda.cuCtxSynchronize) and sees(free, LEGACY, lambda: device.free(device.allocate(4)))
    doomed = new_stream()
    assert not sees(doomed, LEGACY, lambda: cuda.cuStreamDestroy(doomed))

    start, end = (checked(cuda.cuEventCreate(0), "making an event") for _ in range(2))
    assert sees(free, LEGACY, lambda: (cuda.cuEventRecord(start, free), cuda.cuStreamWaitEvent(LEGACY, start, 0)))
    assert not sees(free, LEGACY, lambda: cuda.cuEventSynchronize(start)), "it was recorded before the launch"
    assert status_of(cuda.cuEventElapsedTime(start, end)) == "INVALID_HANDLE"
    cuda.cuEventRecord(end, free)
    assert status_of(cuda.cuEventElapsedTime(start, end)) == "NOT_READY"

    # Pageable memory is read before the call returns, and page-locked memory only when the stream gets there.
    address, pageable = device.allocate(8), np.ones(1, "int32")
    locked = (ctypes.c_int32 * 1).from_address(checked(cuda.cuMemAllocHost(4), "allocating"))
    cuda.cuMemcpyHtoD(address, pageable, 4)
    cuda.cuMemcpyHtoDAsync(address + 4, ctypes.addressof(locked), 4, LEGACY)
    pageable[0] = locked[0] = 2
    assert device.download(address, (2,), "int32").tolist() == [-1, -1], "our stream does not wait for the default one"
    cuda.cuMemcpyDtoHAsync(ctypes.addressof(locked), address, 4, LEGACY)
    assert locked[0] == 2
    device.synchronize(LEGACY)
    assert (locked[0], device.download(address, (2,), "int32").tolist()) == (1, [1, 2])

    large = np.arange(2**19, dtype="int32")
    device.upload(address := device.allocate(large.nbytes), large)
    np.testing.assert_array_equal(device.download(address, large.shape, "int32"), large)


def test_work_runs_only_when_the_order_of_streams_demands_it():
    on_mock(child_orders)


def child_names():
    cuda, count, name = ctypes.CDLL(DRIVER_LIBRARY), ctypes.c_int(), ctypes.create_string_buffer(99)
    cuda.cuInit(0)
    cuda.cuDeviceGetCount(ctypes.byref(count))
    return [cuda.cuDeviceGetName(name, 99, device) or name.value.split()[0] for device in range(count.value)]


@pytest.mark.parametrize(
    ("visible", "names"), [(None, [b"A100", b"T4"]), ("1,0", [b"T4", b"A100"]), ("1,2,0", [b"T4"]), ("-1", [])]
)
def test_cuda_visible_devices_is_the_childs_own(visible, names, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert on_mock(child_names, second_gpu="t4", visible=visible) == names


def child_opens(device):
    cuda = ctypes.CDLL(DRIVER_LIBRARY)
    return cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)


def test_in_exclusive_process_mode_a_gpu_has_one_process_at_a_time(tmp_path):
    first, second = (
        MockProcess(environment=mock_driver_environment("a100", exclusive_locks=tmp_path, visible=visible))
        for visible in ("0,1", "1,0")
    )
    assert [first.call(child_opens, 0), second.call(child_opens, 1), second.call(child_opens, 0)] == [0, UNAVAILABLE, 0]
    first.stop()
    assert second.call(child_opens, 1) == 0
    second.stop()
