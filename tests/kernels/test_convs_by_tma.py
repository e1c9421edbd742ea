"""Convolutions whose windows TMA loads, a box of output pixels for each tap."""

import math
import random

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import IllegalConfig, Refused
from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.configs.rank import rank
from tcsched._kernels.configs.space import legal_configs
from tcsched._kernels.configs.space_files import shipped_space
from tcsched._runtime.check import check_kernel
from tcsched._workloads.gemm.pixel_boxes import best_box, part_of_box
from tcsched._workloads.samples import sample_inputs
from tcsched._workloads.spec import as_workload
from tests.kernels.support import (
    FLOAT16_ENDINGS,
    GPUS,
    INT8_ENDINGS,
    assert_exact,
    assert_right,
    build,
    on_few_sms,
    sampled,
)

TEMPLATES = ("wgmma", "tcgen05")
CONV = "conv2d:n=2,h=6,w=10,ci=64,co=32,kernel=3,pad=1"


def random_spec(rng):
    def each(count, *choices):
        return "x".join(str(rng.choice(choices)) for _ in range(count))

    axes, groups, is_int8 = rng.choice((1, 2, 2, 2, 2, 3)), rng.choice((1, 1, 1, 2)), rng.random() < 0.35
    letters, strides = "dhw"[-axes:], [rng.choice((1, 1, 2, 3)) for _ in range(axes)]
    sizes = [stride * rng.randint(1, (70, 14, 5)[axes - 1]) for stride in strides]
    image = ",".join(f"{letter}={size}" for letter, size in zip(letters, sizes, strict=True))
    ci, co = groups * (128 if is_int8 else 64) * rng.choice((1, 1, 2, 3)), groups * 16 * rng.randint(1, 17)
    keys = f"n={rng.choice((1, 2, 3, 5, 8))},{image},ci={ci},co={co},groups={groups},kernel={each(axes, 1, 2, 3, 3)}"
    keys += f",stride={'x'.join(map(str, strides))},pad={each(2 * axes, 0, 1, 1, 3)},dilation={each(axes, 1, 1, 2)}"
    keys += rng.choice(("", f",kernel_layout=O{letters.upper()}I"))
    keys += rng.choice(("", "", ",dynamic=n", f",dynamic=n+{rng.choice(letters)}"))
    ending = ",dtype=int8" + rng.choice(INT8_ENDINGS) if is_int8 else rng.choice(FLOAT16_ENDINGS)
    return f"conv{axes}d:{keys}{ending}"


def random_kernel(template, rng):
    """On a GPU of few SMs a block takes several tiles, and on a whole one K is split."""
    while True:
        spec, gpu = random_spec(rng), rng.choice((on_few_sms, resolve_gpu))(rng.choice(GPUS[template]))
        try:
            workload = as_workload(spec)
            configs = legal_configs(workload, gpu, [shipped_space(template)]) if workload.macs < 6e7 else []
        except Refused:  # no output is left, or the rule declines it
            continue
        if configs := [config for config in configs if config["window_copy"] == 2]:
            weights = [math.sqrt(c["block_m"] * c["block_n"]) / c["split_k"] for c in configs]
            return tcsched.build(spec, gpu, rng.choices(configs, weights)[0])


@pytest.mark.parametrize(("template", "seed"), [pair for one in TEMPLATES for pair in sampled(1, 5, 40, one)])
def test_a_random_pair_is_right(template, seed):
    rng = random.Random(f"boxes {template} {seed}")
    kernel = random_kernel(template, rng)
    assert "cp.async.cg" not in kernel.ptx
    assert kernel.resources.defect is None
    assert_right(kernel)
    if least := kernel.workload.least_extents if kernel.workload.dynamic else None:
        assert_exact(kernel, **least)
        assert_exact(kernel, **{key: size + rng.randint(1, 4) for key, size in kernel.workload.extents.items()})


def test_an_infinity_stays_in_its_windows_when_a_split_runs_past_the_last_tap():
    kernel = build(f"{CONV},out=float32", "wgmma", window_copy=2, block_m=64, split_k=4)
    x, w = sample_inputs(kernel.workload, exact=True)
    x, w = x.copy(), np.ones_like(w)
    x[1, 4, 5, :] = np.inf
    out = kernel(x, w, device="emulator")
    is_reached = np.zeros(out.shape, bool)
    is_reached[1, 3:6, 4:7] = True
    assert (out[is_reached] == np.inf).all()
    assert np.isfinite(out[~is_reached]).all()


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("split_k", [1, 2, 9])
def test_a_large_kernel_is_checked_on_a_few_of_its_boxes(template, split_k):
    spec = "conv2d:n=8,h=28,w=28,ci=128,co=256,kernel=3,pad=1,epilogue=bias+residual"
    kernel = build(spec + ",dynamic=n+w" * (split_k == 1), template, window_copy=2, split_k=split_k)
    assert check_kernel(kernel, macs=10**7).failure is None


