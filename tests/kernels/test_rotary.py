"""A projection with a rotary embedding and a write to the KV cache."""

import random
from dataclasses import replace

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.templates.registry import template_named
from tcsched._runtime.check import check_kernel
from tcsched._runtime.emulated import emulate
from tcsched._search.strategy.choice import choose
from tcsched._workloads.samples import mismatch, reference_of, sample_inputs, with_own_updated, wrong_update
from tcsched._workloads.spec import as_workload
from tcsched.emulator import KernelFault
from tcsched.emulator._driver import call_on_mock_driver
from tests.kernels.support import GPUS, sampled

DECODING = "dense:m=2,n=512,k=256,dynamic=m,rotary=halves,heads=4,heads_kv=2,cache=2x40"
ONE_LAUNCH = {"template": "mma", "block_m": 16, "block_n": 32, "block_k": 64, "warps_m": 1, "warps_n": 2, "split_k": 2}


def assert_right(kernel, **extents):
    workload = kernel.workload.at(**extents)
    for exact in (True, False):
        before = sample_inputs(workload, exact=exact)
        after = with_own_updated(workload, before)
        output = emulate(kernel, after).output
        fault = mismatch(workload, before, output, exact=exact) or wrong_update(workload, before, after, output)
        assert fault is None, f"{workload} with {kernel.config} on {kernel.gpu}: {fault}"


