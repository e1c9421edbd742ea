"""The `sitecustomize` of the doctor's processes in these tests. It breaks what the variable FAULTS names."""

import ctypes
import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

sys.modules["torch"] = None  # TVM loads in a fraction of the time


def hang():
    helper = subprocess.Popen(["sleep", "30"])
    Path(os.environ["HUNG_PIDS"]).write_text(f"{os.getpid()} {helper.pid}")
    ctypes.PyDLL(None).pause()  # with the GIL held


def break_kernels():
    from tcsched._runtime.launcher import LoadedKernel

    load = LoadedKernel.__init__

    def load_broken(self, device, kernel):
        spec, ptx = str(kernel.workload), kernel.ptx
        if "residual" in spec:
            ptx = ptx.replace("max.NaN.f32", "min.NaN.f32")
        elif "m=67" in spec:
            ptx = re.sub(r"\n\s*ret;", "\ntrap;\nret;", ptx)
        elif "dynamic=m" in spec:
            ctypes.string_at(0)
        elif "transpose_a" in spec:
            hang()
        load(self, device, dataclasses.replace(kernel, ptx=ptx))

    LoadedKernel.__init__ = load_broken


def break_replay():
    """No input is copied to where the graph reads it."""
    from tcsched._runtime.serve import gpu

    graph = gpu.Graph
    gpu.Graph = lambda handle, _inputs, _weights, _staging, *rest: graph(handle, [], [], [], *rest)


def break_driver():
    from tcsched._cuda import driver

    driver.device_count = hang


def break_nvrtc():
    from tcsched._cuda import nvrtc

    run = nvrtc._run_nvrtc
    nvrtc._run_nvrtc = lambda source, *rest: run(f"#include <absent.h>\n{source}", *rest)


def break_nvfatbin():
    from tcsched._cuda import wheels

    wheels.PACKAGES[13]["nvfatbin"] = "nvidia-cuda-crt"  # a package that is installed, and lacks the library


def remove_cuda12():
    from tcsched._cuda import wheels

    wheels.PACKAGES[12]["nvrtc"] = "nvidia-cuda-nvrtc-cu12-absent"


if "tcsched._base.worker" in " ".join(sys.orig_argv):
    for name in os.environ.get("FAULTS", "").split():
        globals()[name]()
