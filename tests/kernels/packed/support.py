"""Seeded formats, shapes, epilogues and configs of dense with packed weights."""

import random

from tcsched._base.errors import IllegalConfig
from tcsched._kernels.configs.complete import complete_config
from tcsched._kernels.configs.space import legal_configs
from tcsched._kernels.configs.space_files import shipped_space
from tcsched._workloads.gemm.packed import PACKED_DTYPES
from tcsched._workloads.spec import as_workload
from tests.kernels.support import FLOAT16_ENDINGS, GPUS, on_few_sms


def random_pair(seed):
    """A spec, a GPU and a config, which for an even seed is one that the space offers."""
    rng = random.Random(f"packed {seed}")
    spec = (random_decoder_spec if seed % 5 == 3 else random_spec)(rng) + rng.choice(("", ",dynamic=m"))
    workload, gpu = as_workload(spec), on_few_sms(rng.choice((*GPUS["mma"], "t4")))
    if seed % 2:
        return spec, gpu, random_config(workload, gpu, rng)
    return spec, gpu, rng.choice(legal_configs(workload, gpu, [shipped_space("mma_packed")]))


def random_pair_that_widens_first(seed):
    rng, template = random.Random(f"widened {seed}"), ("wgmma", "tcgen05")[seed % 2]
    k, gpu = 8 * rng.randint(1, 60), on_few_sms(rng.choice(GPUS[template]))
    endings = [f"n={8 * rng.randint(1, 30)}{ending}" for ending in rng.sample(FLOAT16_ENDINGS, 2)]
    endings += [f"n={16 + 16 * rng.randint(1, 15)},gate=silu", "n=128,rotary=halves,heads=2,heads_kv=1,cache=2x200"]
    spec = f"dense:m={rng.randint(1, 200)},k={k},{rng.choice(endings)},{random_format(rng, k)}"
    spec += rng.choice(("", ",norm=rms(1e-05)")) + rng.choice(("", ",dynamic=m"))
    return spec, gpu, rng.choice(legal_configs(as_workload(spec), gpu, [shipped_space(template)]))


def random_spec(rng):
    def extent(most):
        step = rng.choice((1, 1, 2, 8, 32, 64))
        return step * rng.randint(1, max(1, most // step))

    m, n, k = rng.choice((1, rng.randint(2, 16), extent(70))), extent(rng.choice((70, 280))), extent(900)
    return f"dense:m={m},n={n},k={k},{random_format(rng, k)}{rng.choice(FLOAT16_ENDINGS)}"


def random_decoder_spec(rng):
    """With a norm before it, and a gate or a rotary embedding after it."""
    k, rotary = 8 * rng.randint(1, 90), "n=128,rotary=halves,heads=2,heads_kv=1,cache=2x20"
    ending = rng.choice((f"n={2 * rng.randint(1, 100)},gate=silu", "n=192,epilogue=bias,gate=gelu_tanh", rotary))
    norm = rng.choice(("", ",norm=rms(1e-05)", ",norm=rms(1e-06)+rounded"))
    return f"dense:m={rng.choice((1, 3, 16, 21))},k={k},{ending}{norm},{random_format(rng, k)}"


def random_format(rng, k):
    dtype = rng.choice((*PACKED_DTYPES, "uint4"))
    zero_point = rng.choice(("packed", "packed", "float", 0, rng.randint(1, 7) * (1 if "u" in dtype else -1)))
    keys = f"weight_dtype={dtype},block={rng.choice((16, 32, 32, 64, 128, 256, k))}"
    keys += f",zero_point={zero_point},offset={rng.choice((0, 0, 0, 1))}"
    return keys + rng.choice(("", "", "", ",scale_dtype=float32", ",dequantize=float32"))


def random_config(workload, gpu, rng):
    """Any that is legal. Its tile may be far too large."""
    choices = {"block_m": (16, 32, 64), "block_n": (16, 32, 64, 128), "block_k": (64, 128, 256), "stages": (2, 3, 4)}
    choices |= {"warps_m": (1, 2), "warps_n": (2, 4), "split_k": (1, 1, 2, 3, 5)}
    while True:
        try:
            given = {key: rng.choice(values) for key, values in choices.items()}
            return complete_config(workload, gpu, {"template": "mma_packed", **given})
        except IllegalConfig:
            continue
