"""One kernel serves every batch and length, split keys included."""

import itertools
import random

import numpy as np
import pytest

import tcsched
from tcsched._runtime.emulated import emulate
from tcsched._workloads.samples import mismatch, sample_inputs
from tcsched._workloads.spec import as_workload
from tests.kernels.attention.support import assert_close, attend_as, config, random_pair

QUICK, FULL = 2, 80
DECODING = "attention:b=1,heads=2,kv_heads=1,seq_q=1,seq_kv=200,head_dim=8,dynamic=b+seq_q+seq_kv"


def dynamic_pair(index):
    pairs = (random_pair(seed) for seed in itertools.count(10_000 + 101 * index, 2))
    return next(pair for pair in pairs if as_workload(pair[0]).dynamic)


def padded(mask, generator):
    """Each row loses its start, its end or its middle."""
    hiding = False if mask.dtype == bool else generator.choice([-np.inf, -10000, np.finfo(mask.dtype).min])
    for row in mask.reshape(-1, mask.shape[-1])[:50]:
        first, end = sorted(generator.randint(0, len(row)) for _ in range(2))
        row[generator.choice([slice(first), slice(first, None), slice(first, end)])] = hiding


def assert_right_at(kernel, extents, generator):
    workload = kernel.workload.at(**extents)
    inputs = sample_inputs(workload, exact=False, seed=generator.randrange(1000))
    if workload.mask:
        padded(inputs[3], generator)
    emulation = emulate(kernel, inputs)
    assert mismatch(workload, inputs, emulation.output, exact=False) is None, extents
    if not workload.adds_mask:  # a sum with a large mask is coarse, which only the derived bound allows for
        assert_close(emulation.output, *attend_as(workload, inputs))
    return emulation


@pytest.mark.parametrize("index", [pytest.param(i, marks=[pytest.mark.full] * (i >= QUICK)) for i in range(FULL)])
def test_a_random_pair_is_right_at_one_at_a_ragged_size_and_at_a_large_one(index):
    kernel, generator = tcsched.build(*dynamic_pair(index)), random.Random(index)
    ragged = {"b": 3, "seq_q": generator.randrange(3, 70, 2), "seq_kv": generator.randrange(3, 200, 2)}
    large = {"b": 5, "seq_q": 160, "seq_kv": 16 * generator.randint(33, 48)}
    for sizes in (dict.fromkeys(large, 1), ragged, large):
        assert_right_at(kernel, {key: sizes[key] for key in kernel.workload.dynamic}, generator)


def test_keys_are_split_only_until_the_tiles_fill_the_gpu_so_the_workspace_is_bounded():
    kernel, generator = tcsched.build(DECODING, "a100", config(16, 16, 1, 2, 4)), random.Random(0)
    row_bytes, sms = 4 * (8 + 4) * 4, kernel.gpu.sms
    assert (kernel.workspace_bytes, kernel.most_workspace_bytes) == (
        2 * row_bytes + 4 * sms,
        sms * (16 * row_bytes + 4),
    )
    for b, seq_q, is_split in ((1, 1, True), (sms, 8, True), (sms + 1, 1, False), (2, 8 * sms, False)):
        emulation = assert_right_at(kernel, {"b": b, "seq_q": seq_q, "seq_kv": 35}, generator)
        assert bool(emulation.runs[0].written_count(emulation.workspace)) == is_split
