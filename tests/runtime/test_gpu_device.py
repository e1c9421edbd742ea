"""The code that drives a GPU, run on the mock driver. Functions named `child_...` run in a process on it."""

import ctypes
import dataclasses
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from tcsched._base.errors import Failed, Refused
from tcsched._cuda.driver import CudaError, NoGpu, local_device
from tcsched._cuda.gpus import GPUS, resolve_gpu
from tcsched._runtime import timing
from tcsched._runtime.gpu import open_device
from tcsched._runtime.launcher import LoadedKernel
from tcsched._runtime.staged import StagedKernel
from tcsched._workloads.samples import mismatch, sample_inputs
from tcsched.emulator._driver import call_on_mock_driver, launch_counts, mock_driver_environment
from tcsched.emulator._driver.child import call_in_environment
from tests.runtime.kernels import assert_right, inputs_of, kernel_of, names_for


def child_calls(calls):
    outputs = [kernel(*inputs) for kernel, inputs in calls]
    device = open_device()
    assert not int(device.cuda.cuCtxGetCurrent()[1] or 0), "the caller's thread had no context, and must have none"
    with device.current():
        _, free, total = device.cuda.cuMemGetInfo()
    return outputs, launch_counts(), total - free, resolve_gpu("local")


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_every_kind_of_kernel_runs_and_leaves_nothing_behind(gpu, capfd):
    names = names_for(gpu)
    calls = [(kernel_of(name), [np.asfortranarray(array) for array in inputs_of(name)]) for name in names]
    outputs, counts, bytes_held, local = call_on_mock_driver(gpu, child_calls, calls)
    for name, output in zip(names, outputs, strict=True):
        assert_right(name, output)
    assert counts == {launch.name: 1 for name in names for launch in kernel_of(name).launches}
    assert (bytes_held, local) == (0, GPUS[gpu])
    assert "mock CUDA driver" in capfd.readouterr().err


def child_shares(kernel, jobs):
    device = open_device()
    loaded = LoadedKernel(device, kernel)

    def stage(job):
        extents, inputs = job
        spec = kernel.workload.output
        addresses = [device.allocate(size) for size in (*(a.nbytes for a in inputs), spec.nbytes_at(extents))]
        for address, array in zip(addresses, inputs, strict=False):
            device.upload(address, array)
        return addresses, extents

    def run(staged):
        addresses, extents = staged
        spec = kernel.workload.output
        device.fill(addresses[-1], 0xFF, spec.nbytes_at(extents))
        loaded.launch(addresses, device.stream, tuple(extents.values()))
        return device.download(addresses[-1], spec.shape_at(extents), spec.dtype)

    staged = list(map(stage, jobs))
    with ThreadPoolExecutor(2) as threads:
        for _ in range(3):  # addresses also come back
            outputs = list(threads.map(run, staged))
    return outputs


@pytest.mark.parametrize(
    ("name", "extents"),
    [("tensor_maps", [{}] * 12), ("extents", [{"b": 1 + i % 3, "m": 1 + 17 * i} for i in range(12)])],
)
def test_threads_share_a_kernel_with_changing_addresses_and_extents(name, extents):
    kernel = kernel_of(name)
    jobs = [(one, sample_inputs(kernel.workload.at(**one), exact=True, seed=i)) for i, one in enumerate(extents)]
    for (one, inputs), output in zip(jobs, call_on_mock_driver(kernel.gpu, child_shares, kernel, jobs), strict=True):
        assert mismatch(kernel.workload.at(**one), inputs, output, exact=True) is None


def child_refusals(plain, inputs, hopper, greedy):
    device = open_device()
    with pytest.raises(Refused, match=r"is for sm_90a, and the A10 .* is sm_86"):
        LoadedKernel(device, hopper)
    with pytest.raises(Refused, match=r"needs 131,072 bytes of shared memory, .* has 101,376"):
        LoadedKernel(device, greedy)
    base = device.allocate(2**16)
    for w in (base + 8194, 0):
        with pytest.raises(Refused, match=r"w is at .* aligned to 16 bytes"):
            LoadedKernel(device, plain).launch([base, w, base + 2**15])
    with pytest.raises(NoGpu, match="no GPU 2"):
        open_device(2)
    assert not launch_counts()
    return plain(*inputs)


def test_misfits_are_refused_before_a_launch_and_a_later_minor_arch_runs():
    plain = kernel_of("plain")
    greedy = plain.with_first_launch(shared_bytes=2**17)
    output = call_on_mock_driver("a10", child_refusals, plain, inputs_of("plain"), kernel_of("tensor_maps"), greedy)
    assert_right("plain", output)


def test_an_old_driver_is_refused():
    with pytest.raises(NoGpu, match=r"supports CUDA 11\.8, .* 525 or later"):
        call_in_environment(mock_driver_environment("a100", driver_version=11080), local_device)


