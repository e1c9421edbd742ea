"""Inputs of the kinds that have broken tensor-core compilers, on every template."""

import itertools

import numpy as np
import pytest

import tcsched
from tcsched._kernels.configs.space_files import shipped_space
from tcsched._runtime.check import check_kernel
from tcsched._workloads.samples import reference_of
from tests.kernels.support import GPUS, assert_right, build

every_template = pytest.mark.parametrize("template", GPUS)
any_shape_template = pytest.mark.parametrize("template", ["wmma", "mma"])


@every_template
def test_partial_sums_beyond_float16_do_not_overflow(template):
    x = np.full((16, 4096), 8, np.float16)
    x[:, 2048:] = -8
    y = build("dense:m=16,n=16,k=4096", template)(x, np.full((16, 4096), 8, np.float16), device="emulator")
    np.testing.assert_array_equal(y, np.zeros((16, 16), np.float16), strict=True)


@pytest.mark.parametrize("gpu", ["t4", "a100", "h100"])
def test_the_most_negative_int8_values_sum_in_int32(gpu):
    lowest = np.full((16, 16), -128, np.int8)
    y = tcsched.build("dense:m=16,n=16,k=16,dtype=int8", gpu)(lowest, lowest, device="emulator")
    np.testing.assert_array_equal(y, np.full((16, 16), 262144, np.int32), strict=True)


@every_template
def test_a_reduction_that_is_no_multiple_of_the_instruction(template):
    ones = np.ones((64, 24), np.float16)
    assert (build("dense:m=64,n=64,k=24", template)(ones, ones, device="emulator") == 24).all()
    with pytest.raises(tcsched.TcschedError, match="block_k=24"):
        build("dense:m=64,n=64,k=24", template, block_k=24)


@every_template
def test_one_ragged_row_writes_nothing_past_the_output(template):
    # The emulator faults on any byte outside a tensor.
    assert_right(build("dense:m=1,n=1000,k=512,epilogue=bias", template))


@every_template
def test_all_four_transposes(template):
    specs = [f"batch_matmul:b=2,m=16,n=24,k=40,transpose_a={a},transpose_b={b}" for a in (0, 1) for b in (0, 1)]
    kernels = [build(spec, template) for spec in specs]
    assert len({str(kernel.workload) for kernel in kernels}) == 4
    for kernel in kernels:
        assert_right(kernel)


@every_template
def test_lopsided_pads_and_dilation(template):
    windows = itertools.product(("0x0x1x1", "1x1x0x0"), (1, 2))
    conv = "conv2d:n=1,h=9,w=9,ci=16,co=16,kernel=3x3,stride=2"
    kernels = [build(f"{conv},pad={pad},dilation={dilation}", template) for pad, dilation in windows]
    assert len({str(kernel.workload) for kernel in kernels}) == 4
    for kernel in kernels:
        assert_right(kernel)


@any_shape_template
def test_groups_stay_apart(template):
    assert_right(build("conv2d:n=1,h=8,w=8,ci=24,co=32,kernel=3,pad=1,groups=2,dtype=int8", template))
    with pytest.raises(tcsched.IllegalWorkload, match="depthwise"):
        build("conv2d:n=1,h=8,w=8,ci=24,co=24,kernel=3,pad=1,groups=24,dtype=int8", template)


@any_shape_template
@pytest.mark.parametrize("shape", ["ci=3,co=64,kernel=7,stride=2,pad=3", "ci=90,co=45,kernel=3,pad=1"])
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_rows_with_little_alignment(template, shape, dtype):
    # The emulator faults on a load that is wider than its address is aligned.
    assert_right(build(f"conv2d:n=1,h=12,w=12,{shape},dtype={dtype}", template))


def test_the_stem_loads_vectors_and_leaks_nothing_from_outside_a_window():
    kernel = build("conv2d:n=1,h=16,w=16,ci=3,co=16,kernel=7,stride=2,pad=3", "mma")
    assert "ld.global.nc.b32" in kernel.ptx
    assert "ld.global.nc.u16" not in kernel.ptx
    x = np.ones((1, 16, 16, 3), np.float16)
    x[0, :, 6, 2] = np.inf  # the element just before the window of output column 5
    y = kernel(x, np.ones((7, 7, 3, 16), np.float16), device="emulator")
    assert np.isinf(y[0]).all(axis=(0, 2)).tolist() == [False, False, True, True, True, False, False, False]
    assert not np.isnan(y).any()


