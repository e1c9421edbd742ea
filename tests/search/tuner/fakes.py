"""Mocks for the compiler and the GPU, so that the tuner's logic is tested without either."""

import os
import threading
import time
import zlib
from pathlib import Path

from tcsched._cuda.binary import Resources
from tcsched._cuda.driver import LocalDevice
from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.build import build_kernel
from tcsched._kernels.configs.rank import estimate_seconds
from tcsched._kernels.configs.space_files import load_spaces
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.program import Program
from tcsched._search.tuner.loop import Budget
from tcsched._search.tuner.session import run_session
from tcsched._search.tuner.trial import Outcome
from tcsched._workloads.spec import as_workload

A100 = resolve_gpu("a100")
DENSE = "dense:m=128,n=128,k=128"

TINY_SPACE = """\
template = "mma"
[space]
block_m = [32, 64]
block_n = [32, 64]
block_k = [32]
warps_m = [2]
warps_n = [2]
stages = [2, 3]
split_k = [1]
"""
TINY_SIZE = 8


def device_of(name, capability, sms, driver_version=13000):
    return LocalDevice(0, name, capability, sms, A100.shared_bytes_per_block, A100.l2_bytes, driver_version)


PRETEND_A100 = device_of("NVIDIA A100", 80, 108)


def tiny_space(folder):
    (folder / "tiny.toml").write_text(TINY_SPACE)
    return load_spaces(folder / "tiny.toml")


def empty_kernel(workload, gpu, config, spill_bytes=0):
    return Kernel(workload, gpu, config, "given", Program("", ()), "", b"", Resources(32, 0, spill_bytes))


class Builder:
    """Builds in this process, one kernel at a time."""

    width, cuda = 1, 13

    def __init__(self, gpu, make=empty_kernel):
        self.versions = {"tcsched": "test"}
        self.template_versions = {name: rules.version for name, rules in TEMPLATES.items()}
        self._gpu, self._make, self._lock = gpu, make, threading.Lock()

    def build(self, workload, config):
        with self._lock:
            return self._make(workload, self._gpu, config)

    def close(self):
        pass


def real_builder(gpu):
    return Builder(gpu, build_kernel)


def pretend_seconds(kernel):
    """The estimate, off by up to a third in a way that no model knows."""
    noise = zlib.crc32(repr(sorted(kernel.config.items())).encode()) / 2**32
    return estimate_seconds(kernel.workload, kernel.gpu, kernel.config) * (1 + noise / 3)


def pretend_trial(kernel, final):
    return Outcome("ok", None, pretend_seconds(kernel), 0.01, 30 if final else 10)


class Runner:
    """Runs in this process, and remembers what it was given."""

    width = 1

    def __init__(self, trial=pretend_trial, device=PRETEND_A100):
        self.device, self._trial, self.calls = device, trial, []

    def run(self, kernel, final):
        self.calls.append((str(kernel.workload), kernel.config, final))
        return self._trial(kernel, final)

    def close(self):
        pass


def session(log, runner, *groups, trials=None, seconds=None, seed=0, make=empty_kernel, **options):
    """Each group is a dict of counts by spec, or one spec."""
    counted = [{group: 1} if isinstance(group, str) else group for group in groups or [DENSE]]
    parsed = [[(as_workload(spec), count) for spec, count in group.items()] for group in counted]
    options.setdefault("make_builder", lambda gpu: Builder(gpu, make))
    return run_session(parsed, A100, log, runner, Budget(trials, seconds, seed), **options)


def troubled_trial(folder, troubles, kernel, final):
    """For a worker. It notes its process, and then does what `troubles` says for this trial's number."""
    with (Path(folder) / "processes").open("a+") as file:
        print(os.getpid(), file=file)
        file.seek(0)
        trouble = troubles.get(len(file.readlines()))
    if trouble == "die":
        os.abort()
    if trouble == "hang":
        time.sleep(600)
    return Outcome(trouble, "planted") if trouble else Outcome("ok", None, 1e-5, 0.01, 10)


def no_preparation():
    """For a worker, which imports this module to run it."""


def crashing_compiler(workload, gpu, config, cuda):
    raise ZeroDivisionError("a bug in the compiler")
