"""Attention by wgmma and by tcgen05."""

import random

import numpy as np
import pytest

import tcsched
from benchmarks.sass import count_cubin
from tcsched._cuda.gpus import resolve_gpu
from tcsched._runtime.emulated import emulate
from tcsched._search.strategy.choice import choose
from tcsched._workloads.samples import sample_inputs
from tcsched._workloads.spec import as_workload
from tests.kernels.attention.support import assert_close, assert_right, attend, normal, random_spec

GPUS = {"flash_wgmma": "h100", "flash_tcgen05": "b200"}
TILES = {"flash_wgmma": ([64, 128, 192], [16, 32, 48, 80]), "flash_tcgen05": ([128, 256], [32, 64, 96])}
QUICK, SLOW, FULL = 2, 10, 320
each_template = pytest.mark.parametrize("template", GPUS)


def build(spec, template, block_m, block_n, **knobs):
    given = {"template": template, "block_m": block_m, "block_n": block_n, "split_k": 1, **knobs}
    return tcsched.build(f"attention:{spec}", GPUS[template], given)


def random_pair(template, seed, random_spec=random_spec):
    """A third of the configs are from the space. The others need only be legal, and have more tiles of keys."""
    generator = random.Random(f"specialized {seed}")
    spec, gpu = random_spec(generator), GPUS[template]
    while seed % 3:
        given = {"template": template, "stages": generator.randint(1, 3), "split_k": generator.choice([1, 1, 1, 2, 5])}
        given["block_m"], given["block_n"] = map(generator.choice, TILES[template])
        try:
            tcsched.estimate(spec, gpu, given)
        except tcsched.TcschedError:
            continue
        return spec, gpu, given
    return spec, gpu, generator.choice([one for one in tcsched.space(spec, gpu) if one["template"] == template])


