"""The host's time for a repeat call of `tcsched.dense` and `conv2d`, launch aside. The target is 10 µs.

The tensors are real ones. Once a call's plan exists, its launch is replaced by a function that does nothing. Without a
GPU the tensors are on the CPU, so the framework's look-up of its current stream and its GPU allocator are left out.

    python benchmarks/operator_overhead.py
"""

import dataclasses
import importlib.util
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tcsched
from tcsched._cuda.driver import NoGpu, local_device
from tcsched._tools.operators.dispatch import PLANS

TARGET_MICROSECONDS = 10
CALLS, REPEATS = 2000, 25


def has_gpu() -> bool:
    try:
        return not local_device().is_mock
    except NoGpu:
        return False


def frameworks(on_gpu: bool) -> Iterator[tuple[str, Callable[[np.ndarray], Any]]]:
    if importlib.util.find_spec("torch"):
        import torch

        if not on_gpu or torch.cuda.is_available():
            yield "PyTorch", lambda array: torch.tensor(array, device="cuda" if on_gpu else "cpu")
    import tvm

    yield "TVM", lambda array: tvm.runtime.tensor(array, tvm.cuda() if on_gpu else tvm.cpu())


def calls(make: Callable[[np.ndarray], Any], device: str) -> dict[str, Callable[[], Any]]:
    shapes = ((64, 64), (64, 64), (64,), (64, 64), (1, 8, 8, 16), (3, 3, 16, 16))
    x, w, bias, out, image, weight = (make(np.ones(shape, "float16")) for shape in shapes)
    return {
        "dense(x, w)": lambda: tcsched.dense(x, w, device=device),
        "dense(x, w, out=)": lambda: tcsched.dense(x, w, out=out, device=device),
        "dense(x, w, bias, relu)": lambda: tcsched.dense(x, w, bias, epilogue="relu", device=device),
        "conv2d(x, w, pad=1)": lambda: tcsched.conv2d(image, weight, pad=1, device=device),
    }


def microseconds(call: Callable[[], Any]) -> list[float]:
    call()
    for key, plan in list(PLANS.items()):
        PLANS[key] = dataclasses.replace(plan, launch=lambda addresses, stream, extents: None)
    return [
        seconds / CALLS * 1e6 for seconds in timeit.repeat(call, timer=time.thread_time, number=CALLS, repeat=REPEATS)
    ]


def main() -> int:
    on_gpu = has_gpu()
    print(f"CPU time of one repeat call, with tensors on the {'GPU' if on_gpu else 'CPU'}")
    print(f"{'framework':<10}{'call':<26}{'median µs':>10}{'least µs':>10}")
    medians = []
    for framework, make in frameworks(on_gpu):
        for name, call in calls(make, "gpu" if on_gpu else "emulator").items():
            times = microseconds(call)
            medians.append(statistics.median(times))
            print(f"{framework:<10}{name:<26}{medians[-1]:>10.1f}{min(times):>10.1f}")
    return int(max(medians) > TARGET_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(main())
