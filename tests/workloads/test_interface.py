"""A workload that is no GEMM needs only the interface, a reference and an entry in the table of operators."""

from dataclasses import dataclass

import numpy as np
import pytest

from tcsched._base.errors import Refused
from tcsched._cuda.gpus import GPUS
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._runtime.check import check_kernel
from tcsched._runtime.kernel import Kernel, kernel_from_json, kernel_to_json
from tcsched._runtime.program import Launch, Pointer, Program
from tcsched._runtime.torch_calls import why_no_vendor
from tcsched._tools.bench.roofline import roofline_of
from tcsched._workloads.keys import Operator, read_dtype, read_integer
from tcsched._workloads.legality import why_illegal
from tcsched._workloads.records import TensorSpec, Workload, check_extents
from tcsched._workloads.reference import Reference
from tcsched._workloads.samples import reference_of
from tcsched._workloads.spec import OPERATORS, as_workload
from tcsched._workloads.tiles import OutputTiles
from tcsched.emulator._driver import call_on_mock_driver

SPEC, BLOCK, BLOCKS = "fma:length=4096", 64, 64
SOURCE = """
#include <cuda_fp16.h>
extern "C" __global__ void multiply_add(const half* a, const half* b, const half* c, half* out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = __float2half(fmaf(__half2float(a[i]), __half2float(b[i]), __half2float(c[i])));
}
"""


@dataclass(frozen=True)
class FmaTiles(OutputTiles):
    length: int
    splits = 1
    macs_each = BLOCK

    @property
    def grid(self):
        return (self.length // BLOCK,)

    def outputs_of(self, tiles):
        return (tiles[:, None] * BLOCK + np.arange(BLOCK)).ravel()

    def holding_outputs(self, outputs):
        return np.unique(outputs // BLOCK)

    def holding_partials(self, partials):
        raise AssertionError("there is one split")

    reduced_at = holding_partials


@dataclass(frozen=True, kw_only=True)
class Fma(Workload):
    """a × b + c: three inputs, no GEMM view and no epilogue."""

    length: int
    op = "fma"
    DYNAMIC_KEYS = ()

    @property
    def inputs(self):
        return tuple(TensorSpec(name, self.output_shape, self.dtype) for name in "abc")

    @property
    def output_shape(self):
        return (self.length,)

    @property
    def macs(self):
        return self.length

    def _check_shape(self):
        check_extents(length=self.length)

    def _shape_keys(self):
        return {"length": self.length}

    def check_legality(self):
        return "the length must fill whole blocks." if self.length % BLOCK else None


@reference_of.register(Fma)
class FmaReference(Reference):
    def sample_values(self, tensor, shape, generator, *, exact):
        return (generator.integers(-3, 4, shape) if exact else generator.standard_normal(shape)).astype(tensor.dtype)

    def output(self, inputs):
        a, b, c = (array.astype(np.float64) for array in inputs)
        return (a * b + c).astype(np.float32).astype(self.workload.out)

    def allowed_range(self, inputs, *, exact):
        return self.output(inputs), self.output(inputs)

    def allowed_range_at(self, inputs, points, *, exact):
        return self.allowed_range([array[points] for array in inputs], exact=exact)

    def sample_points(self, side, seed):
        return np.unique(np.linspace(0, self.workload.length - 1, side).astype(int))

    def tiles(self, config):
        return FmaTiles(self.workload.length)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(OPERATORS, "fma", Operator(Fma, {"length": read_integer}, {"dtype": read_dtype}))


def kernel_of(source=SOURCE, blocks=BLOCKS):
    gpu = GPUS["a100"]
    binary = compile_cuda(source, gpu.arch)
    launch = Launch("multiply_add", (blocks, 1, 1), (BLOCK, 1, 1), 0, tuple(map(Pointer, ("a", "b", "c", "out"))))
    program = Program(source, (launch,))
    return Kernel(as_workload(SPEC), gpu, {}, "given", program, binary.ptx, binary.cubin, binary.resources)


def test_its_spec_is_read_written_and_judged():
    assert str(as_workload(" FMA: dtype=half, length=4096")) == SPEC
    assert why_illegal(as_workload(SPEC), GPUS["a100"]) is None
    assert "whole blocks" in why_illegal(as_workload("fma:length=65"))
    assert "float32 × float32" in why_illegal(as_workload(SPEC + ",dtype=float32"))
    with pytest.raises(Refused, match="unknown fma key 'epilogue'"):
        as_workload(SPEC + ",epilogue=relu")


def test_it_is_stored_and_benchmarked():
    kernel = kernel_of()
    assert kernel_from_json(kernel_to_json(kernel)) == kernel
    assert kernel.notes == ("tensor core",)
    assert roofline_of(kernel.workload, kernel.gpu).moved_bytes == 4 * 4096 * 2
    assert "fma" in why_no_vendor(kernel.workload)


@pytest.mark.parametrize(("macs", "sampled"), [(2**30, False), (8 * BLOCK, True)])
def test_it_is_checked_in_the_emulator(macs, sampled):
    check = check_kernel(kernel_of(), macs=macs)
    assert (check.failure, check.sampled) == (None, sampled)
    assert "outputs are wrong" in check_kernel(kernel_of(SOURCE.replace("c[i]", "a[i]")), macs=macs).failure
    assert check_kernel(kernel_of(blocks=BLOCKS - 1), macs=macs).failure


def sampled_on_the_gpu(kernels):
    return [check_kernel(kernel, "gpu", macs=BLOCK) for kernel in kernels]


def test_it_is_checked_by_sample_on_a_gpu():
    right = kernel_of()
    wrong = kernel_of(SOURCE.replace("c[i]", "a[i]"))
    passed, failed = call_on_mock_driver("a100", sampled_on_the_gpu, [right, wrong])
    assert (passed.failure, passed.outputs_checked) == (None, 256)
    assert "outputs are wrong" in failed.failure
