"""Every host gives a launch its cluster, and lets a programmatic one start early.

The first launch writes the sizes of its cluster and its grid into the workspace, and the second copies them to the
output. If the second does not wait, the emulator reports a race, but only where the launch was programmatic.
"""

import functools
from dataclasses import replace

import numpy as np
import pytest

import tcsched
from tcsched._compiler.codegen import calls
from tcsched._cuda.gpus import GPUS
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._runtime.call import call_kernel
from tcsched._runtime.emulated import emulate
from tcsched._runtime.gpu import open_device
from tcsched._runtime.kernel import Kernel, kernel_from_json, kernel_to_json
from tcsched._runtime.program import WORKSPACE, Launch, Pointer, Program
from tcsched._search.strategy.choice import choose
from tcsched._tools.export.write import write_kernels
from tcsched._workloads.spec import as_workload
from tcsched.emulator._driver import call_on_mock_driver
from tests.compiler.passes.models import integers, model, op
from tests.tools.export.test_functions import PlainCall, compile_library

SIDE, CLUSTER, TILES = 16, 4, 268  # 67 clusters take three waves of the 33 that fit an H100, so 23 are launched
INPUTS = [integers(SIDE, SIDE, seed=seed) for seed in range(2)]
SOURCE = """
#include <cuda_fp16.h>
extern "C" __global__ void sizes(half* sizes) {
  unsigned cluster;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(cluster));
  if (blockIdx.x == 0) sizes[0] = cluster, sizes[1] = gridDim.x;
}
extern "C" __global__ void copy(const half* sizes, half* out) {
  WAIT
  out[threadIdx.x] = sizes[threadIdx.x % 2];
}
"""


@functools.cache
def kernel_that(waits):
    sizes = Launch("sizes", (TILES, 1, 1), (1, 1, 1), 0, (Pointer(WORKSPACE),), cluster=CLUSTER).persistent()
    copy = Launch("copy", (1, 1, 1), (SIDE * SIDE, 1, 1), 0, (Pointer(WORKSPACE), Pointer("out")), programmatic=True)
    source = SOURCE.replace("WAIT", 'asm volatile("griddepcontrol.wait;" ::: "memory");' * waits)
    binary, program = compile_cuda(source, "sm_90"), Program(source, (sizes, copy), workspace_bytes=16)
    workload = as_workload(f"dense:m={SIDE},n={SIDE},k={SIDE}")
    config = choose(workload, GPUS["h100"]).config
    return Kernel(workload, GPUS["h100"], config, "given", program, binary.ptx, binary.cubin, binary.resources)


def child_c(library, kernel):
    call, device = PlainCall(library, kernel, INPUTS, {}), open_device()
    with device.current():
        assert call(workspace=device.allocate(16)) == 0
    return call.output()


def child_tvm(path):
    return next(iter(tcsched.load(path)(dict(zip("xy", INPUTS, strict=True))).values()))


def in_emulator(kernel, folder, monkeypatch):
    return emulate(kernel, INPUTS).output


def in_python(kernel, folder, monkeypatch):
    return call_on_mock_driver("h100", call_kernel, kernel_from_json(kernel_to_json(kernel)), INPUTS)


def in_c(kernel, folder, monkeypatch):
    write_kernels([kernel], folder, "net")
    return call_on_mock_driver("h100", child_c, compile_library(folder), kernel)


def in_tvm(kernel, folder, monkeypatch):
    monkeypatch.setattr(calls, "build_kernels", lambda requests: [replace(kernel, workload=w) for w, *_ in requests])
    dense = model(lambda x, w: op.matmul(x, op.permute_dims(w)), ((SIDE, SIDE), "float16"), INPUTS[1])
    return call_on_mock_driver("h100", child_tvm, tcsched.compile(dense, "h100", folder / "model.so").path)


HOSTS = [in_emulator, *(pytest.param(host, marks=pytest.mark.slow) for host in (in_python, in_c, in_tvm))]


@pytest.mark.parametrize("host", HOSTS)
def test_a_persistent_grid_is_launched_in_whole_clusters(host, tmp_path, monkeypatch):
    output = host(kernel_that(waits=True), tmp_path, monkeypatch)
    np.testing.assert_array_equal(output.reshape(-1, 2), [[CLUSTER, 23 * CLUSTER]] * (SIDE * SIDE // 2))


@pytest.mark.parametrize("host", HOSTS)
def test_a_programmatic_launch_that_does_not_wait_is_caught(host, tmp_path, monkeypatch, capfd):
    with pytest.raises(tcsched.TcschedError) as raised:
        host(kernel_that(waits=False), tmp_path, monkeypatch)
    assert "race between launches" in str(raised.value) + capfd.readouterr().err
