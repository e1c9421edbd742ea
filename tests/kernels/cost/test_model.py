"""The model orders kernels as the hardware would, and its first choices are those of an expert."""

import json

import numpy as np
import pytest

import tcsched
from benchmarks.sass import count_cubin
from tcsched._cuda.gpus import GPUS
from tcsched._kernels.configs.rank import describe_tilings, estimate_seconds, rank
from tcsched._kernels.configs.space import legal_configs
from tcsched._kernels.cost.model import SHIPPED_MODEL, CostModel, shipped_model
from tcsched._kernels.cost.occupancy import occupancy_of
from tcsched._kernels.cost.parameters import Parameters
from tcsched._kernels.cost.traffic import traffic_of
from tcsched._workloads.spec import as_workload
from tests.kernels.cost.test_estimate import SQUARE, tiling


def first_choice(spec, gpu):
    workload = as_workload(spec)
    configs = legal_configs(workload, GPUS[gpu])
    seconds = rank(workload, GPUS[gpu], configs)
    return configs[seconds.argmin()], seconds.min()


def kernels_of(spec, gpu, **config):
    return describe_tilings(as_workload(spec), GPUS[gpu], [tiling(template="mma", **config)])


@pytest.mark.parametrize(
    ("gpu", "config", "blocks"),
    [
        ("a100", {"stages": 3}, 2),  # by registers: over 170 for each of 128 threads
        ("a100", {"block_k": 64, "stages": 3}, 1),  # by shared memory: 96 of 164 KiB
        ("rtx3090", {"stages": 4}, 1),  # 64 of 100 KiB
        ("rtx3090", {"block_m": 16, "block_n": 16, "warps_m": 1, "warps_n": 1, "stages": 2}, 16),  # by block slots
    ],
)
def test_occupancy(gpu, config, blocks):
    assert occupancy_of(kernels_of(SQUARE, gpu, **config), GPUS[gpu]).blocks == blocks


def test_each_operand_passes_through_l2_once_for_each_tile_of_the_other():
    kernels = kernels_of("dense:m=200,n=384,k=512", "a100", block_k=64)
    traffic = traffic_of(kernels, GPUS["a100"], np.ones(1), Parameters())
    assert traffic.loaded == (200 * 3 + 384 * 2) * 512 * 2
    assert traffic.stored == 200 * 384 * 2
    assert traffic.dram == pytest.approx((200 + 384) * 512 * 2, rel=0.01)


def test_a_convolution_fetches_its_image_once_not_once_for_each_tap():
    kernels = kernels_of("conv2d:n=8,h=28,w=28,ci=128,co=128,kernel=3,pad=1", "a100", block_k=64)
    assert kernels.operand_bytes[:, 0].tolist() == [8 * 28 * 28 * 128 * 2, 9 * 128 * 128 * 2]


def test_one_block_more_than_the_sms_costs_a_second_wave():
    config = tiling(block_k=64, stages=4)
    full, over = (tcsched.estimate(f"dense:m={128 * blocks},n=1280,k=1024", "a100", config) for blocks in (10, 11))
    assert over > 1.5 * full


def test_stages_hide_latency():
    times = [tcsched.estimate("dense:m=16,n=1024,k=8192", "a100", tiling(16, 64, 64, 1, 4, s)) for s in range(1, 6)]
    assert times == sorted(times, reverse=True)
    assert times[0] > 2 * times[-1]


def test_narrow_loads_are_slower():
    times = [tcsched.estimate(f"dense:m=4096,n=4096,k={k}", "a100", tiling()) for k in (4096, 4092, 4094)]
    assert times == sorted(times)
    assert tcsched.estimate("dense:m=4096,n=4096,k=4095", "a100", tiling()) > 1.5 * times[0]


def test_an_epilogue_is_not_free():
    spec = "dense:m=16384,n=1024,k=128"
    plain, *fused = (tcsched.estimate(spec + more, "a100") for more in ("", ",epilogue=gelu", ",epilogue=residual"))
    assert min(fused) > 1.05 * plain


def test_split_k_pays_for_a_long_reduction_into_a_small_output_only():
    assert first_choice("dense:m=64,n=64,k=65536", "a100")[0]["split_k"] >= 4
    assert first_choice("dense:m=128,n=384,k=384", "a100")[0]["split_k"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_compute_bound_estimate_follows_the_compiled_tensor_core_instructions(dtype):
    """The reference is the machine code: ptxas lowers wmma's int8 to instructions with half the K of mma's."""
    spec = f"{SQUARE},dtype={dtype}"
    configs = [tiling(block_k=64, template=name) for name in ("mma", "wmma")]
    mma_count, wmma_count = (count_cubin(tcsched.build(spec, "a100", config).cubin).mmas for config in configs)
    mma, wmma = (tcsched.estimate(spec, "a100", config) for config in configs)
    assert wmma / mma == pytest.approx(wmma_count / mma_count, rel=0.25)


@pytest.mark.parametrize("gpu", ["a100", "rtx4090"])
def test_a_large_int8_gemm_gets_mma_and_beats_float16(gpu):
    config, seconds = first_choice(SQUARE + ",dtype=int8", gpu)
    assert config["template"] == "mma"
    assert 1.5 * seconds < first_choice(SQUARE, gpu)[1]


@pytest.mark.parametrize(("gpu", "template"), [("t4", "wmma"), ("a100", "mma"), ("rtx4090", "mma"), ("h100", "wgmma")])
def test_a_large_square_gets_a_large_tile_of_the_best_template(gpu, template):
    config, seconds = first_choice(SQUARE, gpu)
    assert (config["template"], config["split_k"]) == (template, 1)
    assert config["block_m"] * config["block_n"] >= 128 * 128
    assert config["stages"] >= (2 if gpu == "t4" else 3)
    assert 0.5 < 4096**3 / GPUS[gpu].peak_macs_per_s("float32") / seconds < 1.1


@pytest.mark.parametrize("gpu", ["t4", "a100", "rtx4090", "h100"])
def test_a_gemv_gets_a_flat_tile_and_nears_the_bandwidth(gpu):
    config, seconds = first_choice("dense:m=1,n=4096,k=4096", gpu)
    assert config["block_m"] <= 16
    assert 0.6 < 4096 * 4096 * 2 / (GPUS[gpu].dram_gb_per_s * 1e9) / seconds < 1


def test_ranking_agrees_with_single_estimates():
    workload, gpu = as_workload("conv2d:n=1,h=14,w=14,ci=64,co=64,kernel=3,pad=1"), GPUS["h100"]
    configs = legal_configs(workload, gpu)[::40]
    assert len({config["template"] for config in configs}) == 3
    assert rank(workload, gpu, configs) == pytest.approx([estimate_seconds(workload, gpu, one) for one in configs])
    assert rank(workload, gpu, []).shape == (0,)


def test_the_shipped_file_holds_the_whole_model():
    assert json.loads(shipped_model().to_json()) == json.loads(SHIPPED_MODEL.read_text())
    with pytest.raises(tcsched.TcschedError, match="format 2"):
        CostModel.from_json('{"format": 2}')
