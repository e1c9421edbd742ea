"""Seeded formats, shapes, epilogues and configs of dense with packed weights."""

import random

import pytest

import tcsched
from tcsched._base.errors import IllegalConfig
from tcsched._kernels.configs.complete import complete_config
from tcsched._kernels.configs.space import legal_configs
from tcsched._workloads.gemm.packed import PACKED_DTYPES
from tcsched._workloads.spec import as_workload
from tests.kernels.support import FLOAT16_ENDINGS, GPUS, assert_exact, assert_right, on_few_sms, sampled


def random_spec(rng):
    def extent(most):
        step = rng.choice((1, 1, 2, 8, 32, 64))
        return step * rng.randint(1, max(1, most // step))

    m, n, k = rng.choice((1, rng.randint(2, 16), extent(70))), extent(rng.choice((70, 280))), extent(900)
    dtype = rng.choice((*PACKED_DTYPES, "uint4"))
    zero_point = rng.choice(("packed", "packed", "float", 0, rng.randint(1, 7) * (1 if "u" in dtype else -1)))
    keys = f"m={m},n={n},k={k},weight_dtype={dtype},block={rng.choice((16, 32, 32, 64, 128, 256, k))}"
    keys += f",zero_point={zero_point},offset={rng.choice((0, 0, 0, 1))}"
    keys += rng.choice(("", "", "", ",scale_dtype=float32", ",dequantize=float32"))
    return f"dense:{keys}{rng.choice(FLOAT16_ENDINGS)}{rng.choice(('', ',dynamic=m'))}"


def random_config(workload, gpu, rng):
    """Any that is legal. Its tile may be far too large."""
    choices = {"block_m": (16, 32, 64), "block_n": (16, 32, 64, 128), "block_k": (64, 128, 256), "stages": (2, 3, 4)}
    choices |= {"warps_m": (1, 2), "warps_n": (2, 4), "split_k": (1, 1, 2, 3, 5)}
    while True:
        try:
            return complete_config(workload, gpu, {key: rng.choice(values) for key, values in choices.items()})
        except IllegalConfig:
            continue


@pytest.mark.parametrize("seed", sampled(4, 12, 300))
def test_a_random_pair_matches_numpy(seed):
    rng = random.Random(f"packed {seed}")
    workload, gpu = as_workload(random_spec(rng)), on_few_sms(rng.choice(GPUS["mma"]))
    if seed % 2:
        kernel = tcsched.build(workload, gpu, random_config(workload, gpu, rng))
    else:
        kernel = tcsched.build(workload, gpu, rng.choice(legal_configs(workload, gpu)))
        assert kernel.resources.defect is None
    assert_right(kernel)
    for rows in (1, workload.m + rng.randint(1, 60)) if workload.dynamic else ():
        assert_exact(kernel, m=rows)
