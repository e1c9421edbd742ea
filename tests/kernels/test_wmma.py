"""What is particular to the wmma template: fragments, their layouts in shared memory, and the two kinds of pipeline."""

import dataclasses
import itertools
import re

import pytest

import tcsched
from tcsched._kernels.templates.wmma.layout import sides_of, staging_layout
from tcsched._kernels.templates.wmma.rules import WmmaTemplate
from tcsched._runtime.check import check_kernel
from tcsched._runtime.emulated import emulate
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.samples import sample_inputs
from tcsched._workloads.spec import as_workload
from tests.kernels.support import assert_right

SHAPES = {16: "m16n16k16", 32: "m32n8k16", 8: "m8n32k16"}
NUMERICS = ("", ",accumulate=float16", ",dtype=int8")
LAYOUTS = ("", ",transpose_a=1,transpose_b=0")
TILE = {"block_m": 64, "block_n": 64, "warps_m": 2, "warps_n": 2}


def build(spec, gpu="a100", **config):
    return tcsched.build(spec, gpu, {"template": "wmma", "split_k": 1, **config})


def counters_of(kernel):
    (run,) = emulate(kernel, sample_inputs(kernel.workload, exact=True)).runs
    return run.counters


@pytest.mark.slow
@pytest.mark.parametrize(("fragment_m", "numerics", "layout"), list(itertools.product(SHAPES, NUMERICS, LAYOUTS)))
def test_each_fragment_shape_dtype_and_layout(fragment_m, numerics, layout):
    gpu = "t4" if (fragment_m == 16) == bool(layout) else "a100"
    kernel = build(f"dense:m=80,n=112,k=208{numerics}{layout}", gpu, fragment_m=fragment_m, **TILE)
    assert set(re.findall(r"wmma\.mma\S*(m\d+n\d+k\d+)", kernel.ptx)) == {SHAPES[fragment_m]}
    assert kernel.resources.defect is None
    assert_right(kernel)


@pytest.mark.parametrize(("numerics", "layout"), list(itertools.product(NUMERICS, LAYOUTS)))
def test_every_fragment_pointer_is_32_byte_aligned_and_every_pitch_16(numerics, layout):
    spec = f"dense:m=256,n=256,k=256{numerics}{layout}"
    view = view_of(as_workload(spec))
    configs = [config for config in tcsched.space(spec, "a100") if config["template"] == "wmma"]
    assert {config["fragment_m"] for config in configs} == set(SHAPES)
    for config in configs:
        rows, columns = sides_of(view, config)
        for shared in (rows.layout, columns.layout, staging_layout(view, rows, columns)):
            beside = shared.fragment_length if shared.is_one_panel else shared.panel_pitch
            assert beside * shared.itemsize % 32 == shared.nbytes % 32 == 0
            assert shared.line_pitch * shared.itemsize % 16 == 0


@pytest.mark.parametrize("ending", ["", ",transpose_a=1,transpose_b=0", ",dtype=int8"])
def test_fragment_loads_have_no_bank_conflicts(ending):
    kernel = build(f"dense:m=64,n=64,k=256{ending}", **TILE)
    loads = [line for line in counters_of(kernel).lines if line.opcode.startswith("wmma.load")]
    assert sum(line.shared_wavefronts for line in loads) > 0
    assert sum(line.bank_conflicts for line in loads) == 0


@pytest.mark.parametrize(("k", "nbytes"), [(64, 16), (68, 8), (66, 4), (65, None)])
def test_copies_are_as_wide_as_the_rows_alignment_and_no_wider(k, nbytes):
    kernel = build(f"dense:m=32,n=32,k={k}")
    widths = re.findall(r"cp\.async\.c[ag]\.shared\.global \[.*?\], \[.*?\], (\d+)", kernel.ptx)
    assert set(map(int, widths)) == ({nbytes} if nbytes else set())
    assert_right(kernel)


@pytest.mark.parametrize(("gpu", "stages"), [("t4", 2), ("a100", 3)])
def test_one_barrier_a_k_tile_and_cp_async_only_from_sm_80(gpu, stages):
    kernel = build("dense:m=64,n=64,k=320", gpu, block_k=32, stages=stages, **TILE)
    barriers = sum(line.executed for line in counters_of(kernel).lines if re.match(r"bar(rier)?\.sync", line.opcode))
    warps, k_tiles = 4, 10
    assert barriers == warps * (k_tiles + 1)
    assert re.findall(r"cp\.async\.wait_group (\d)", kernel.ptx) == ([] if gpu == "t4" else [str(stages - 2)])


@pytest.mark.parametrize(
    "config",
    [
        {"block_k": 64, "stages": 3, **TILE},  # the ring is the larger
        {"block_m": 64, "block_n": 128, "block_k": 16, "warps_m": 2, "warps_n": 1, "stages": 2, "fragment_m": 32},
        {"block_m": 8, "block_n": 128, "block_k": 16, "warps_m": 1, "warps_n": 4, "fragment_m": 8},  # idle copiers
    ],
)
def test_the_rules_give_the_shared_memory_that_the_kernel_needs(config):
    kernel = build("dense:m=64,n=128,k=320", **config)
    (launch,) = kernel.launches
    assert launch.shared_bytes == WmmaTemplate().shared_bytes(view_of(kernel.workload), kernel.config)
    assert_right(kernel)
    # All of it is used, but for the padding of the last line.
    short = dataclasses.replace(launch, shared_bytes=launch.shared_bytes - 48)
    with pytest.raises(tcsched.emulator.KernelFault, match="out of bounds"):
        assert_right(kernel.with_first_launch(**vars(short)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"fragment_m": 4}, "must be 8, 16 or 32"),
        ({"fragment_m": 8, "block_n": 16}, "whole fragment"),
        ({"block_k": 8}, "from 16 to 256"),
        ({"block_m": 48}, "power of two"),
        ({"stages": 1}, "from 2 to 8"),
        ({"split_k": 257}, "above the limit of 256"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(config, message):
    with pytest.raises(tcsched.TcschedError, match=message):
        build("dense:m=256,n=256,k=256", **config)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("gpu", ["t4", "a100"])
def test_every_shape_is_offered_a_config(gpu, dtype):
    for m, n, k in itertools.product((1, 33), repeat=3):
        configs = tcsched.space(f"dense:m={m},n={n},k={k},dtype={dtype}", gpu)
        assert any(config["template"] == "wmma" for config in configs)


@pytest.mark.parametrize(
    "spec",
    [
        "dense:m=1,n=1000,k=2048,epilogue=bias",
        "dense:m=40,n=1,k=1,epilogue=bias+residual",
        "dense:m=1,n=8,k=8,dtype=int8,transpose_b=0,epilogue=bias+requantize",
        "conv1d:n=1,w=16,ci=1,co=8,kernel=1,stride=8,pad=1,epilogue=residual",
        "conv2d_transpose:n=1,h=1,w=1,ci=8,co=8,kernel=1,stride=2,epilogue=bias",
    ],
)
def test_a_tile_with_one_live_row_or_column_stays_in_registers(spec):
    kernel = build(spec, "t4", block_m=16, block_n=16, block_k=64)
    assert kernel.resources.defect is None
    assert_right(kernel)


def test_an_operand_of_over_two_billion_elements_is_read_to_its_end():
    check = check_kernel(build("dense:m=4194320,n=16,k=512,dtype=int8", "t4"), macs=2**24)
    assert (check.failure, check.sampled) == (None, True)
