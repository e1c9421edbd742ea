"""The environment variables that put a process on the mock driver."""

import ctypes
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tcsched._base.errors import Failed
from tcsched._base.worker import program_calling
from tcsched._cuda.driver import DRIVER_LIBRARY, MOCK_DRIVER_MARK, MOCK_DRIVER_VARIABLE
from tcsched._cuda.gpus import Gpu, resolve_gpu

FOLDER = Path(__file__).resolve().parent


def mock_driver_environment(
    gpu: Any,
    *,
    second_gpu: Any = None,
    visible: str | None = None,
    exclusive_locks: Path | None = None,
    checks: bool = True,
    execute: bool = True,
    defer: bool = True,
    count_touched: bool = False,
    driver_version: int = 13000,
) -> dict[str, str]:
    """This process's environment, changed so that a child finds the mock driver. It has two GPUs, by default alike.

    `visible` is the child's CUDA_VISIBLE_DEVICES: this process's own is about real GPUs, and is not passed on.
    With `exclusive_locks`, a folder, the GPUs are in exclusive-process mode for all children that are given it.
    Without `checks` it does not look for races. Without `execute` it checks and counts launches, but runs none.
    With `defer`, work waits until something synchronizes with it, so that a missing wait gives a wrong result.
    With `count_touched`, `driver_counts` has `touched_bytes`: each launch's distinct 32-byte sectors, once it has run.
    """
    if not (FOLDER / DRIVER_LIBRARY).exists():
        raise Failed(f"the mock driver is missing from {FOLDER}. Install tcsched again, with a C++ compiler.")
    lines = [  # as settings.cpp reads them
        (driver_version, int(checks), int(execute), int(defer), int(count_touched)),
        _description(resolve_gpu(gpu)),
        _description(resolve_gpu(second_gpu or gpu)),
    ]
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": visible,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("LD_LIBRARY_PATH")])),
        MOCK_DRIVER_VARIABLE: "\n".join(" ".join(map(str, line)) for line in lines),
        f"{MOCK_DRIVER_VARIABLE}_LOCKS": exclusive_locks,
        f"{MOCK_DRIVER_VARIABLE}_PYTHON": sys.executable,
        f"{MOCK_DRIVER_VARIABLE}_DECODER": program_calling(f"{__package__}.decoder", "main"),
    }
    return {name: str(value) for name, value in environment.items() if value is not None}


def _description(gpu: Gpu) -> tuple[object, ...]:
    limits = gpu.shared_bytes_per_block, gpu.shared_bytes_per_sm, gpu.threads_per_sm, gpu.blocks_per_sm, gpu.l2_bytes
    return gpu.capability, gpu.sms, *limits, f"{gpu.name.upper()} {MOCK_DRIVER_MARK}"


def run_on_mock_driver(command: Sequence[Any], gpu: Any, **options: Any) -> subprocess.CompletedProcess[Any]:
    """`subprocess.run`, on the mock driver."""
    return subprocess.run(command, env=mock_driver_environment(gpu), **options)


def launch_counts() -> Counter[str]:
    """In a process on the mock driver: how often each kernel has been enqueued, in graphs too."""
    return _counts("tcsched_mock_driver_launches")


def driver_counts() -> Counter[str]:
    """In a process on the mock driver: the `kernel_launches`, `graph_instantiations`, `graph_launches`, `copies`,
    `memsets`, `allocations` and `synchronizations` that the host has asked for, the `blocks` of all kernels, and
    `bytes_to_device`, `bytes_to_host`, `bytes_in_use` and `graphs_in_use`.
    """
    return _counts("tcsched_mock_driver_counters")


def warp_instructions() -> int:
    """How many the emulator has run in this process. A PTX instruction that decodes to several counts as that many."""
    steps = ctypes.CDLL(DRIVER_LIBRARY)["tcemu_steps"]
    steps.restype = ctypes.c_uint64
    return steps()


def _counts(function: str) -> Counter[str]:
    report = ctypes.CDLL(DRIVER_LIBRARY)[function]
    report.restype = ctypes.c_char_p
    return Counter({name: int(count) for name, count in map(str.split, report().decode().splitlines())})
