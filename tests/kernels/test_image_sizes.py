"""Convolutions that read their image size at run time, and stems whose weights have a pitch."""

import dataclasses
import json
import random

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._runtime.kernel import kernel_from_json, kernel_to_json
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.spec import as_workload
from tests.kernels.support import assert_right, build, random_pair

STEM = "conv2d:n=2,h=23,w=22,ci=4,co=64,kernel=7,stride=2,kernel_layout=OHWI,kernel_pitch=8"


def seeds(quick, count):
    return [pytest.param(seed, marks=[pytest.mark.full] * (seed >= quick)) for seed in range(count)]


@pytest.mark.parametrize("template", ["wmma", "mma"])
@pytest.mark.parametrize("seed", seeds(3, 60))
def test_one_kernel_serves_every_image_size(template, seed):
    rng = random.Random(seed)
    pairs = (random_pair(template, f"image {seed} {attempt}") for attempt in range(1000))
    spec, gpu, _ = next(pair for pair in pairs if isinstance(as_workload(pair[0]), Conv))
    conv = as_workload(spec)
    keys = [rng.choice(conv.spatial.lower()), *(key for key in conv.dynamic_keys if rng.random() < 0.7)]
    conv = dataclasses.replace(conv, dynamic=tuple(keys))
    config = rng.choice([each for each in tcsched.space(str(conv), gpu) if each["template"] == template])
    kernel = tcsched.build(str(conv), gpu, config)
    assert_right(kernel, **conv.least_extents)
    assert_right(kernel, **{key: least + rng.randint(1, 7) for key, least in conv.least_extents.items()})


@pytest.mark.parametrize("op", ["conv2d", "conv2d_transpose"])
def test_the_least_extent_is_the_first_that_leaves_an_output(op):
    rng = random.Random(op)
    for _ in range(200):
        window = f"kernel={rng.randint(1, 7)},stride={rng.randint(1, 4)},pad={rng.randint(0, 5)}"
        conv = as_workload(f"{op}:n=1,h=64,w=64,ci=8,co=8,{window},dilation={rng.randint(1, 3)},dynamic=w")
        least = conv.least_extents["w"]
        assert conv.at(w=least).output_image[1] >= 1
        with pytest.raises(Refused):
            conv.at(w=least - 1)


def test_a_kernel_with_derived_extents_survives_json_and_refuses_too_small_an_image():
    kernel = build("conv2d:n=1,h=9,w=9,ci=8,co=8,kernel=3,stride=2,dynamic=h+w", "mma")
    assert vars(kernel_from_json(json.loads(json.dumps(kernel_to_json(kernel))))) == vars(kernel)
    with pytest.raises(Refused, match="leaves no output"):
        kernel(np.ones((1, 2, 9, 8), np.float16), np.ones((3, 3, 8, 8), np.float16), device="emulator")


def test_only_a_convolutions_own_axes_can_be_dynamic():
    with pytest.raises(Refused, match="cannot read 'h' at run time, only n, w"):
        as_workload("conv1d:n=1,w=9,ci=8,co=8,kernel=3,dynamic=h")


@pytest.mark.parametrize("template", ["wmma", "mma", "wgmma", "tcgen05"])
def test_an_infinity_reaches_only_its_own_windows_of_a_stem_with_a_pitch(template):
    kernel = build(STEM, template)
    assert_right(kernel)
    x, w = np.ones((2, 23, 22, 4), np.float16), np.ones((64, 7, 8, 4), np.float16)
    w[:, :, 7] = 0
    x[1, 8, 7, 0] = np.inf  # the pixel after the window of output column 0
    expected = np.full((2, 9, 8, 64), 7 * 7 * 4, np.float16)
    expected[1, 1:5, 1:4] = np.inf
    np.testing.assert_array_equal(kernel(x, w, device="emulator"), expected)


@pytest.mark.parametrize(
    "keys",
    [
        "ci=4,kernel=3,stride=2,kernel_pitch=4,dtype=int8,kernel_layout=OHWI",
        "ci=3,kernel=3,stride=2,pad=1,kernel_pitch=5",
        "ci=16,kernel=2x3,pad=1,kernel_pitch=4,layout=NCHW",
        "ci=3,kernel=7,stride=2",
    ],
)
def test_a_pitch_in_any_layout(keys):
    assert_right(build(f"conv2d:n=1,h=12,w=12,co=16,{keys}", "mma"))


def test_a_pitch_below_the_kernels_width_is_refused():
    with pytest.raises(Refused, match="kernel_pitch=2"):
        as_workload("conv2d:n=1,h=9,w=9,ci=8,co=8,kernel=3,kernel_pitch=2")
