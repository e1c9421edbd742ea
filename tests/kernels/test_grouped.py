"""The template for convolutions whose groups have few channels."""

import random

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._runtime.check import check_kernel
from tcsched._runtime.emulated import emulate
from tcsched._workloads.samples import sample_inputs
from tests.kernels.support import FLOAT16_ENDINGS, INT8_ENDINGS, assert_right

GROUPED = {"template": "grouped"}
RESNEXT = "conv2d:n=32,h=56,w=56,ci=128,co=128,groups=32,kernel=3,pad=1,kernel_layout=OHWI,epilogue=bias+relu"
QUICK, FULL = 10, 200


def random_pair(seed):
    rng = random.Random(seed)
    while True:
        rank, groups = rng.choice((1, 2, 2, 2, 3)), rng.choice((2, 3, 4, 6, 8, 12, 20, 32))
        letters = "DHW"[-rank:]
        keys = [f"{letter.lower()}={rng.randint(1, (70, 12, 5)[rank - 1])}" for letter in letters]
        keys += [f"ci={groups * 2 ** rng.randint(1, 5)}", f"co={groups * 2 ** rng.randint(1, 5)}", f"groups={groups}"]
        for key, count, choices in [
            ("kernel", rank, (1, 2, 3, 3, 5)),
            ("stride", rank, (1, 1, 2)),
            ("pad", 2 * rank, (0, 1, 1, 2)),
            ("dilation", rank, (1, 1, 1, 2)),
        ]:
            keys.append(f"{key}={'x'.join(str(rng.choice(choices)) for _ in range(count))}")
        ending = rng.choice(FLOAT16_ENDINGS) if rng.random() < 0.6 else ",dtype=int8" + rng.choice(INT8_ENDINGS)
        layout = rng.choice(("", f",kernel_layout=O{letters}I"))
        spec = f"conv{rank}d:n={rng.randint(1, 3)},{','.join(keys)}{layout}{ending}"
        gpu = rng.choice(("a100", "rtx4090", "h100", "b200"))
        try:
            configs = [config for config in tcsched.space(spec, gpu) if config["template"] == "grouped"]
        except Refused:  # no output is left
            continue
        if configs:
            return spec, gpu, rng.choice(configs)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= QUICK)) for n in range(FULL)])
def test_a_random_pair_matches_numpy(seed):
    kernel = tcsched.build(*random_pair(seed))
    assert kernel.resources.defect is None
    assert_right(kernel)


@pytest.mark.parametrize("channels", [2, 4, 8])
def test_an_infinity_reaches_only_its_own_window_and_group(channels):
    size = 8 * channels
    kernel = tcsched.build(f"conv2d:n=1,h=6,w=6,ci={size},co={size},groups=8,kernel=3,pad=1", "a100", GROUPED)
    ones = [np.ones(tensor.shape, np.float16) for tensor in kernel.workload.inputs]
    finite = kernel(*ones, device="emulator")
    for channel in range(size):
        x, expected, first = ones[0].copy(), finite.copy(), channel // channels * channels
        x[0, 2, 5, channel] = expected[0, 1:4, 4:, first : first + channels] = np.inf
        np.testing.assert_array_equal(kernel(x, ones[1], device="emulator"), expected)
    w, expected = ones[1].copy(), finite.copy()
    w[1, 1, 0, 3] = expected[..., 3] = np.inf
    np.testing.assert_array_equal(kernel(ones[0], w, device="emulator"), expected)


def test_one_kernel_serves_every_batch_and_image_size():
    spec = "conv2d:n=2,h=8,w=8,ci=32,co=32,groups=8,kernel=3,stride=2,pad=1,epilogue=bias+residual,dynamic=n+h+w"
    kernel = tcsched.build(spec, "a100", GROUPED)
    for n, h, w in [(1, 1, 1), (3, 13, 6), (1, 20, 31)]:
        assert_right(kernel, n=n, h=h, w=w)


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_resnext_gets_it_and_a_sample_of_its_blocks_is_checked(gpu):
    kernel = tcsched.build(RESNEXT, gpu)
    assert (kernel.config["template"], kernel.resources.defect) == ("grouped", None)
    check = check_kernel(kernel, "emulator", macs=2**20)
    assert (check.failure, check.sampled) == (None, True)


@pytest.mark.parametrize("channels", [4, 8, 16])
def test_it_has_no_bank_conflict_and_writes_whole_sectors(channels):
    spec = f"conv2d:n=1,h=4,w=8,ci=128,co=128,groups={128 // channels},kernel=3,pad=1"
    kernel = tcsched.build(spec, "a100", {**GROUPED, "block_groups": 64 // channels, "warps": 4})
    (run,) = emulate(kernel, sample_inputs(kernel.workload, exact=True)).runs
    stores = [line for line in run.counters.lines if line.opcode.startswith("st.global")]
    assert run.counters.bank_conflicts == 0
    assert sum(line.global_bytes for line in stores) == 32 * sum(line.global_sectors for line in stores) > 0


@pytest.mark.parametrize(
    ("keys", "gpu", "config", "why"),
    [
        ("ci=32,co=32", "t4", {}, "sm_80"),
        ("ci=32,co=32,layout=NCHW", "a100", {}, "channels last"),
        ("ci=24,co=32", "a100", {}, "input channels"),
        ("ci=32,co=32", "a100", {"block_m": 24}, "multiple of 16"),
        ("ci=32,co=32", "a100", {"block_groups": 4, "warps": 4}, "32 bytes"),
        ("ci=32,co=32", "a100", {"block_groups": 128, "stages": 8}, "shared memory"),
    ],
)
def test_what_it_cannot_take_is_refused_with_the_reason(keys, gpu, config, why):
    with pytest.raises(tcsched.TcschedError, match=why):
        tcsched.build(f"conv2d:n=1,h=8,w=8,groups=8,kernel=3,{keys}", gpu, {**GROUPED, **config})
