"""The sampled reference, the tile arithmetic and the PyTorch calls, each against the whole reference."""

import numpy as np
import pytest
from hypothesis import assume, given, settings

from tcsched._runtime.vendor import time_vendor, torch_call, why_no_torch, why_no_vendor
from tcsched._workloads.gemm.points import allowed_range_at, spread_points
from tcsched._workloads.gemm.reference import allowed_range, reference
from tcsched._workloads.samples import sample_inputs
from tcsched._workloads.spec import as_workload
from tests.verify.cases import workloads


@settings(max_examples=80)
@given(workloads)
def test_the_reference_at_points_is_the_whole_reference_there(workload):
    points = spread_points(workload, 16, seed=1)
    for exact in (True, False):
        inputs = sample_inputs(workload, exact=exact)
        whole = allowed_range(workload, inputs, exact=exact)
        for sampled, bound in zip(allowed_range_at(workload, inputs, points, exact=exact), whole, strict=True):
            np.testing.assert_array_equal(sampled, bound.reshape(-1)[points])
    assert (points[0], points[-1]) == (0, whole[0].size - 1)


def test_the_reference_at_points_covers_a_long_reduction_and_many_rows():
    workload = as_workload("dense:m=600,n=3,k=5000,dtype=int8")
    inputs = sample_inputs(workload, exact=True)
    low, _ = allowed_range_at(workload, inputs, np.arange(1800), exact=True)
    np.testing.assert_array_equal(low, reference(workload, inputs).reshape(-1))


@settings(max_examples=80)
@given(workloads)
def test_tiles_cover_each_output_once_and_are_found_again(workload):
    tiles = workload.tiles({"block_m": 16, "block_n": 8})
    outputs = tiles.outputs_at(tiles.cells_of(np.arange(tiles.count)))
    np.testing.assert_array_equal(outputs, np.arange(np.prod(workload.output_shape)))
    for tile in (0, tiles.count // 2, tiles.count - 1):
        own = tiles.outputs_at(tiles.cells_of(np.array([tile])))
        assert tiles.holding(tiles.cells_at(own)).tolist() == [tile] * bool(len(own))


def agrees_with_pytorch(workload):
    inputs = sample_inputs(workload, exact=True)
    output, expected = torch_call(workload, inputs, "cpu")().numpy(), reference(workload, inputs)
    assert output.dtype == expected.dtype
    # PyTorch rounds to float16 between the steps that we fuse.
    np.testing.assert_allclose(output, expected, rtol=4e-3, atol=2e-3)


@settings(max_examples=40)
@given(workloads)
def test_pytorch_is_given_the_same_work(workload):
    pytest.importorskip("torch")
    assume(why_no_vendor(workload) is None)
    agrees_with_pytorch(workload)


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
