"""Timing work on a GPU with CUDA events.

Before each sample the L2 cache is overwritten. That also keeps the GPU busy while the host enqueues the sample, so the
host's delay is not counted. A pair of events costs microseconds, so short work is captured several times in one
graph, each time on its own copy of the tensors, which therefore are all still cold.
"""

import contextlib
import ctypes
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

from tcsched._base.errors import Refused
from tcsched._cuda.driver import DRIVER_LIBRARY, checked
from tcsched._runtime.gpu import Device

Call: TypeAlias = Callable[[], object]  # enqueues the work once, on the device's stream
Capture: TypeAlias = Callable[[Device, Sequence[Call]], AbstractContextManager[Call]]

_LEAST_FLUSH_BYTES = 256 * 2**20
_SAMPLE_SECONDS = 200e-6  # work shorter than this is repeated in a graph until it is this long
_MOST_COPIES = 32
_FEWEST_SAMPLES, _MOST_SAMPLES = 5, 200
_PROBES = 3


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median
    spread: float  # the interquartile range, as a share of the median
    samples: int
    calls_per_sample: int  # above 1, they were replayed as a graph


@contextlib.contextmanager
def captured(device: Device, calls: Sequence[Call]) -> Iterator[Call]:
    """A call that replays `calls` as one CUDA graph."""
    runnable = device.capture(device.stream, lambda: [call() for call in calls])
    try:
        yield lambda: checked(device.cuda.cuGraphLaunch(runnable, device.stream), "replaying a graph")
    finally:
        device.cuda.cuGraphExecDestroy(runnable)


def time_calls(
    device: Device,
    call_on_copy: Callable[[int], Call],
    *,
    budget_seconds: float = 0.05,
    capture: Capture = captured,
    most_copies: int = _MOST_COPIES,
) -> Timing:
    """Time one call. `call_on_copy(i)` gives it on the i-th copy of its tensors, and is asked once for each i."""
    _require_clock(device)
    with device.current(), contextlib.ExitStack() as held:
        calls = [call_on_copy(0)]
        calls[0]()  # the first launch also loads the code
        probes, cycle = _sample(device, calls[0], _PROBES)
        copies = min(most_copies, _MOST_COPIES, math.ceil(_SAMPLE_SECONDS / max(min(probes), 1e-6)))
        work = calls[0]
        if copies > 1:
            calls += map(call_on_copy, range(1, copies))
            work = held.enter_context(capture(device, calls))
            cycle += _SAMPLE_SECONDS
        count = max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, int(budget_seconds / cycle)))
        warm_up = 1 + count // 4  # lets the clocks rise
        samples = _sample(device, work, warm_up + count)[0][warm_up:]
    return _summary(samples, copies)


def wall_time(device: Device, call: Call, *, budget_seconds: float = 0.05) -> Timing:
    """What a caller waits for one call and its result, by the host's clock. The cache stays warm."""
    _require_clock(device)
    samples: list[float] = []
    with device.current():
        while len(samples) < _PROBES + _FEWEST_SAMPLES or (
            len(samples) < _PROBES + _MOST_SAMPLES and sum(samples[_PROBES:]) < budget_seconds
        ):
            start = time.perf_counter()
            call()
            checked(device.cuda.cuStreamSynchronize(device.stream), "running on the GPU")
            samples.append(time.perf_counter() - start)
    return _summary(samples[_PROBES:], 1)


def time_in_a_row(device: Device, call: Call, count: int) -> tuple[list[float], float]:
    """The seconds of each of `count` calls that are enqueued back to back, and of them all. The cache stays warm."""
    _require_clock(device)
    with device.current(), _between_events(device, call, count) as pairs:
        return [_seconds_between(device, *pair) for pair in pairs], _seconds_between(device, pairs[0][0], pairs[-1][1])


def _require_clock(device: Device) -> None:
    if device.info.is_mock:
        raise Refused(f"the {device.info.name} is the emulator, which gives no times. Measure on a real GPU.")


def _summary(samples: Sequence[float], calls_per_sample: int) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(median / calls_per_sample, (high - low) / median, len(samples), calls_per_sample)


def _sample(device: Device, work: Call, count: int) -> tuple[list[float], float]:
    """The seconds of `count` cold runs, and the seconds from the end of one to the end of the next."""
    address, nbytes = _flush_buffer(device)

    def flush() -> None:
        checked(device.cuda.cuMemsetD32Async(address, 0, nbytes // 4, device.stream), "flushing the L2 cache")

    with _between_events(device, work, count, flush) as pairs:
        return [_seconds_between(device, *pair) for pair in pairs], _seconds_between(device, pairs[-2][1], pairs[-1][1])


@contextlib.contextmanager
def _between_events(device: Device, work: Call, count: int, prepare: Call = lambda: None) -> Iterator[list[Any]]:
    """Run `work` so many times, and give the pair of events around each run."""
    cuda, stream = device.cuda, device.stream
    with contextlib.ExitStack() as held:
        events = []
        for _ in range(2 * count):
            events.append(checked(cuda.cuEventCreate(0), "making an event"))
            held.callback(cuda.cuEventDestroy, events[-1])
        pairs = list(zip(events[::2], events[1::2], strict=True))
        for start, end in pairs:
            prepare()
            checked(cuda.cuEventRecord(start, stream), "recording an event")
            work()
            checked(cuda.cuEventRecord(end, stream), "recording an event")
        device.synchronize()
        yield pairs


def _seconds_between(device: Device, start: Any, end: Any) -> float:
    milliseconds = ctypes.c_float()
    status = _elapsed_time()(ctypes.byref(milliseconds), ctypes.c_void_p(int(start)), ctypes.c_void_p(int(end)))
    checked((status,), "reading an event's time")
    return milliseconds.value / 1000


@functools.cache
def _elapsed_time() -> Any:
    """cuda-bindings 13 knows only the second version of this function, which came with driver 570."""
    library = ctypes.CDLL(DRIVER_LIBRARY)
    return getattr(library, "cuEventElapsedTime_v2", None) or library.cuEventElapsedTime


@functools.cache
def _flush_buffer(device: Device) -> tuple[int, int]:
    nbytes = max(_LEAST_FLUSH_BYTES, 2 * device.info.l2_bytes)
    return device.allocate(nbytes), nbytes