def marks_of(seed):
    return [] if seed < QUICK else [pytest.mark.slow if seed < SLOW else pytest.mark.full]


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=marks_of(seed)) for seed in range(FULL)])
def test_a_random_pair_matches_numpy(seed):
    """In half of the pairs a few blocks take all the tiles, so that each pipeline runs on from one to the next."""
    kernel = tcsched.build(*random_pair(list(GPUS)[seed % 2], seed))
    assert_right(kernel.with_first_launch(grid=(1 + seed // 4 % 3, 1, 1)) if seed // 2 % 2 else kernel, seed)


@each_template
@pytest.mark.parametrize(("keys", "tiles"), [("causal=1", 4 + 8 + 12), ("causal=1,window=40", 4 + 6 + 6)])
@pytest.mark.slow
def test_tiles_outside_the_diagonal_and_the_window_are_skipped(keys, tiles, template):
    kernel = build(f"b=1,heads=1,seq_q=384,seq_kv=384,head_dim=64,{keys}", template, 128, 32)
    (run,) = emulate(kernel, sample_inputs(kernel.workload, exact=True)).runs
    assert run.counters.macs == tiles * 128 * 32 * 2 * 64


@pytest.mark.parametrize("block_m", [128, pytest.param(256, marks=pytest.mark.slow)])
def test_blackwell_rescales_only_when_a_score_outgrows_the_maximum_by_far(block_m):
    kernel = build(f"b=1,heads=1,seq_q={block_m},seq_kv=256,head_dim=16,scale=1", "flash_tcgen05", block_m, 32)
    q, k, v = (normal(1, 1, length, 16) for length in (block_m, 256, 256))
    q[...] = np.eye(1, 16)
    # A score may exceed the maximum by ln 256 = 5.5. Each of the 8 tiles of keys is `step` above the one before.
    for step, rescalings in ((-3, 0), (0.75, 0), (2, 2), (5.5, 3), (6, 7), (60, 7)):
        k[0, 0, :, 0] = np.arange(256) // 32 * step
        emulation = emulate(kernel, [q, k, v])
        assert_close(emulation.output, *attend(q, k, v, scale=1))
        lines = emulation.runs[0].counters.lines
        stores = sum(line.executed for line in lines if line.opcode.startswith("tcgen05.st.sync.aligned.16x256b"))
        assert stores == rescalings * block_m // 16


@each_template
@pytest.mark.parametrize("width", [64, 80, 128, 256])
@pytest.mark.parametrize("keys", ["", ",causal=1", ",mask=bool,mask_axes=bk", ",mask=float16,mask_axes=bqk"])
def test_it_is_the_default_from_1024_tokens(keys, width, template):
    for shape in ("b=1,heads=8,seq_q=1024,seq_kv=1024", "b=8,heads=28,kv_heads=4,seq_q=3000,seq_kv=3000,dynamic=b"):
        workload = as_workload(f"attention:{shape},head_dim={width}{keys}")
        assert choose(workload, resolve_gpu(GPUS[template])).implementation == template


@each_template
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize(
    "keys",
    [
        "causal=1",
        "mask=float32",
        "mask=bool,mask_axes=bk,dynamic=b+seq_q+seq_kv",
        "mask=float16,mask_axes=bk",
        "mask=bool,mask_axes=bqk,dynamic=b+seq_q+seq_kv",
        "kv_heads=4,causal=1,window=512,soft_cap=50",
    ],
)
@pytest.mark.full
def test_the_default_config_neither_spills_nor_serializes_its_mmas(keys, width, template):
    kernel = tcsched.build(f"attention:b=8,heads=12,seq_q=1500,seq_kv=1500,head_dim={width},{keys}", GPUS[template])
    resources, threads = kernel.resources, kernel.launches[0].block[0]
    assert (kernel.config["template"], resources.stack_bytes, resources.warnings) == (template, 0, ())
    # setmaxnreg waits until the block has the registers that it asks for, so it must start with all of the SM's.
    assert threads == 256 or resources.registers == 65536 // threads // 8 * 8


def test_on_hopper_the_softmax_runs_while_the_second_matmul_is_in_flight():
    loop = count_cubin(build("b=1,heads=1,seq_q=128,seq_kv=1024,head_dim=64", "flash_wgmma", 128, 64).cubin).loop
    first, second = (index for index, one in enumerate(loop) if one.opcode.startswith("WARPGROUP.DEPBAR"))
    assert sum(one.opcode == "MUFU.EX2" for one in loop[first:second]) >= 64 * 64 // 128


@pytest.mark.parametrize(
    ("template", "gpu", "knobs", "reason"),
    [
        ("flash_wgmma", "a100", {}, "Hopper"),
        ("flash_tcgen05", "rtx5090", {}, "sm_100"),
        ("flash_wgmma", "h100", {"block_m": 96}, "each consumer has 64 rows"),
        ("flash_wgmma", "h100", {"block_m": 192}, "registers"),
        ("flash_wgmma", "h100", {"stages": 1}, "from 2"),
        ("flash_wgmma", "h100", {"block_n": 64, "stages": 4}, "shared memory"),
        ("flash_tcgen05", "b200", {"block_n": 48}, "multiple of 32"),
        ("flash_tcgen05", "b200", {"block_m": 256, "block_n": 32, "stages": 1}, "tensor memory"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_reason(template, gpu, knobs, reason):
    with pytest.raises(tcsched.TcschedError, match=reason):
        tcsched.build("attention:b=1,heads=1,seq_q=512,seq_kv=512,head_dim=256", gpu, {"template": template, **knobs})


@each_template
@pytest.mark.parametrize(("dtype", "fill"), [("bool", False), ("float32", -10000)])
@pytest.mark.slow
def test_padding_is_skipped_unless_it_changes_a_value(dtype, fill, template):
    """One block takes both heads, so that its warps agree on the padding more than once."""
    block_m, spec = TILES[template][0][1], f"b=1,heads=2,seq_q=20,seq_kv=300,head_dim=64,mask={dtype},mask_axes=bk"
    kernel = build(spec, template, block_m, 32).with_first_launch(grid=(1, 1, 1))
    q, k, v = (normal(1, 2, length, 64, seed=seed) for seed, length in enumerate((20, 300, 300)))
    k[0, :, 224:256] *= np.float16(3)  # a later run raises the maximum

    def tiles_taken(*visible):
        mask = np.full((1, 1, 1, 300), fill, dtype)
        for first, end in visible:
            mask[..., first:end] = dtype == "bool"
        emulation = emulate(kernel, [q, k, v, mask])
        assert_close(emulation.output, *attend(q, k, v, mask))
        return emulation.runs[0].counters.macs / (block_m * 32 * 2 * 64)

    assert tiles_taken((0, 300)) == 2 * 10
    assert tiles_taken((0, 33)) == 2 * 2
    assert tiles_taken((299, 300)) == 2 * 1
    assert tiles_taken((3, 4), (95, 97), (224, 256)) == 2 * 4
    if dtype == "bool":
        assert tiles_taken() == 0
    v[0, 1, 140, 5] = np.nan
    assert tiles_taken((3, 4), (224, 256)) == 2 + 10