def test_a_box_covers_the_output_in_the_fewest_tiles():
    def box(keys, rows=128):
        return best_box(as_workload(f"conv2d:{keys},ci=64,co=64,kernel=3,pad=1"), rows)

    assert box("n=32,h=56,w=56") == (2, 8, 8)
    assert box("n=32,h=14,w=14") == (32, 2, 2)
    assert box("n=1,h=12,w=16", rows=192) == (1, 12, 16)
    assert box("n=32,h=14,w=14,dynamic=n")[0] == 1
    assert box("n=32,h=7,w=7,dynamic=n") == (2, 8, 8)


@pytest.mark.parametrize("seed", range(20))
def test_a_warps_rows_are_a_box_of_their_own(seed):
    rng = random.Random(seed)
    n, d, h, w = (rng.randint(1, 40) for _ in range(4))
    box = best_box(as_workload(f"conv3d:n={n},d={d},h={h},w={w},ci=64,co=64,kernel=1"), rng.choice((64, 192, 256)))
    for rows in (16, 32):
        pixels = np.stack(np.unravel_index(np.arange(math.prod(box)), box), axis=1).reshape(-1, rows, len(box))
        within = np.stack(np.unravel_index(np.arange(rows), part_of_box(box, rows)), axis=1)
        assert (pixels - pixels[:, :1] == within).all()


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("dense:m=64,n=64,k=64", "is for channels-last convolutions"),
        ("conv2d:n=1,h=8,w=8,ci=64,co=64,kernel=1", "input is a plain matrix"),
        ("conv2d:n=1,h=8,w=8,ci=96,co=64,kernel=3", "multiple of 64 input channels"),
        ("conv2d:n=1,h=8,w=8,ci=64,co=64,kernel=3,dtype=int8,kernel_layout=OHWI", "multiple of 128 input channels"),
        ("conv2d:n=1,h=9,w=8,ci=64,co=64,kernel=3,stride=2", "multiple of the stride"),
        ("conv2d:n=1,h=8,w=8,ci=64,co=64,kernel=3,stride=2,dynamic=w", "multiple of the stride"),
        ("conv3d:n=1,d=8,h=8,w=8,ci=64,co=64,kernel=3,stride=2", "tensor map of 7 dimensions"),
    ],
)
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_shape_that_has_no_boxes_is_refused_with_the_reason(template, spec, reason):
    with pytest.raises(IllegalConfig, match=reason):
        build(spec, template, window_copy=2)
    with pytest.raises(IllegalConfig, match=reason):
        tcsched.estimate(spec, GPUS[template][0], {"template": template, "window_copy": 2})


def test_rows_that_a_box_wastes_are_priced():
    def ratio(side):
        spec = f"conv2d:n=1,h={side},w={side},ci=512,co=65536,kernel=3,pad=1,kernel_layout=OHWI"
        config = {"template": "wgmma", "block_m": 128, "block_n": 128, "stages": 4, "split_k": 1}
        gathered, by_tma = (tcsched.estimate(spec, "h100", {**config, "window_copy": copy}) for copy in (1, 2))
        return by_tma / gathered

    assert ratio(32) < 1  # 8 tiles either way
    assert ratio(17) > 1.3  # 5 boxes or more, where 3 tiles hold the rows


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_it_is_the_cost_models_choice_for_resnets_first_stage(gpu):
    workload = as_workload("conv2d:n=32,h=56,w=56,ci=64,co=64,kernel=3,pad=1,kernel_layout=OHWI,epilogue=bias+relu")
    configs = legal_configs(workload, resolve_gpu(gpu))
    assert configs[rank(workload, resolve_gpu(gpu), configs).argmin()]["window_copy"] == 2


@pytest.mark.slow
def test_two_blocks_on_an_sm_each_take_several_boxes():
    spec = "conv2d:n=5,h=14,w=18,ci=64,co=80,kernel=3,pad=1,epilogue=bias+residual+relu"
    config = {"template": "wgmma", "block_m": 64, "block_n": 64, "split_k": 1, "window_copy": 2, "blocks_per_sm": 2}
    assert_right(tcsched.build(spec, on_few_sms("h100"), config))
