"""The devices, the C export and the log take a workload that is no GEMM: a select, with a hand-written kernel."""

from dataclasses import dataclass

import numpy as np

from tcsched._cuda.gpus import GPUS
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._runtime.call import CallableKernel
from tcsched._runtime.program import Launch, Pointer, Program, Scalar
from tcsched._search.log.read import read_log
from tcsched._tools.export.source import function_name
from tcsched._tools.export.write import write_kernels
from tcsched._workloads.keys import Operator, read_integer, read_names
from tcsched._workloads.records import TensorSpec, Workload, check_extents
from tcsched._workloads.spec import OPERATORS
from tcsched.emulator._driver import call_on_mock_driver
from tests.search.log.records import record, write
from tests.tools.export.test_functions import child_calls_plainly, compile_library

SOURCE = """
extern "C" __global__ void choose(const bool* mask, const float* yes, const float* no, float* out, int seq_kv) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  out[index] = mask[blockIdx.x % seq_kv] ? yes[index] : no[index];
}
"""


@dataclass(frozen=True, kw_only=True)
class Select(Workload):
    """Three inputs, one of them boolean; six axes; extents whose names start alike; and a key that may be left out."""

    seq_q: int
    seq_kv: int
    b: int = 1

    DYNAMIC_KEYS = ("seq_q", "seq_kv")
    op, macs = "select", 0
    check_legality = None

    def _check_shape(self):
        check_extents(seq_q=self.seq_q, seq_kv=self.seq_kv)

    def _shape_keys(self):
        return {"seq_q": self.seq_q, "seq_kv": self.seq_kv} | ({"b": self.b} if self.b > 1 else {})

    @property
    def output_shape(self):
        return self.b, self.size("seq_q"), self.size("seq_kv"), 2, 4, 4

    @property
    def inputs(self):
        values = (TensorSpec(name, self.output_shape, self.dtype) for name in ("yes", "no"))
        return TensorSpec("mask", (self.size("seq_kv"),), "bool"), *values

    def notes(self, config):
        return ()


def select_kernel():
    workload, gpu = Select(seq_q=4, seq_kv=4, dtype="float32", dynamic=Select.DYNAMIC_KEYS), GPUS["a100"]
    args = (*map(Pointer, ("mask", "yes", "no", "out")), Scalar(workload.size("seq_kv")))
    launch = Launch.over_tiles("choose", [(workload.size(key), 1) for key in workload.dynamic], (32, 1, 1), 0, args)
    built = compile_cuda(SOURCE, gpu.arch)
    return CallableKernel(
        workload, gpu, {}, "given", Program(SOURCE, (launch,)), built.ptx, built.cubin, built.resources
    )


def child_calls_three_ways(library, kernel, inputs, extents):
    import tvm

    packed = np.zeros_like(inputs[1])
    tvm.runtime.load_module(library)[function_name("net", kernel.workload) + "_packed"](*inputs, packed)
    return kernel(*inputs), *child_calls_plainly(library, [(kernel, inputs, extents)]), packed


def test_it_runs_in_the_emulator_through_the_driver_and_from_c(tmp_path):
    kernel, extents = select_kernel(), {"seq_q": 3, "seq_kv": 5}
    yes, no = np.random.default_rng(0).standard_normal((2, 1, 3, 5, 2, 4, 4), "float32")
    mask = np.array([True, False, False, True, False])
    write_kernels([kernel], tmp_path, "net")
    inputs = [mask, yes, no]
    outputs = call_on_mock_driver("a100", child_calls_three_ways, compile_library(tmp_path), kernel, inputs, extents)
    for output in (kernel(*inputs, device="emulator"), *outputs):
        np.testing.assert_array_equal(output, np.where(mask[:, None, None, None], yes, no))


def test_the_log_finds_its_records_however_they_are_spelled(monkeypatch, tmp_path):
    required = dict.fromkeys(("seq_q", "seq_kv"), read_integer)
    monkeypatch.setitem(OPERATORS, "select", Operator(Select, required, {"b": read_integer, "dynamic": read_names}))
    specs = [
        "select:seq_q=3,seq_kv=5",
        "SELECT: b=1, seq_kv=5, seq_q=3",
        "select:seq_q=5,seq_kv=3",
        "select:b=2,seq_q=3,seq_kv=5",
    ]
    log = read_log(write(tmp_path / "log.jsonl", *(record(workload=spec) for spec in specs)))
    assert [found.workload for found in log.records_of(Select(seq_q=3, seq_kv=5))] == specs[:2]
