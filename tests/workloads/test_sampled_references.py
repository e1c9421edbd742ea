"""The sampled reference, the tile arithmetic and the PyTorch calls, each against the whole reference."""

import importlib.util

import numpy as np
import pytest
from hypothesis import assume, given, settings

from tcsched._runtime.torch_calls import torch_call, why_no_vendor
from tcsched._runtime.vendor import time_vendor, why_no_torch
from tcsched._workloads.samples import reference_of, sample_inputs
from tcsched._workloads.spec import as_workload
from tests.workloads.cases import workloads


@settings(max_examples=80)
@given(workloads)
def test_the_reference_at_points_is_the_whole_reference_there(workload):
    points = reference_of(workload).sample_points(16, seed=1)
    for exact in (True, False):
        inputs = sample_inputs(workload, exact=exact)
        whole = reference_of(workload).allowed_range(inputs, exact=exact)
        for sampled, bound in zip(
            reference_of(workload).allowed_range_at(inputs, points, exact=exact), whole, strict=True
        ):
            np.testing.assert_array_equal(sampled, bound.reshape(-1)[points])
    assert (points[0], points[-1]) == (0, whole[0].size - 1)


def test_the_reference_at_points_covers_a_long_reduction_and_many_rows():
    workload = as_workload("dense:m=600,n=3,k=5000,dtype=int8")
    inputs = sample_inputs(workload, exact=True)
    low, _ = reference_of(workload).allowed_range_at(inputs, np.arange(1800), exact=True)
    np.testing.assert_array_equal(low, reference_of(workload).output(inputs).reshape(-1))


@settings(max_examples=80)
@given(workloads)
def test_tiles_cover_each_output_once_and_are_found_again(workload):
    tiles = reference_of(workload).tiles({"block_m": 16, "block_n": 8})
    outputs = tiles.outputs_at(tiles.cells_of(np.arange(tiles.count)))
    np.testing.assert_array_equal(outputs, np.arange(np.prod(workload.output_shape)))
    for tile in (0, tiles.count // 2, tiles.count - 1):
        own = tiles.outputs_at(tiles.cells_of(np.array([tile])))
        assert tiles.holding(tiles.cells_at(own)).tolist() == [tile] * bool(len(own))


@pytest.fixture(scope="module", autouse=True)
def gpu_only_operators():
    """Stand-ins on the CPU, as PyTorch documents the operators. Their arguments pass its real schemas."""
    if importlib.util.find_spec("torch") is None:
        yield
        return
    import torch

    conv = torch.nn.functional.conv2d
    library = torch.library.Library("aten", "IMPL")
    for name, function in {
        "cudnn_convolution_relu": lambda x, w, bias, *window: conv(x, w, bias, *window).relu(),
        "cudnn_convolution_add_relu": lambda x, w, z, alpha, *rest: (conv(x, w, *rest) + alpha * z).relu(),
        **dict.fromkeys(("mm.dtype", "bmm.dtype"), lambda x, w, dtype: x.to(dtype) @ w.to(dtype)),
        **dict.fromkeys(("addmm.dtype", "baddbmm.dtype"), lambda c, x, w, dtype: c + x.to(dtype) @ w.to(dtype)),
    }.items():
        library.impl(name, function, "CPU")
    yield
    library._destroy()


def agrees_with_pytorch(workload, fused=False):
    inputs = sample_inputs(workload, exact=True)
    output, expected = torch_call(workload, inputs, "cpu", fused=fused)().numpy(), reference_of(workload).output(inputs)
    assert output.dtype == expected.dtype
    # PyTorch rounds to float16 between the steps that we fuse.
    np.testing.assert_allclose(output, expected, rtol=4e-3, atol=2e-3)


@settings(max_examples=40)
@given(workloads)
def test_pytorch_is_given_the_same_work(workload):
    pytest.importorskip("torch")
    assume(why_no_vendor(workload) is None)
    agrees_with_pytorch(workload)


@pytest.mark.parametrize(
    "spec",
    [
        "dense:m=8,n=16,k=32,epilogue=bias+relu",
        "dense:m=8,n=16,k=32,transpose_b=0,epilogue=bias+gelu+residual",
        "dense:m=8,n=16,k=32,epilogue=bias+residual,out=float32",
        "batch_matmul:b=2,m=8,n=16,k=32,epilogue=residual+relu",
        "batch_matmul:b=2,m=8,n=16,k=32,epilogue=bias,out=float32",
        "conv2d:n=2,h=9,w=8,ci=4,co=6,kernel=3,stride=2,pad=1,kernel_pitch=4,epilogue=bias+relu",
        "conv2d:n=2,h=6,w=5,ci=4,co=6,kernel=3,groups=2,epilogue=bias+residual+relu",
        "conv2d:n=2,h=6,w=5,ci=4,co=6,kernel=1,layout=NCHW,epilogue=bias+residual+relu+scale",
    ],
)
def test_a_fused_call_does_the_same_work(spec):
    pytest.importorskip("torch")
    agrees_with_pytorch(as_workload(spec), fused=True)


def test_there_is_no_fused_call_for_other_steps():
    pytest.importorskip("torch")
    workload = as_workload("conv2d:n=1,h=4,w=4,ci=4,co=4,kernel=1,epilogue=bias+silu")
    assert torch_call(workload, sample_inputs(workload, exact=True), "cpu", fused=True) is None


@pytest.mark.parametrize("epilogue", ["bias+clip(-9000:9000)", "bias+requantize(3)+relu", "scale+bias+tanh"])
def test_pytorch_is_given_the_same_int8_work(epilogue):
    pytest.importorskip("torch")
    agrees_with_pytorch(as_workload(f"dense:m=24,n=16,k=32,dtype=int8,epilogue={epilogue}"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spec", ["dense:m=256,n=256,k=256,epilogue=bias+relu", "conv2d:n=1,h=14,w=14,ci=64,co=64,kernel=3"]
)
def test_pytorch_is_timed_on_a_real_gpu(spec):
    if reason := why_no_torch():
        pytest.skip(reason)
    vendor = time_vendor(as_workload(spec))
    assert vendor.library == ("cuBLAS" if spec.startswith("dense") else "cuDNN")
    assert min(vendor.timing.seconds, vendor.gemm_timing.seconds) > 0
