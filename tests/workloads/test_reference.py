"""The NumPy reference, held against the compute definitions on the CPU, and the check's power to fail."""

import numpy as np
import pytest
import tvm
from tvm import te

from tcsched._kernels.templates.gemm.compute import define, placeholders
from tcsched._workloads.samples import mismatch, reference_of, sample_inputs
from tcsched._workloads.spec import as_workload


@pytest.mark.parametrize(
    "spec",
    [
        "batch_matmul:b=2,m=5,n=7,k=9,transpose_a=1,transpose_b=0,epilogue=bias+gelu+residual",
        "conv1d:n=2,w=11,ci=4,co=6,kernel=3,stride=2,pad=2x0,groups=2,layout=NCW,epilogue=scale+silu",
        "conv2d:n=1,h=7,w=6,ci=3,co=4,kernel=3x2,dilation=2x1,pad=0x1x2x0,dtype=int8,epilogue=bias+requantize(3)",
        "conv3d:n=1,d=3,h=4,w=5,ci=2,co=3,kernel=2,pad=1,kernel_layout=ODHWI,epilogue=gelu_tanh,out=float32",
        "conv2d_transpose:n=1,h=4,w=3,ci=4,co=6,kernel=3,stride=2x3,dilation=3x1,pad=1x0x2x1,output_pad=1,groups=2",
    ],
)
def test_the_compute_definition_agrees_with_numpy(spec):
    workload = as_workload(spec)
    tensors = placeholders(workload)
    on_cpu = tvm.compile(te.create_prim_func([*tensors, define(workload, tensors)]), "llvm")
    for exact in (True, False):
        inputs = sample_inputs(workload, exact=exact)
        out = tvm.runtime.empty(workload.output_shape, workload.out)
        on_cpu(*map(tvm.runtime.tensor, inputs), out)
        assert mismatch(workload, inputs, out.numpy(), exact=exact) is None


def test_a_transposed_conv_by_hand():
    workload = as_workload("conv2d_transpose:n=1,h=1,w=2,ci=1,co=1,kernel=1x3,stride=2,pad=0x1x0x0,layout=NCHW")
    x, w = np.float16([[[[1, 10]]]]), np.float16([[[[1, 2, 3]]]])
    assert reference_of(workload).output([x, w]).ravel().tolist() == [2, 13, 20, 30]


@pytest.mark.parametrize(
    "ending", ["", ",accumulate=float16", ",epilogue=bias+gelu", ",dtype=int8,epilogue=requantize"]
)
@pytest.mark.parametrize("exact", [True, False])
def test_the_check_sees_one_dropped_term(ending, exact):
    workload = as_workload("dense:m=32,n=32,k=256" + ending)
    inputs = sample_inputs(workload, exact=exact)
    assert mismatch(workload, inputs, reference_of(workload).output(inputs), exact=exact) is None
    short = inputs[0].copy()
    short[:, -1] = 0
    assert "wrong" in mismatch(workload, inputs, reference_of(workload).output([short, *inputs[1:]]), exact=exact)


def test_the_check_sees_a_float16_accumulator():
    workload = as_workload("dense:m=32,n=32,k=1024,out=float32")
    x, w = inputs = sample_inputs(workload, exact=False)
    total = np.zeros((32, 32), np.float16)
    for k in range(0, 1024, 16):
        total = (total + np.float32(x[:, k : k + 16]) @ np.float32(w[:, k : k + 16]).T).astype(np.float16)
    assert "wrong" in mismatch(workload, inputs, np.float32(total), exact=False)


def test_the_check_sees_one_nan():
    workload = as_workload("dense:m=4,n=4,k=4")
    inputs = sample_inputs(workload, exact=False)
    output = reference_of(workload).output(inputs)
    output[3, 1] = np.nan
    assert "1 of 16 outputs are wrong; the first, at [3, 1]" in mismatch(workload, inputs, output, exact=False)
