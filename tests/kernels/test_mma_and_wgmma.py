"""What is particular to the templates that are written in TIRx."""

import re

import numpy as np
import pytest

import tcsched
from benchmarks.sass import count_cubin
from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.templates.gemm.grid import output_tiles
from tcsched._runtime.emulated import emulate
from tcsched._runtime.program import TensorMap
from tcsched._search.strategy.choice import choose
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.samples import sample_inputs
from tcsched._workloads.spec import as_workload
from tests.kernels.support import assert_right, build

RESNET_3X3 = "conv2d:n=1,h=14,w=14,ci=256,co=256,kernel=3,pad=1,kernel_layout=OHWI"


@pytest.mark.parametrize("template", ["wmma", "mma", "wgmma"])
def test_a_split_reduction_repeats_bit_for_bit(template):
    kernel = build("dense:m=24,n=80,k=1000,epilogue=bias+gelu", template, split_k=3)
    assert "split reduction" in kernel.notes
    assert len(kernel.launches) == (2 if template == "wmma" else 1)
    assert set(re.findall(r"\s((?:atom|red)\.\S+)", kernel.ptx)) <= {"atom.acq_rel.gpu.global.inc.u32"}  # no sums
    assert_right(kernel)
    inputs = sample_inputs(kernel.workload, exact=False)
    assert np.array_equal(emulate(kernel, inputs, threads=1).output, emulate(kernel, inputs, threads=2).output)


@pytest.mark.parametrize("template", ["wmma", "mma", "wgmma"])
def test_a_split_may_leave_a_part_with_nothing_to_sum(template):
    assert_right(build("dense:m=16,n=32,k=200", template, block_k=64, split_k=7))


@pytest.mark.parametrize(("dtype", "block_k"), [("float16", 16), ("int8", 32)])
def test_a_k_tile_of_one_instruction(dtype, block_k):
    assert_right(build(f"dense:m=40,n=48,k=150,dtype={dtype}", "mma", block_k=block_k))


@pytest.mark.parametrize("ending", ["", ",transpose_b=0", ",out=float32", ",dtype=int8,epilogue=requantize"])
def test_mma_stores_16_bytes_at_a_time_without_shared_memory(ending):
    kernel = build(f"dense:m=128,n=128,k=64{ending}", "mma", block_m=128, block_n=128, warps_m=2, warps_n=2)
    assert kernel.ptx.count("st.global") == kernel.ptx.count("st.global.v4") > 0
    assert "st.shared" not in kernel.ptx
    assert_right(kernel)


@pytest.mark.parametrize("ending", ["", ",dtype=int8"])
def test_a_conv_has_one_barrier_and_no_division_in_its_main_loop(ending):
    counts = count_cubin(build(RESNET_3X3 + ending, "mma", split_k=1).cubin)
    assert counts.barriers == 1
    # A division by a constant is a multiplication's high half and a shift; any other takes a reciprocal.
    assert not [line for line in map(str, counts.loop) if "IMAD.HI" in line or "MUFU" in line]


def test_a_one_by_one_conv_is_a_plain_product():
    config = {"block_m": 64, "block_n": 64, "block_k": 32, "warps_m": 2, "warps_n": 2, "stages": 3, "split_k": 1}
    conv = build("conv2d:n=2,h=7,w=7,ci=256,co=64,kernel=1,kernel_layout=OHWI", "mma", **config)
    dense = build("dense:m=98,n=64,k=256", "mma", **config)
    assert conv.ptx.replace(conv.launches[0].name, dense.launches[0].name) == dense.ptx


@pytest.mark.parametrize(("dtype", "opcode"), [("float16", "HGMMA"), ("int8", "IGMMA")])
@pytest.mark.parametrize("size", [4096, 8192])
def test_large_squares_on_hopper_are_clean(size, dtype, opcode):
    kernel = tcsched.build(f"dense:m={size},n={size},k={size},dtype={dtype}", "h100")
    sass = "\n".join(map(str, count_cubin(kernel.cubin).instructions))
    assert all(name in sass for name in (opcode, "UTMALDG", "UTMASTG", "USETMAXREG"))
    assert kernel.resources.defect is None
    # setmaxnreg deals out exactly this many; with fewer, the consumers would wait for registers for ever.
    assert kernel.resources.registers == 168
    assert all(isinstance(arg, TensorMap) for arg in kernel.launches[0].args)


@pytest.mark.parametrize(
    "spec", ["dense:m=700,n=1200,k=192,epilogue=bias", "conv2d:n=3,h=30,w=30,ci=16,co=240,kernel=3,pad=1"]
)
def test_a_persistent_block_takes_several_tiles(spec):
    kernel = build(spec + ",out=float32", "wgmma", block_m=64, block_n=48 if "dense" in spec else 64, stages=2)
    assert kernel.launches[0].grid[0] <= 132 < output_tiles(view_of(kernel.workload), kernel.config)
    assert_right(kernel)


@pytest.mark.parametrize("gpu", ["h100", "h200", "sm_90", "sm_90a", "nvidia/nvidia-h100"])
def test_every_name_of_hopper_reaches_wgmma(gpu):
    assert choose(as_workload("dense:m=4096,n=4096,k=4096"), resolve_gpu(gpu)).config["template"] == "wgmma"


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        ("dense:m=512,n=512,k=516", "pitch of x"),
        ("dense:m=512,n=510,k=512", "pitch of out"),
        ("dense:m=512,n=512,k=512,dtype=int8,transpose_b=0", "K contiguous"),
        ("conv2d:n=1,h=56,w=56,ci=64,co=64,kernel=3,layout=NCHW", "plain matrices"),
    ],
)
def test_where_wgmma_is_ruled_out_mma_serves_and_says_why(spec, why):
    choice = choose(as_workload(spec), resolve_gpu("h100"))
    assert choice.config["template"] == "mma"
    assert why in dict(choice.passed_over)["wgmma"]