def child_faults(kernel, inputs):
    shorter = dataclasses.replace(kernel, workload=dataclasses.replace(kernel.workload, m=39))
    with pytest.raises(Failed, match="wrote past the end of out"):
        shorter(inputs[0][:39], inputs[1])
    device = open_device()
    LoadedKernel(device, kernel).launch([device.allocate(16) for _ in range(3)], device.stream)
    with pytest.raises(CudaError, match="out of bounds"):
        device.synchronize()
    with pytest.raises(CudaError, match="out of bounds"):
        kernel(*inputs)


def test_an_overrun_and_a_fault_are_reported_and_the_fault_lasts():
    call_on_mock_driver("a100", child_faults, kernel_of("plain"), inputs_of("plain"))


class LaunchClock:
    """The driver, with events whose clock advances only as kernels run."""

    def __init__(self, cuda):
        self._cuda, self._launches_at, self.seconds_per_launch = cuda, {}, None

    def __getattr__(self, name):
        return getattr(self._cuda, name)

    def cuEventRecord(self, event, stream):
        self._launches_at[int(event)] = launch_counts().total()
        return self._cuda.cuEventRecord(event, stream)

    def elapsed_time_function(self):
        """In place of the driver's C function."""

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)
        def elapsed_time(milliseconds, start, end):
            milliseconds[0] = 1000 * (self._launches_at[end] - self._launches_at[start]) * self.seconds_per_launch
            return 0

        return elapsed_time


def child_times(kernel, inputs):
    device = open_device()
    with StagedKernel(device, kernel, inputs) as staged:
        for measure in (staged.time, staged.wall_time):
            with pytest.raises(Refused, match="gives no times"):
                measure()
        # Past that refusal, the driver itself has no time to give.
        timing._require_clock = lambda device: None
        small_buffer = device.allocate(1024), 1024
        timing._flush_buffer = lambda device: small_buffer
        with pytest.raises(CudaError, match="gives no times"):
            staged.time()
        # With a made-up clock, the rest of the method runs: its events, its copies and its graph.
        device.cuda = clock = LaunchClock(device.cuda)
        timing._elapsed_time = clock.elapsed_time_function
        timings = []
        for seconds_per_launch in (1e-3, 45e-6):
            clock.seconds_per_launch = seconds_per_launch
            timings.append(staged.time(budget_seconds=0))
        before = launch_counts().total()
        wall = staged.wall_time(budget_seconds=0)
        return timings, wall, launch_counts().total() - before, staged.run()


def test_timing_is_refused_on_the_mock_driver_and_replays_short_kernels_as_a_graph():
    kernel = kernel_of("tensor_maps")
    inputs = inputs_of("tensor_maps")
    (long, short), wall, wall_launches, output = call_on_mock_driver("h100", child_times, kernel, inputs)
    # The clock counts the launches that really ran, so a graph with too few or too many gives another time.
    assert (long.seconds, short.seconds) == pytest.approx((1e-3, 45e-6))
    assert long.calls_per_sample == 1 < short.calls_per_sample
    assert 1 < wall.samples < wall_launches, "warm-up calls are not samples"
    assert_right("tensor_maps", output)


def test_a_timing_is_the_median_of_its_samples_after_the_warm_up(monkeypatch):
    asked = []

    def sample(device, work, count):
        """Slow while the clocks rise, and then steady but for one outlier."""
        asked.append(count)
        steady = [1e-3, 2e-3, 3e-3, 4e-3, 100e-3]
        return ([1.0] * count + steady)[-count:], 1.0

    monkeypatch.setattr(timing, "_sample", sample)
    device = mock.MagicMock(**{"info.is_mock": False})
    found = timing.time_calls(device, lambda copy: lambda: None, budget_seconds=0)
    assert (found.seconds, found.spread) == pytest.approx((3e-3, (4 - 2) / 3))
    assert found.samples < asked[-1]


def child_captures_in_two_threads():
    """The second thread tries to begin during the first's capture, and looks at the collector once that has ended."""
    device, second_began, first_ended, collecting = open_device(), threading.Event(), threading.Event(), []

    def capture(enqueue):
        with device.current():
            _, stream = device.cuda.cuStreamCreate(device.cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            device.cuda.cuGraphExecDestroy(device.capture(int(stream), enqueue))

    def second():
        second_began.set()
        first_ended.wait(10)
        collecting.append(gc.isenabled())

    other = threading.Thread(target=capture, args=(second,))
    capture(lambda: (other.start(), second_began.wait(0.2)))
    first_ended.set()
    other.join()
    return [*collecting, gc.isenabled()]


def test_the_end_of_one_threads_capture_does_not_let_the_collector_into_anothers():
    assert call_on_mock_driver("a100", child_captures_in_two_threads) == [False, True]
