"""What the definitions mean without our schedule, and what they refuse."""

import numpy as np
import pytest
import tvm
from tvm import te

import tcsched
from tcsched import topi
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._tvm.codegen import stopping_at_source
from tcsched._workloads.samples import mismatch, sample_inputs
from tcsched._workloads.spec import as_workload

SHAPES = {
    "dense": ((8, 16), (8, 16)),
    "batch_matmul": ((2, 8, 16), (2, 8, 16)),
    "conv1d": ((1, 9, 8), (3, 8, 8)),
    "conv2d": ((1, 9, 9, 8), (3, 3, 8, 8)),
    "conv3d": ((1, 4, 4, 4, 8), (3, 3, 3, 8, 8)),
    "conv2d_transpose": ((1, 9, 9, 8), (3, 3, 8, 8)),
}


def half(*shape):
    return te.placeholder(shape, "float16")


def int8(*shape):
    return te.placeholder(shape, "int8")


def small_dense():
    return topi.dense(half(8, 16), half(8, 16))


def test_a_definition_builds_for_the_cpu_with_no_schedule():
    workload = as_workload("conv2d:n=1,h=6,w=5,ci=4,co=6,kernel=3,pad=1,stride=2,groups=2,epilogue=bias+relu")
    inputs = sample_inputs(workload, exact=True)
    tensors = [half(*array.shape) for array in inputs]
    out = topi.conv2d(*tensors, padding=1, strides=2, groups=2, activation="relu")
    output = np.empty(workload.output_shape, "float16")
    tvm.compile(te.create_prim_func([*tensors, out]), "llvm")(*inputs, output)
    assert mismatch(workload, inputs, output, exact=True) is None


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    "dtypes", [("float32", "float32"), ("float16", "float32"), ("float32", "float16"), ("uint8", "int8")]
)
def test_other_dtypes_are_refused_by_name(name, dtypes):
    with pytest.raises(tcsched.IllegalWorkload, match=" × ".join(dtypes)):
        getattr(topi, name)(*map(te.placeholder, SHAPES[name], dtypes))


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: topi.dense(int8(8, 16), int8(8, 16), None, "int8"), "would narrow it"),
        (lambda: topi.dense(int8(8, 16), int8(8, 16), half(8)), "not float16"),
        (lambda: topi.dense(half(8, 16), half(8, 24)), "data has k=16, and weight has k=24"),
        (lambda: topi.dense(half(8, te.var("a")), half(8, te.var("b"))), "data has k=a"),
        (lambda: topi.dense(half(2, 8, 16), half(8, 16)), r"axes \[m, k\]"),
        (lambda: topi.dense(np.ones((8, 16)), half(8, 16)), "not ndarray"),
        (lambda: topi.dense(half(8, 16), half(8, 16), half(9)), "8 channels, and bias has 9"),
        (lambda: topi.dense(half(8, 16), half(8, 16), activation="rleu"), "Did you mean 'relu'"),
        (lambda: topi.dense(half(8, 16), half(8, 16), activation="residual"), "needs a tensor"),
        (lambda: topi.dense(half(te.var("m") * 2, 16), half(8, 16)), "a number or one variable"),
        (lambda: topi.conv2d(half(1, te.var("h"), 9, 8), half(3, 3, 8, 8)), "h must be a number"),
        (lambda: topi.conv2d(half(1, 9, 9, 8), half(3, 3, 8, 8), groups=2), r"must be \[3, 3, 4, 8\]"),
        (lambda: topi.conv2d(half(1, 9, 9, 8), half(3, 3, 1, 8), groups=8), "depthwise"),
        (lambda: topi.conv2d(half(1, 9, 9, 8), half(3, 3, 8, 8), padding="SAME"), "whole number"),
        (lambda: topi.conv2d(half(1, 9, 9, 8), half(3, 3, 8, 8), layout="HWCN"), "NHWC or NCHW"),
        (lambda: topi.schedule_dense(te.compute((4,), lambda i: i)), "has 0 behind it"),
        (lambda: topi.schedule_dense([small_dense(), small_dense()]), "one output"),
        (lambda: topi.schedule_dense([half(8, 16), small_dense()]), "each of these once"),
        (lambda: topi.schedule_dense("dense"), "takes the te.Tensor"),
        (lambda: topi.schedule_dense(small_dense(), "sm_70"), "too old"),
        (lambda: topi.schedule_dense(small_dense(), "a100", {"template": "mma"}), "wmma template"),
        (lambda: topi.schedule_dense(small_dense(), "t4", {"stages": 3}), "no cp.async"),
    ],
)
def test_bad_input_is_refused_with_its_cause(define, message):
    with pytest.raises(tcsched.TcschedError, match=message):
        define()


def test_the_current_target_is_refused_if_it_has_no_tensor_cores():
    with tvm.target.Target("llvm"), pytest.raises(tcsched.IllegalWorkload, match="llvm"):
        topi.schedule_dense(small_dense())


@pytest.mark.parametrize(("gpu", "arch", "is_async"), [(None, "sm_75", False), ("a100", "sm_80", True)])
def test_only_a_named_gpu_gets_asynchronous_copies(gpu, arch, is_async):
    with stopping_at_source():
        library = tvm.compile(topi.schedule_dense(small_dense(), gpu), {"kind": "cuda", "arch": arch})
    ptx = compile_cuda(library.mod.imports[0].inspect_source(), arch).ptx
    assert "wmma.mma" in ptx
    assert ("cp.async" in ptx) == is_async