def random_spec(rng):
    head_dim, heads_kv = rng.choice((16, 32, 64, 64, 80, 96, 128, 128, 256)), rng.choice((1, 1, 2, 3))
    heads = heads_kv * rng.choice((1, 2, 3))
    rotary_dim = rng.choice(
        (head_dim, head_dim, 16, head_dim // 2 if head_dim <= 64 else 32, 4 if head_dim < 64 else 16)
    )
    keys = f"m={rng.choice((1, 1, 3, 16, 20, 32, 33, 70))},n={(heads + 2 * heads_kv) * head_dim}"
    keys += f",k={rng.choice((64, 192, 512))},rotary={rng.choice(('halves', 'halves', 'interleaved'))}"
    keys += f",heads={heads},heads_kv={heads_kv},rotary_dim={rotary_dim}"
    keys += (
        rng.choice(("", "", ",head_norm=1e-6"))
        + rng.choice(("", "", ",epilogue=bias"))
        + rng.choice(("", ",dynamic=m"))
    )
    cache = f",cache={rng.randint(1, 3)}x{rng.randint(1, 50)}"
    return f"dense:{keys}" + rng.choice(("", cache, cache, f"{cache},cache_layout=BSHD"))


def random_kernel(template, seed):
    rng = random.Random(f"rotary {template} {seed}")
    spec, gpu = random_spec(rng), rng.choice(GPUS.get(template, GPUS["mma"]))
    spec += ",weight_dtype=uint4,block=32,zero_point=8" * (template == "mma_packed")
    spec += ",norm=rms(1e-05)" * (template != "wmma" and rng.random() < 0.4)
    configs = [config for config in tcsched.space(spec, gpu) if config["template"] == template]
    return tcsched.build(spec, gpu, rng.choice(configs))


@pytest.mark.parametrize(
    ("template", "seed"),
    [
        *sampled(2, 6, 200, "mma"),
        *sampled(1, 2, 60, "mma_packed"),
        *sampled(0, 1, 30, "wgmma"),
        *sampled(0, 1, 15, "wmma"),
        *sampled(0, 0, 15, "tcgen05"),
    ],
)
def test_a_random_pair_matches_numpy(template, seed):
    kernel = random_kernel(template, seed)
    for rows in (1, 19, 32, 45) if kernel.workload.dynamic else ():
        assert_right(kernel, m=rows)
    assert_right(kernel)


def test_the_reference_rotates_as_complex_numbers_do():
    for pairs, real, imaginary in (("halves", [0, 1], [2, 3]), ("interleaved", [0, 2], [1, 3])):
        workload = as_workload(f"dense:m=3,n=24,k=24,rotary={pairs},heads=2,heads_kv=1,rotary_dim=4")
        x, angles = np.random.default_rng(0).standard_normal((3, 4, 6)).astype("float16"), np.arange(6.0).reshape(3, 2)
        cos, sin = np.zeros((2, 3, 4), "float32")
        for columns in (real, imaginary):
            cos[:, columns], sin[:, columns] = np.cos(angles), np.sin(angles)
        found = reference_of(workload).output([x.reshape(3, 24), np.eye(24, dtype="float16"), cos, sin])
        turned = (x[:, :3, real] + 1j * x[:, :3, imaginary]) * np.exp(1j * angles)[:, None]
        x[:, :3, real], x[:, :3, imaginary] = turned.real, turned.imag
        np.testing.assert_allclose(found, x.reshape(3, 24), atol=1e-3)


def test_a_few_rows_take_one_launch_and_many_take_two():
    kernel = tcsched.build(DECODING, "h100", ONE_LAUNCH)
    assert [len(kernel.program.launches_at({"m": m}, 132)) for m in (1, 32, 33, 4000)] == [1, 1, 2, 2]
    assert check_kernel(kernel).failure is None


@pytest.mark.slow
def test_a_head_of_two_tiles_needs_its_counter_and_one_tile_its_barrier():
    static = DECODING.replace("dynamic=m,", "").replace("m=2,", "m=16,")
    kernel = tcsched.build(static, "a100", {**ONE_LAUNCH, "split_k": 1})
    with pytest.raises(KernelFault, match="race between blocks"):
        assert_right(replace(kernel, ptx=kernel.ptx.replace("atom.acq_rel", "atom.relaxed")))
    kernel = tcsched.build(static, "a100", {**ONE_LAUNCH, "block_n": 64, "split_k": 1})
    assert not kernel.program.counters
    before, _, after = kernel.ptx.rpartition("bar.sync 0, 64;")
    with pytest.raises(AssertionError, match="outputs are wrong"):
        assert_right(replace(kernel, ptx=before + after))


@pytest.mark.parametrize("spec", [DECODING, DECODING.replace("=m,", "=m+sequences,").replace("2x40", "7x40")])
def test_a_slot_outside_the_cache_is_not_written(spec):
    kernel = tcsched.build(spec, "h100", ONE_LAUNCH)
    *inputs, slots, keys, values = sample_inputs(as_workload(DECODING).at(m=6), exact=False)
    slots[:] = -1, 80, 2**32 + 3, -(2**32) + 4, 2**31 + 5, 79
    before = keys.copy()
    output = kernel(*inputs, slots, keys, values, device="emulator")
    before[1, :, 39] = output[5, 256:384].reshape(2, 64)
    np.testing.assert_array_equal(keys, before)


@pytest.mark.slow
def test_a_gpu_gives_back_the_caches():
    kernel = tcsched.build(DECODING.replace("=m,", "=m+sequences,"), "h100", ONE_LAUNCH)
    assert call_on_mock_driver("h100", check_kernel, kernel, "gpu").failure is None


@pytest.mark.slow
def test_the_check_finds_a_cache_that_is_not_written():
    kernel = tcsched.build(DECODING.replace("2x40", "1x80"), "h100", ONE_LAUNCH)
    other = as_workload(DECODING.replace("2x40", "1x80,cache_layout=BSHD"))
    assert "in key_cache" in check_kernel(replace(kernel, workload=other)).failure


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "template"), [(2, "mma"), (300, "wgmma")])
def test_a_large_workload_is_checked_by_sample(rows, template):
    spec = f"dense:m={rows},n=1024,k=256,rotary=halves,heads=4,heads_kv=2,head_norm=1e-6,cache=1x400"
    check = check_kernel(tcsched.build(spec, "h100", {"template": template}), macs=2**20)
    assert check.failure is None and check.sampled


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_the_default_config_decodes_in_one_launch_and_a_prompt_keeps_its_template(gpu):
    def config(spec):
        return choose(as_workload(spec), resolve_gpu(gpu)).config

    rotary = "n=6144,k=4096,rotary=halves,heads=32,heads_kv=8,cache=1x8192"
    workload, chosen = as_workload(f"dense:m=1,{rotary}"), config(f"dense:m=1,{rotary}")
    assert template_named(chosen["template"]).rotary_inside(workload, chosen)
    assert config(f"dense:m=2048,{rotary}") == config("dense:m=2048,n=6144,k=4096")


def test_a_spec_has_one_spelling():
    spelt = "dense:cache_layout=bhsd,rotary_dim=64,head_norm=0.000001,heads_kv=2,heads=2,rotary=Halves,m=1,n=384,k=8"
    assert str(as_workload(spelt)) == "dense:m=1,n=384,k=8,rotary=halves,heads=2,head_norm=1e-06"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("heads=2", "needs both rotary and heads"),
        ("rotary=quarters,heads=2", "quarters"),
        ("rotary=halves,heads=5", "does not divide into 5 queries"),
        ("rotary=halves,heads=2,rotary_dim=66", "from 2 to the head size, 64"),
        ("rotary=halves,heads=2,rotary_dim=2", "at most 32"),
        ("rotary=halves,heads=2,head_norm=nan", "is an epsilon"),
        ("rotary=halves,heads=2,cache=2048", "such as cache=1x2048"),
        ("rotary=halves,heads=2,out=float32", "needs out=float16"),
        ("rotary=halves,heads=2,dynamic=k", "whose n and k are fixed"),
    ],
)
def test_a_bad_spec_is_refused(keys, words):
    with pytest.raises(Refused, match=words):
        as_workload(f"dense:m=1,n=384,k=64,{keys}")
