"""The code that drives a GPU, run on the mock driver. Functions named `child_...` run in a process on it."""

import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tcsched._cuda import CudaError, NoGpu, local_device
from tcsched._errors import Failed, Refused
from tcsched._gpus import GPUS, resolve_gpu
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
    with pytest.raises(NoGpu, match="no GPU 1"):
        open_device(1)
    assert not launch_counts()
    return plain(*inputs)


def test_misfits_are_refused_before_a_launch_and_a_later_minor_arch_runs():
    plain = kernel_of("plain")
    greedy = dataclasses.replace(plain, launches=(dataclasses.replace(plain.launches[0], shared_bytes=2**17),))
    output = call_on_mock_driver("a10", child_refusals, plain, inputs_of("plain"), kernel_of("tensor_maps"), greedy)
    assert_right("plain", output)


def test_an_old_driver_is_refused():
    with pytest.raises(NoGpu, match=r"supports CUDA 12\.8, .* 580 or later"):
        call_in_environment(mock_driver_environment("a100", driver_version=12080), local_device)


def child_faults(kernel, inputs):
    shorter = dataclasses.replace(kernel, workload=dataclasses.replace(kernel.workload, m=39))
    with pytest.raises(Failed, match="wrote past the end of out"):
        shorter(inputs[0][:39], inputs[1])
    device = open_device()
    with pytest.raises(CudaError, match="out of bounds"):
        LoadedKernel(device, kernel).launch([device.allocate(16) for _ in range(3)])
    with pytest.raises(CudaError, match="out of bounds"):
        kernel(*inputs)


def test_an_overrun_and_a_fault_are_reported_and_the_fault_lasts():
    call_on_mock_driver("a100", child_faults, kernel_of("plain"), inputs_of("plain"))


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
        results = []
        for seconds in ([1e-3], [40e-6, 40e-6, 40e-6, 1e-3, *[150e-6, 200e-6, 250e-6] * 3]):
            clock = itertools.cycle(seconds)
            timing._seconds_between = lambda device, start, end, clock=clock: next(clock)
            before = launch_counts().total()
            results.append((staged.time(budget_seconds=0), launch_counts().total() - before))
        return results, staged.wall_time(budget_seconds=0).samples, staged.run()


def test_timing_is_refused_on_the_mock_driver_and_replays_short_kernels_as_a_graph():
    kernel = kernel_of("tensor_maps")
    (long, short), wall_samples, output = call_on_mock_driver("h100", child_times, kernel, inputs_of("tensor_maps"))
    first, probes, warm_up, samples = 1, 3, 2, 5
    assert long == (timing.Timing(1e-3, 0, samples, 1), first + probes + warm_up + samples)
    assert short[1] == first + probes + 5 * (warm_up + samples)
    assert (short[0].seconds, short[0].spread, short[0].calls_per_sample) == pytest.approx((40e-6, 0.5, 5))
    assert wall_samples == samples
    assert_right("tensor_maps", output)
