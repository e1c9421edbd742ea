"""Attention over a cache of fixed size, whose lengths and starts are read on the GPU."""

import numpy as np
import pytest

import tcsched
from tcsched._cuda.gpus import GPUS
from tcsched._runtime.emulated import emulate
from tcsched._workloads.samples import mismatch, sample_inputs
from tests.kernels.attention import support, test_warp_specialized
from tests.kernels.attention.support import assert_close, attend, attend_as, config, normal, seen_in_cache

TEMPLATES = ("flash", "flash", "flash_wgmma", "flash_tcgen05")
QUICK, SLOW, FULL = 2, 4, 320
INT32 = np.iinfo(np.int32)


def random_spec(generator):
    return f"{support.random_spec(generator)},{generator.choice(['lengths=1', 'starts=1', 'lengths=1,starts=1'])}"


def random_kernel(seed):
    template = TEMPLATES[seed % 4]
    if template == "flash":
        return tcsched.build(*support.random_pair(seed, random_spec))
    return tcsched.build(*test_warp_specialized.random_pair(template, seed, random_spec))


def random_bounds(workload, generator):
    """Mostly within the cache, and otherwise anywhere."""
    keys, bounds = workload.seq_kv, []
    for tensor in workload.key_bounds:
        usual = generator.integers(0, (keys if tensor.name == "lengths" else keys // 2) + 1, workload.b)
        unusual = generator.choice([INT32.min, -3, 0, keys, keys + 5, INT32.max], workload.b)
        bounds.append(np.where(generator.random(workload.b) < 0.75, usual, unusual).astype(np.int32))
    return bounds


def with_nan_in_dead_rows(workload, inputs):
    bounds = dict(zip((each.name for each in workload.key_bounds), inputs[3 + len(workload.masks) :], strict=True))
    is_dead = ~seen_in_cache(1, workload.seq_kv, **bounds)[:, :, 0, :, None]
    spoilt = [each.copy() for each in inputs]
    for operand, tensor in zip(workload.operands[1:], spoilt[1:], strict=False):
        np.copyto(operand.view(tensor), np.nan, where=is_dead if operand.batch > 1 else is_dead.all(0))
    return spoilt


@pytest.mark.parametrize(
    "seed",
    [pytest.param(i, marks=[pytest.mark.slow if i < SLOW else pytest.mark.full] * (i >= QUICK)) for i in range(FULL)],
)
def test_a_random_pair_matches_numpy_whatever_the_dead_rows_hold(seed):
    kernel, generator = random_kernel(seed), np.random.default_rng(seed)
    assert len(kernel.launches) == 1
    others = {key: int(generator.integers(1, 2 * value + 1)) for key, value in kernel.workload.extents.items()}
    for extents in ({}, others):
        workload = kernel.workload.at(**extents)
        inputs = sample_inputs(workload, exact=False, seed=seed)
        inputs[-len(workload.key_bounds) :] = random_bounds(workload, generator)
        spoilt = with_nan_in_dead_rows(workload, inputs)
        output = emulate(kernel, spoilt).output
        assert mismatch(workload, spoilt, output, exact=False) is None
        if workload.mask != "float16":  # a sum with its finfo.min is coarse, which only the derived bound allows for
            assert_close(output, *attend_as(workload, inputs))


def bytes_read_by_block(kernel, inputs, block):
    (run,) = emulate(kernel, inputs, blocks=lambda *_: [block]).runs
    return sum(line.global_bytes for line in run.counters.lines if line.opcode.startswith("cp.async"))


def test_the_live_keys_are_all_that_is_read_and_are_split_evenly():
    spec = "attention:b=1,heads=2,kv_heads=1,seq_q=1,seq_kv=1024,head_dim=16,lengths=1,starts=1"
    kernel = tcsched.build(spec, "a100", config(16, 16, 1, 2, 4))
    inputs = [*sample_inputs(kernel.workload, exact=True)[:3], np.int32([139]), np.int32([35])]
    queries, a_key = inputs[0].nbytes, 2 * 16 * 2
    keys = [(bytes_read_by_block(kernel, inputs, block) - queries) / a_key for block in range(4)]
    assert keys == [64 - 35, 32, 32, 139 - 128]


@pytest.mark.full
@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_token_of_llama_fills_the_gpu_in_one_launch(gpu, head_dim):
    spec = f"attention:b=1,heads=32,kv_heads=8,seq_q=1,seq_kv=8192,head_dim={head_dim},causal=bottom_right,lengths=1"
    kernel = tcsched.build(spec, gpu)
    assert len(kernel.launches) == 1
    busy_at_1024_keys = 8 * min(kernel.config["split_k"], 1024 // kernel.config["block_n"])
    assert busy_at_1024_keys >= 0.85 * GPUS[gpu].sms


def test_the_operator_takes_lengths_and_starts():
    q, k, v = normal(3, 4, 2, 16), normal(3, 2, 40, 16), normal(3, 2, 40, 16, seed=1)
    bounds = {"lengths": np.int32([40, 17, 9]), "starts": np.int32([0, 5, 8])}
    output = tcsched.attention(q, k, v, causal="bottom_right", **bounds, device="emulator")
    assert_close(output, *attend(q, k, v, seen_in_cache(2, 40, "bottom_right", **bounds)))
    for wrong in (np.int64([40, 17, 9]), np.int32([40])):
        with pytest.raises(tcsched.TcschedError, match=r"lengths is .* must be int32\[3\]"):
            tcsched.attention(q, k, v, lengths=wrong, device="emulator")