@pytest.mark.parametrize(
    ("template", "stages"),
    [(template, stages) for template in GPUS for stages in shipped_space(template).values["float16"]["stages"]],
)
def test_reductions_shorter_and_longer_than_the_pipeline(template, stages):
    for k_tiles in (1, 2, 5):
        tile = {"block_m": 128 if template == "tcgen05" else 64, "block_n": 32, "block_k": 64, "split_k": 1}
        assert_right(build(f"dense:m=64,n=32,k={64 * k_tiles}", template, stages=stages, **tile))


@pytest.mark.parametrize(("gpu", "available"), [("t4", 65536), ("rtx3090", 101376)])
def test_a_tile_too_large_for_shared_memory_is_refused_with_both_figures(gpu, available):
    config = {"block_m": 128, "block_n": 128, "block_k": 64, "stages": 4}
    with pytest.raises(
        tcsched.TcschedError, match=rf"needs 1\d{{5}} bytes of shared memory, and {gpu} has {available}"
    ):
        tcsched.build("dense:m=4096,n=4096,k=4096", gpu, config)


@every_template
def test_a_batch_of_65536_fits_the_grid(template):
    kernel = build("batch_matmul:b=65536,m=16,n=16,k=16", template)
    assert max(kernel.launches[0].grid[1:]) <= 65535
    assert check_kernel(kernel, "emulator", macs=2**20).failure is None


@every_template
def test_more_than_two_billion_outputs(template):
    check = check_kernel(build("dense:m=65552,n=32768,k=16", template), "emulator", macs=2**22)
    assert check.failure is None
    assert check.sampled


@pytest.mark.parametrize(("template", "gpu"), [(template, gpus[0]) for template, gpus in GPUS.items()])
def test_relu_and_clip_keep_a_nan(template, gpu):
    x = np.ones((16, 16), np.float16)
    x[3, 5] = np.nan
    kernel = tcsched.build("dense:m=16,n=16,k=16,epilogue=relu+clip(0:6)", gpu, {"template": template})
    y = kernel(x, np.ones_like(x), device="emulator")
    assert np.isnan(y[3]).all()
    assert (np.delete(y, 3, axis=0) == 6).all()


@any_shape_template
@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        ("dense:m=64,n=72,k=96,epilogue=bias+residual,dynamic=m", [{"m": 1}, {"m": 131}]),
        ("dense:m=64,n=1100,k=32,dtype=int8,dynamic=m", [{"m": 7}, {"m": 1100}]),
        ("batch_matmul:b=2,m=32,n=32,k=32,dynamic=b+m+n", [{"b": 3, "m": 5, "n": 77}]),
        ("batch_matmul:b=2,m=32,n=32,k=32,transpose_b=0,dynamic=b+m+k", [{"b": 1, "m": 70, "k": 201}, {"k": 1}]),
        ("conv2d:n=2,h=7,w=7,ci=16,co=24,kernel=3,pad=1,dynamic=n", [{"n": 1}, {"n": 5}]),
        ("conv2d:n=1,h=4,w=4,ci=16,co=24,kernel=1,layout=NCHW,epilogue=bias,dynamic=n", [{"n": 6}]),
    ],
)
def test_one_kernel_serves_every_run_time_extent(template, spec, sizes):
    kernel = build(spec, template)
    for extents in sizes:
        assert_right(kernel, **extents)


@any_shape_template
@pytest.mark.parametrize(
    "keys", ["ci=16,kernel=3,stride=2", "ci=5,kernel=1x4,stride=3", "ci=8,kernel=3,stride=2,layout=NCHW"]
)
def test_an_infinity_reaches_only_its_own_window_of_a_transposed_convolution(template, keys):
    kernel = build(f"conv2d_transpose:n=1,h=4,w=4,co=16,{keys}", template)
    x, w = (np.ones(tensor.shape, np.float16) for tensor in kernel.workload.inputs)
    x[0, 1, 1, 1] = np.inf
    np.testing.assert_array_equal(kernel(x, w, device="emulator"), reference_of(kernel.workload).output([x, w]))
    assert_right(kernel)


def test_an_integer_clip_keeps_bounds_that_float32_cannot_hold():
    kernel = build("dense:m=1,n=2,k=16,dtype=int8,epilogue=bias+clip(16777217:2147483647)", "mma")
    x, w, bias = np.zeros((1, 16), np.int8), np.zeros((2, 16), np.int8), np.array([0, 2**31 - 1], np.int32)
    assert kernel(x, w, bias, device="emulator").tolist() == [[16777217, 2**31 - 1]]


@any_shape_template
def test_a_scale_of_zero_leaves_the_bias(template):
    assert_right(build("dense:m=8,n=8,k=16,epilogue=scale(0)+bias", template))
