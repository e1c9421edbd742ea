"""A GPU as a device: its primary context, which PyTorch, CuPy and TVM also use, a stream and memory."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tcsched._base.locks import ForkSafeLock
from tcsched._cuda.driver import CudaError, checked, driver, local_device

_COLLECTOR_LOCK = ForkSafeLock()


class Device:
    """Addresses and streams are plain integers. Copies and fills are ordered on `stream`."""

    def __init__(self, ordinal: int) -> None:
        self.info = local_device(ordinal)
        self.cuda = driver()
        handle = checked(self.cuda.cuDeviceGet(ordinal), f"opening GPU {ordinal}")
        retained = self.cuda.cuDevicePrimaryCtxRetain(handle)
        if retained[0] == self.cuda.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE:
            raise CudaError(
                f"GPU {ordinal} is unavailable ({retained[0].name}), as it is when it is in exclusive-process mode, "
                "and another process has it. A program that has used the GPU keeps it, also from its own workers."
            )
        self.context = checked(retained, f"opening GPU {ordinal}")
        with self.current():
            # Our own stream does not wait for the default one.
            flags = int(self.cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream = int(checked(self.cuda.cuStreamCreate(flags), "making a stream"))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context this thread's current one, and then puts the caller's back."""
        checked(self.cuda.cuCtxPushCurrent(self.context), "entering the GPU's context")
        try:
            yield
        finally:
            self.cuda.cuCtxPopCurrent()

    def allocate(self, nbytes: int) -> int:
        with self.current():
            return int(checked(self.cuda.cuMemAlloc(nbytes), f"allocating {nbytes:,} bytes on the GPU"))

    def free(self, address: int) -> None:
        self.release(self.cuda.cuMemFree, address)

    def release(self, destroy: Callable[[Any], object], handle: Any) -> None:
        """Calls one of the driver's destructors. It reports nothing, since it also runs after a kernel's fault."""
        if not self.cuda.cuCtxPushCurrent(self.context)[0]:
            destroy(handle)
            self.cuda.cuCtxPopCurrent()

    def check_frees(self) -> None:
        """Call it before TVM frees memory, since it aborts if that fails. Like any free, this waits for the GPU."""
        with self.current():
            allocated = self.cuda.cuMemAlloc(1)
            if allocated[0] != self.cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                checked(self.cuda.cuMemFree(checked(allocated, "running on the GPU")), "running on the GPU")

    def has_faulted(self) -> bool:
        """Waits for the GPU. After a kernel's fault, every driver call of the process fails."""
        try:
            self.check_frees()
        except CudaError as error:
            return "STREAM_CAPTURE" not in str(error)
        return False

    def upload(self, address: int, array: np.ndarray) -> None:
        source = np.ascontiguousarray(array)
        with self.current():
            result = self.cuda.cuMemcpyHtoDAsync(address, source.ctypes.data, source.nbytes, self.stream)
            checked(result, "copying to the GPU")
        self.synchronize()

    def download(self, address: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        array = np.empty(shape, dtype)
        with self.current():
            result = self.cuda.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.stream)
            checked(result, "copying from the GPU")
        self.synchronize()
        return array

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self.current():
            checked(self.cuda.cuMemcpyDtoDAsync(target, source, nbytes, self.stream), "copying on the GPU")

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        with self.current():
            checked(self.cuda.cuMemsetD8Async(address, byte, nbytes, self.stream), "filling GPU memory")

    def capture(self, stream: int, enqueue: Callable[[], object]) -> Any:
        """What `enqueue` puts on `stream`, as an executable CUDA graph. None of it has run. The caller destroys it."""
        cuda = self.cuda
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with contextlib.ExitStack() as held:
            with _collector_paused():
                checked(cuda.cuStreamBeginCapture(stream, mode), "starting a graph")
                try:
                    enqueue()
                finally:
                    status, graph = cuda.cuStreamEndCapture(stream)
                    if not status:
                        held.callback(cuda.cuGraphDestroy, graph)
            checked((status,), "capturing a graph")
            return checked(cuda.cuGraphInstantiate(graph, 0), "building a graph")

    def synchronize(self, stream: int | None = None) -> None:
        """Waits for our stream, or the given one. This is where a kernel's fault shows."""
        with self.current():
            checked(self.cuda.cuStreamSynchronize(self.stream if stream is None else stream), "running on the GPU")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing some other tensor would end a capture. Threads take turns, since they share Python's collector."""
    with _COLLECTOR_LOCK:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


_DEVICES: dict[int, Device] = {}


def open_device(ordinal: int = 0) -> Device:
    """The one Device for a GPU. Raises NoGpu."""
    return _DEVICES.get(ordinal) or _DEVICES.setdefault(ordinal, Device(ordinal))
