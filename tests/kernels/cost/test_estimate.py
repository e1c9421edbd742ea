"""`tcsched.estimate`, as a user calls it."""

import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tcsched
from tcsched._cuda.gpus import GPUS
from tcsched._kernels.configs.complete import complete_config
from tcsched._workloads.spec import as_workload

SQUARE = "dense:m=4096,n=4096,k=4096"


def tiling(block_m=128, block_n=128, block_k=32, warps_m=2, warps_n=2, stages=3, split_k=1, **others):
    sizes = {"block_m": block_m, "block_n": block_n, "block_k": block_k, "warps_m": warps_m, "warps_n": warps_n}
    return {**sizes, "stages": stages, "split_k": split_k, **others}


def test_needs_no_compiler_and_no_xgboost():
    script = (
        f"import sys, tcsched; assert tcsched.estimate({SQUARE!r}, 'a100', {{'block_m': 96}}) > 0;"
        "print([name for name in ('tvm', 'xgboost', 'scipy', 'cuda') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize("gpu", ["t4", "a100", "h100"])
@pytest.mark.parametrize("partial", [{}, {"block_m": 64}, {"template": "wmma", "block_k": np.int64(32)}])
def test_a_partial_config_is_completed_as_a_build_completes_it(gpu, partial):
    complete = complete_config(as_workload(SQUARE), GPUS[gpu], partial)
    assert tcsched.estimate(SQUARE, gpu, partial) == tcsched.estimate(SQUARE, gpu, complete)


@pytest.mark.parametrize(("spec", "gpu"), [("dense:m=1,n=4096,k=4096", "h100"), ("dense:m=200,n=96,k=2048", "t4")])
def test_with_no_config_it_prices_the_one_that_a_build_takes(spec, gpu):
    assert tcsched.estimate(spec, gpu) == tcsched.estimate(spec, gpu, tcsched.build(spec, gpu).config)
    assert tcsched.estimate(spec, gpu) != tcsched.estimate(spec, gpu, {})


@pytest.mark.parametrize("gpu", ["t4", "a100", "h100"])
@pytest.mark.parametrize(
    "config",
    [{"stages": 1}, {"block_m": 96}, {"block_k": 24}, tiling(block_n=80, warps_m=3, warps_n=1), tiling(1, 1, 1)],
)
def test_takes_configs_that_no_template_accepts(gpu, config):
    with pytest.raises(tcsched.TcschedError):
        complete_config(as_workload(SQUARE), GPUS[gpu], config)
    assert 1e-4 < tcsched.estimate(SQUARE, gpu, config) < math.inf


def test_a_tile_outside_the_space_costs_about_what_its_neighbours_do():
    spec = "dense:m=12288,n=4096,k=4096"
    small, odd, large = (tcsched.estimate(spec, "a100", tiling(block_m=rows, stages=4)) for rows in (64, 96, 128))
    assert large < odd < small


def test_sums_that_overflow_the_registers_are_slow_but_not_refused():
    spilling, fitting = tiling(256, 256), tiling(256, 128, warps_m=4)
    assert tcsched.estimate(SQUARE, "a100", spilling) > 3 * tcsched.estimate(SQUARE, "a100", fitting)


@pytest.mark.parametrize(
    ("gpu", "config", "words"),
    [
        ("t4", tiling(block_k=64, stages=4), "131072 bytes.*65536"),
        ("rtx3090", tiling(block_k=64, stages=4), "131072 bytes.*101376"),
        ("a100", {"block_m": 1000, "block_n": 1000, "block_k": 64}, "bytes of shared memory"),
        ("t4", tiling(block_k=64, stages=2, template="wmma"), "bytes of shared memory"),
        ("a100", tiling(warps_m=8, warps_n=8), "2048 threads"),
        ("a100", {"template": "wgmma"}, "Hopper"),
        ("a100", {"template": "mmma"}, "Did you mean 'mma'"),
        ("a100", {"blok_m": 64}, "Did you mean 'block_m'"),
        ("a100", {"stages": 0}, "whole number"),
        ("a100", {"block_m": 64.5}, "whole number"),
        ("a100", [128, 128], "a config is a dict"),
    ],
)
def test_refuses_what_does_not_fit_or_is_no_config(gpu, config, words):
    with pytest.raises(tcsched.TcschedError, match=words):
        tcsched.estimate(SQUARE, gpu, config)


def test_refuses_an_illegal_workload():
    with pytest.raises(tcsched.IllegalWorkload, match="float32"):
        tcsched.estimate(SQUARE + ",dtype=float32", "a100", tiling())


def test_an_arch_is_estimated_as_its_typical_gpu():
    assert tcsched.estimate(SQUARE, "sm_80", tiling()) == tcsched.estimate(SQUARE, "a100", tiling())


def test_a_run_time_extent_is_estimated_at_its_typical_value():
    assert tcsched.estimate(SQUARE + ",dynamic=m", "a100", tiling()) == tcsched.estimate(SQUARE, "a100", tiling())


@settings(max_examples=100)
@given(
    st.sampled_from(list(GPUS.values())),
    st.tuples(st.integers(1, 2_000_000), st.integers(1, 1024), st.integers(1, 16384)),
    st.sampled_from(["float16", "int8"]),
    st.builds(tiling, *[st.integers(1, 96)] * 2, st.integers(1, 32), *[st.integers(1, 4)] * 2, st.integers(1, 5)),
)
def test_no_estimate_beats_the_hardware(gpu, shape, dtype, config):
    m, n, k = shape
    workload = as_workload(f"dense:m={m},n={n},k={k},dtype={dtype}")
    multiplying = workload.macs / gpu.peak_macs_per_s(workload.accumulate)
    reading = (m + n) * k * (1 if dtype == "int8" else 2) / (gpu.dram_gb_per_s * 1e9)
    # A card's boost clock can exceed its data sheet's by a little.
    assert max(0.9 * multiplying, reading, 1e-6) < tcsched.estimate(workload, gpu, config) < math.inf
