"""Multicast in `wgmma`, pairs of SMs in `tcgen05`, and `wgmma` with two blocks on an SM."""

import random

import pytest

import tcsched
from benchmarks.l2_traffic import MOST_WITH_CLUSTERS, requested_bytes
from tcsched._base.errors import IllegalConfig
from tcsched._cuda.gpus import GPUS
from tcsched._kernels.build import build_kernel
from tcsched._kernels.configs.complete import as_logged
from tcsched._kernels.configs.rank import rank
from tcsched._kernels.cost.occupancy import block_limits
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.check import check_kernel
from tcsched._workloads.spec import as_workload
from tests.kernels.support import (
    assert_exact,
    assert_exact_at_three_sizes,
    assert_right,
    on_few_sms,
    random_pair,
    sampled,
    with_run_time_extents,
)

MULTICAST, PAIR = {"template": "wgmma", "cluster_m": 2}, {"template": "tcgen05", "cluster_m": 2}
TWO_BLOCKS = {"template": "wgmma", "blocks_per_sm": 2}
CLUSTERS = [("h100", MULTICAST), ("b200", PAIR)]
# Each variant's knobs, what shows it in the PTX, and how many pairs the quick tests run, the slow ones too, and all.
VARIANTS = {
    "multicast": (MULTICAST, "bytes.multicast::cluster", (1, 4, 60)),
    "pair": (PAIR, "tcgen05.mma.cta_group::2", (1, 4, 55)),
    "two blocks": (TWO_BLOCKS, ".minnctapersm 2", (0, 2, 25)),
}


def variant_pair(knobs, rng):
    """The knobs are forced on any config that takes them, even where a cluster's second tile is empty."""
    template, is_dynamic = TEMPLATES[knobs["template"]], rng.random() < 0.4
    while True:
        spec, gpu, config = random_pair(template.name, rng.random(), lambda _, config: config["split_k"] == 1)
        workload, gpu, config = as_workload(spec), on_few_sms(gpu), {**config, **knobs}
        workload = with_run_time_extents(workload, rng) if is_dynamic else workload
        if template.check_config(workload, gpu, config) is None and template.fits_registers(workload, config):
            return workload, gpu, config


@pytest.mark.parametrize(("variant", "seed"), [case for name in VARIANTS for case in sampled(*VARIANTS[name][2], name)])
def test_a_random_pair_matches_numpy(variant, seed):
    (knobs, mark, _), rng = VARIANTS[variant], random.Random(f"{variant} {seed}")
    kernel = build_kernel(*variant_pair(knobs, rng))
    assert mark in kernel.ptx
    assert not kernel.resources.warnings
    if kernel.workload.dynamic:
        assert_exact_at_three_sizes(kernel, rng)
    else:
        assert_right(kernel)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "knobs"), CLUSTERS)
def test_a_whole_tile_past_the_edge_reads_and_writes_nothing(gpu, knobs):
    """The rows are three whole tiles, so nothing but the cluster asks for a test of the edge. Any grid is right."""
    conv = "conv2d:n=1,h=16,w=24,ci=16,co=128,kernel=3,pad=1" if gpu == "h100" else "dense:m=384,n=128,k=144"
    config = {**knobs, "block_m": 128, "block_n": 128}
    kernel = tcsched.build(f"{conv},epilogue=residual+bias+residual", gpu, config)
    for clusters in (1, 2, 3):
        assert_exact(kernel.with_first_launch(grid=(2 * clusters, 1, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "knobs"), CLUSTERS)
def test_a_cluster_reads_its_tile_of_b_once(gpu, knobs):
    spec, tile = "dense:m=256,n=256,k=256", {"block_m": 128, "block_n": 256, "split_k": 1}
    alone, together = (tcsched.build(spec, gpu, {**knobs, **tile, "cluster_m": size}) for size in (1, 2))
    assert requested_bytes(together) == 2 * 256 * 256 * 2 <= MOST_WITH_CLUSTERS * requested_bytes(alone)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "knobs"), CLUSTERS)
