"""The check passes right kernels, whole or by sample, and fails wrong ones."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest

import tcsched
from tcsched._cuda.gpus import GPUS
from tcsched._runtime.check import check_kernel
from tcsched._runtime.emulated import emulate
from tcsched._workloads.samples import sample_inputs
from tcsched._workloads.spec import as_workload
from tcsched.emulator._driver import call_on_mock_driver

SMALL_TILE = {"template": "mma", "block_m": 32, "block_n": 32, "block_k": 32, "split_k": 1}
SAMPLE = 2**16  # multiply-accumulates: so few that even these small workloads are sampled
CASES = {
    "ragged": ("dense:m=200,n=168,k=72,epilogue=bias+relu", "a100", SMALL_TILE),
    "split": ("batch_matmul:b=2,m=100,n=72,k=300,dtype=int8", "a100", {**SMALL_TILE, "split_k": 3}),
    "conv": (
        "conv2d:n=2,h=13,w=11,ci=16,co=80,kernel=3,pad=1,groups=2,layout=NCHW",
        "t4",
        {"block_m": 32, "block_n": 32},
    ),
    "transposed": ("conv2d_transpose:n=1,h=9,w=9,ci=16,co=40,kernel=3,stride=2,pad=1", "a100", SMALL_TILE),
    "persistent": (
        "dense:m=600,n=200,k=128",
        replace(GPUS["h100"], sms=2),
        {"template": "wgmma", "block_m": 64, "block_n": 64},
    ),
    "dynamic": ("dense:m=150,n=96,k=64,dynamic=m", "a100", SMALL_TILE),
}


@functools.cache
def built(case):
    return tcsched.build(*CASES[case])


def writing_nothing(kernel):
    return replace(kernel, ptx=re.sub(r"(@!?%?\w+\s+)?\bst\.global[^;]*;", "", kernel.ptx))


def without_last_block(kernel):
    return kernel.with_first_launch(grid=(kernel.launches[0].grid[0] - 1, 1, 1))


@pytest.mark.parametrize("case", CASES)
def test_a_right_kernel_passes_whole_and_by_sample(case):
    whole, sampled = check_kernel(built(case)), check_kernel(built(case), macs=SAMPLE)
    assert (whole.failure, whole.sampled, whole.outputs_checked) == (None, False, whole.outputs_total)
    assert (sampled.failure, sampled.sampled) == (None, True)
    assert 0 < sampled.outputs_checked < sampled.outputs_total
    assert "sampled" in str(sampled)


@pytest.mark.parametrize("macs", [2**30, SAMPLE], ids=["whole", "sampled"])
@pytest.mark.parametrize("case", ["ragged", "split", "transposed"])
def test_a_kernel_that_writes_nothing_fails(case, macs):
    assert re.search("writ|wrote", check_kernel(writing_nothing(built(case)), macs=macs).failure)


@pytest.mark.parametrize("macs", [2**30, SAMPLE], ids=["whole", "sampled"])
@pytest.mark.parametrize("case", ["ragged", "split"])
def test_a_grid_one_block_short_fails(case, macs):
    assert check_kernel(without_last_block(built(case)), macs=macs).failure


@pytest.mark.parametrize("macs", [2**30, SAMPLE], ids=["whole", "sampled"])
def test_wrong_values_fail_with_their_index(macs):
    claims_no_relu = replace(built("ragged"), workload=as_workload("dense:m=200,n=168,k=72,epilogue=bias"))
    assert re.search(
        r"small integers, .* at \[\d+, \d+\], is 0.0 instead of -", check_kernel(claims_no_relu, macs=macs).failure
    )


def test_a_float16_accumulator_passes_the_integers_and_fails_the_random_values():
    narrow = tcsched.build("dense:m=32,n=32,k=128,accumulate=float16", "a100", SMALL_TILE)
    assert check_kernel(narrow).failure is None
    assert "random values" in check_kernel(replace(narrow, workload=as_workload("dense:m=32,n=32,k=128"))).failure


def test_a_kernel_that_is_right_only_at_its_typical_extent_fails():
    kernel = built("dynamic")
    fixed_grid = kernel.with_first_launch(grid=kernel.launches[0].grid)
    assert " and m=" in check_kernel(fixed_grid).failure


def test_a_persistent_kernel_is_sampled_by_the_tile_and_not_by_the_block():
    kernel = built("persistent")
    check = check_kernel(kernel, macs=SAMPLE)
    assert kernel.launches[0].grid[0] <= 4
    assert check.outputs_checked < check.outputs_total / 4


def test_the_last_row_of_more_than_2_to_the_31_outputs_is_right():
    kernel = tcsched.build("dense:m=65552,n=32768,k=16", "a100")
    check = check_kernel(kernel, macs=2**20)
    assert (check.failure, check.sampled, check.outputs_total) == (None, True, 65552 * 32768)
    x, w = sample_inputs(kernel.workload, exact=True)
    across = -(-32768 // kernel.config["block_n"])
    output = emulate(kernel, [x, w], blocks=lambda _, grid: range(grid[0] - across, grid[0])).output
    np.testing.assert_array_equal(output[-1], w.astype(np.float32) @ x[-1].astype(np.float32))


def failures_on_the_gpu(kernels):
    return [[check_kernel(kernel, "gpu", macs=macs).failure for macs in (2**30, SAMPLE)] for kernel in kernels]


def test_on_a_gpu_a_stale_right_output_does_not_pass_for_a_new_one():
    kernels = [built("ragged"), writing_nothing(built("ragged")), built("split"), writing_nothing(built("split"))]
    right, silent, right_int8, silent_int8 = call_on_mock_driver("a100", failures_on_the_gpu, kernels)
    assert right == right_int8 == [None, None]
    assert all(silent + silent_int8)
