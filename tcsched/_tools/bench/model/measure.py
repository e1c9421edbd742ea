"""Timing a compiled model on a GPU: whole calls as `tcsched.load` makes them, and then each launch alone."""

import collections
import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from tcsched._base.steps import begin_step
from tcsched._cuda.tensors.layout import Layout
from tcsched._cuda.tensors.view import View, read_view
from tcsched._runtime.gpu import Device
from tcsched._runtime.model.manifest import BODY_PREFIX, WAIT, Manifest
from tcsched._runtime.model.usage import memory_of
from tcsched._runtime.serve.gpu import GpuSession
from tcsched._runtime.timing import Call, Timing, time_calls, time_in_a_row
from tcsched._tvm.runtime import cuda_device
from tcsched._tvm.tensors import empty, uploaded
from tcsched._tvm.vm import view_as

WARM_UP_SECONDS, BUDGET_SECONDS = 0.2, 3.0  # trtexec's defaults
FEWEST_SAMPLES, _MOST_SAMPLES = 100, 20_000  # a 99th percentile needs a hundred
_LAUNCH_BUDGET_SECONDS = 0.01
_FILL_SECONDS = 10.0  # a model whose inputs give the position never fills its cache
_MOST_COPIED_BYTES = 2**30  # a short launch may read a few rows of a huge table


def measure_model(
    path: Path,
    manifest: Manifest,
    inputs: Mapping[str, np.ndarray],
    sizes: Mapping[str, int],
    weights: Path | None = None,
) -> tuple[dict[str, Any], list[tuple[str, Timing]]]:
    """The measured fields of a `WholeModel`, and the time of each host function, in the order of their calls.

    Inputs and outputs stay on the GPU. The inputs are made up, so they may hold a bad index or a zero divisor.
    """
    begin_step("loading the model")
    session = GpuSession(path, manifest, 0, cuda_graph=True, checkpoint=weights, raises_errors=False)
    with contextlib.closing(session), session.device.current():
        device, library = session.device, session.library
        views = [read_view(name, uploaded(array, library.device)) for name, array in inputs.items()]
        like = read_view("", empty((1,), "uint8", library.device))
        outputs: list[View] = []

        def place(results: list[Layout]) -> list[View]:
            if not outputs:
                outputs.extend(map(like.new_tensor, results))
            return outputs

        call = functools.partial(session.call, views, place, device.stream)
        session.state.hold(sizes)
        call(True)  # it loads the kernels and allocates
        if manifest.state and manifest.errors:
            # A call's time grows with its cache. Once that is full, each call fails and leaves the state as it is.
            begin_step("filling the cache")
            end = time.perf_counter() + _FILL_SECONDS
            while not library.flags.are_set() and time.perf_counter() < end:
                call(True)
        begin_step("warming up")
        warm_up = _waited_for(call, WARM_UP_SECONDS, 1)
        begin_step("timing whole calls")
        waits = _waited_for(call, BUDGET_SECONDS / 6, FEWEST_SAMPLES // 10)
        count = min(max(FEWEST_SAMPLES, math.ceil(BUDGET_SECONDS / statistics.median(waits))), _MOST_SAMPLES)
        samples, total = time_in_a_row(device, functools.partial(call, False), count)
        figures = {
            **latency_figures(samples),
            "wall_seconds": statistics.median(waits),
            "calls_per_second": count / total,
            "warm_up_calls": 1 + len(warm_up),
            "cuda_graph": bool(session.graphs),
            "memory": {
                **memory_of(manifest, sizes),
                "weights": manifest.weight_bytes,
                "workspace": library.memory.workspace_bytes,
            },
        }
        arguments = [*session.step_inputs.prepared(views, device.stream)[0], *session.state.views]
        return figures, _time_each_function(session, manifest, [view.tensor for view in arguments])


def latency_figures(samples: list[float]) -> dict[str, float]:
    """From the seconds that each call takes on the GPU, when calls are enqueued back to back."""
    percentiles = statistics.quantiles(samples, n=100, method="inclusive")
    low, median, high, tail = (percentiles[percent - 1] for percent in (25, 50, 75, 99))
    spread = (high - low) / median if median else 0.0
    return {"seconds": median, "p99_seconds": tail, "spread": spread, "samples": len(samples)}


def _waited_for(call: Callable[[bool], None], seconds: float, fewest: int) -> list[float]:
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < fewest or time.perf_counter() < end:
        start = time.perf_counter()
        call(True)
        samples.append(time.perf_counter() - start)
    return samples


def _time_each_function(session: GpuSession, manifest: Manifest, inputs: list[Any]) -> list[tuple[str, Timing]]:
    """Each is timed just before the model calls it, since later its tensors' memory holds other values.

    One in a loop is timed once for each place that calls it, and not in every step.
    """
    untimed = collections.Counter(call.function for call in manifest.calls)
    timings: list[tuple[str, Timing]] = []
    device = session.device

    def before_and_after(function: Any, name: str, before: bool, _result: Any, *args: Any) -> None:
        launches = any(map(_is_on_gpu, args))
        if name.startswith(("vm.builtin.", BODY_PREFIX, WAIT)) or not launches:
            return
        if before and untimed.get(name) != 0:
            if name in untimed:
                untimed[name] -= 1
            begin_step(f"timing launch {len(timings) + 1}")
            timings.append((name, time_alone(device, function, args)))
        elif not before:
            device.synchronize()  # the host may read the result next, by a copy that does not wait for our stream

    session.library.machine["set_instrument"](before_and_after)
    session.library.run(inputs, device.stream)
    device.synchronize()
    return timings


def _is_on_gpu(argument: Any) -> bool:
    return isinstance(argument, tvm_ffi.Tensor) and argument.device.type == "cuda"


def time_alone(device: Device, function: Callable[..., object], arguments: Sequence[Any]) -> Timing:
    """A short launch is repeated in a graph, each time on a copy of its tensors, so that it finds none in L2."""
    sizes: dict[int, int] = {}  # by address, since Q, K and V may be one tensor
    for tensor in filter(_is_on_gpu, arguments):
        nbytes = read_view("an argument", tensor).layout.nbytes
        sizes[tensor.data_ptr()] = max(nbytes, sizes.get(tensor.data_ptr(), 0))
    gpu = cuda_device(device.info.ordinal)

    def call_on_copy(index: int) -> Call:
        if index == 0:
            return functools.partial(function, *arguments)
        copies = {address: empty((max(nbytes, 1),), "uint8", gpu) for address, nbytes in sizes.items()}
        for address, nbytes in sizes.items():
            device.copy(copies[address].data_ptr(), address, nbytes)
        copied = (
            view_as(copies[each.data_ptr()], tuple(each.shape), str(each.dtype)) if _is_on_gpu(each) else each
            for each in arguments
        )
        return functools.partial(function, *copied)

    most_copies = 1 + _MOST_COPIED_BYTES // max(sum(sizes.values()), 1)
    return time_calls(device, call_on_copy, budget_seconds=_LAUNCH_BUDGET_SECONDS, most_copies=most_copies)