def test_a_sampled_check_reaches_the_last_tile_of_an_odd_number(gpu, knobs):
    kernel = tcsched.build(f"dense:m={128 * 301 - 5},n=1160,k=64", gpu, {**knobs, "block_m": 128, "block_n": 128})
    check = check_kernel(kernel, macs=2**23)
    assert (check.sampled, check.failure) == (True, None)


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_the_estimate_prefers_clusters_for_a_large_gemm_only(gpu):
    for spec, cluster in (("dense:m=4096,n=4096,k=4096", 2), ("dense:m=128,n=768,k=768", 1)):
        configs = tcsched.space(spec, gpu)
        assert configs[rank(as_workload(spec), GPUS[gpu], configs).argmin()].get("cluster_m", 1) == cluster


@pytest.mark.slow
def test_the_estimate_prefers_two_blocks_for_swins_first_projection():
    spec = f"dense:m={32 * 56 * 56},n=96,k=96,epilogue=bias+residual"
    configs = tcsched.space(spec, "h100")
    assert configs[rank(as_workload(spec), GPUS["h100"], configs).argmin()].items() >= TWO_BLOCKS.items()


def test_two_blocks_fit_an_sm_and_a_third_does_not():
    kernel = tcsched.build("dense:m=65536,n=64,k=64", "h100", {**TWO_BLOCKS, "block_m": 64, "stages": 2})
    (launch,) = kernel.launches
    limits = block_limits(kernel.gpu, launch.block[0], kernel.resources.registers, launch.shared_bytes)
    assert (limits["registers"], limits["shared memory"], launch.grid[0]) == (2, 2, 2 * kernel.gpu.sms)
    # setmaxnreg deals out just what the block was launched with.
    assert kernel.resources.registers == 128


@pytest.mark.parametrize(("gpu", "knobs"), CLUSTERS)
def test_a_persistent_grid_is_whole_clusters_on_any_number_of_sms(gpu, knobs):
    template, workload = TEMPLATES[knobs["template"]], as_workload("dense:m=256,n=256,k=64,dynamic=m")
    config = next(each for each in tcsched.space(str(workload), gpu) if knobs.items() <= each.items())
    program, rng = template.generate(workload, GPUS[gpu], config, "kernel"), random.Random(0)
    for _ in range(200):
        rows, sms = rng.randint(1, 10 ** rng.randint(1, 6)), rng.randint(2, 160)
        ((blocks, _, _),) = (launch.grid for launch in program.launches_at({"m": rows}, sms))
        assert 2 <= blocks <= sms
        assert blocks % 2 == 0


@pytest.mark.parametrize(
    ("spec", "gpu", "config", "words"),
    [
        ("dense:m=512,n=512,k=512", "h100", {**MULTICAST, "cluster_m": 4}, "must be 1 or 2"),
        ("dense:m=512,n=512,k=512", "b200", {**PAIR, "split_k": 2}, "needs split_k=1"),
        ("dense:m=512,n=512,k=512,dtype=int8", "b200", {**PAIR, "block_n": 48}, "a multiple of 32"),
        ("dense:m=512,n=512,k=512,transpose_b=0", "b200", {**PAIR, "block_n": 64}, "a multiple of 128"),
        ("conv2d:n=8,h=28,w=28,ci=24,co=64,kernel=3", "b200", {**PAIR, "window_copy": 1}, "cp.async cannot signal"),
        ("dense:m=512,n=512,k=512", "h100", {**TWO_BLOCKS, "cluster_m": 2, "stages": 2, "block_n": 64}, "1, or 2 with"),
        ("dense:m=512,n=512,k=512", "h100", {**TWO_BLOCKS, "stages": 16, "warps_m": 4}, "each of 2 blocks"),
    ],
)
def test_a_refusal_gives_its_reason(spec, gpu, config, words):
    with pytest.raises(IllegalConfig, match=words):
        tcsched.build(spec, gpu, config)


def test_a_record_without_the_knobs_has_neither_a_cluster_nor_a_second_block():
    assert as_logged({"template": "wgmma"}).items() >= {"cluster_m": 1, "blocks_per_sm": 1}.items()
    assert as_logged({"template": "tcgen05"})["cluster_m"] == 1
