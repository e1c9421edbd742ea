"""Seeded pairs of workload and config, and the check that all kernel tests share."""

import math
import random
from dataclasses import replace

import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.configs.space import legal_configs
from tcsched._kernels.configs.space_files import shipped_space
from tcsched._runtime.emulated import emulate
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.samples import mismatch, sample_inputs
from tcsched._workloads.spec import as_workload

GPUS = {
    "wmma": ("t4", "a100"),
    "mma": ("a100", "rtx4090", "h100", "rtx5090"),
    "wgmma": ("h100",),
    "tcgen05": ("b200", "b200", "sm_103", "sm_110"),
}
INSTRUCTIONS = {
    "grouped": "mma.sync.aligned.m16n8",
    "wmma": "wmma.mma",
    "mma": "mma.sync.aligned.m16n8",
    "mma_packed": "mma.sync.aligned.m16n8",
    "wgmma": "wgmma.mma_async",
    "tcgen05": "tcgen05.mma",
}

FLOAT16_ENDINGS = (
    "",
    ",out=float32",
    ",accumulate=float16",
    ",epilogue=bias",
    ",epilogue=bias+relu",
    ",epilogue=bias+residual+relu",
    ",epilogue=bias+gelu",
    ",epilogue=gelu_tanh,out=float32",
    ",epilogue=scale(0.125)+silu",
    ",epilogue=scale+bias+sigmoid",
    ",epilogue=bias+tanh+residual,out=float32",
    ",epilogue=bias+clip(-1.5:6)",
)
INT8_ENDINGS = (
    "",
    ",epilogue=bias+relu",
    ",epilogue=residual+clip(-9000:70000)",
    ",epilogue=bias+requantize",
    ",epilogue=dynamic_bias+dynamic_scale+bias",
    ",epilogue=requantize(-7)+relu",
    ",epilogue=bias+scale+bias+residual+relu+requantize(-128)",
    ",epilogue=scale+bias+gelu",
    ",epilogue=bias+scale,out=float16",
)


def assert_right(kernel, **extents):
    """The kernel's real PTX, in the emulator with its checks on, against NumPy."""
    for exact in (True, False):
        _assert_matches(kernel, extents, exact)


def assert_exact(kernel, **extents):
    """As `assert_right`, on small integers alone."""
    _assert_matches(kernel, extents, exact=True)


def assert_exact_at_three_sizes(kernel, rng):
    """The least run-time extents, ragged ones and large ones."""
    workload, typical = kernel.workload, kernel.workload.extents
    # Steps of 16 keep a pitch aligned, so that the config's own kernel meets ragged sizes too.
    step = 1 if isinstance(workload, Conv) else rng.choice((1, 16, 16))
    ragged = {key: size + (1 if key == "b" else step) * rng.randint(0, 3) for key, size in typical.items()}
    grown = rng.choice([key for key in typical if key != "k"] or ["k"])
    large = {**typical, grown: typical[grown] * min(40, max(3, int(1e8) // workload.macs))}
    for extents in (workload.least_extents, ragged, large):
        assert_exact(kernel, **extents)


def with_run_time_extents(static, rng):
    keys = [key for key in static.dynamic_keys if key != "b" or static.op == "batch_matmul"]
    keys = [key for key in keys if key != "k" or static.dtype == "float16"]
    return replace(static, dynamic=tuple(rng.sample(keys, rng.randint(1, len(keys)))))


def _assert_matches(kernel, extents, exact):
    assert INSTRUCTIONS[kernel.config["template"]] in kernel.ptx
    workload = kernel.workload.at(**extents)
    inputs = sample_inputs(workload, exact=exact)
    fault = mismatch(workload, inputs, emulate(kernel, inputs).output, exact=exact)
    assert fault is None, f"{workload} with {kernel.config} on {kernel.gpu}: {fault}"


def on_few_sms(gpu):
    """So that at small shapes a persistent block takes several tiles, and tiles soon are too many to split K."""
    return replace(resolve_gpu(gpu), sms=6)


def sampled(quick, slow, count, *before):
    """Parameters that end in a seed: so many for the quick tests, then for the slow ones, and the rest for `full`."""
    marks = [[]] * quick + [[pytest.mark.slow]] * (slow - quick) + [[pytest.mark.full]] * (count - slow)
    return [pytest.param(*before, seed, marks=mark) for seed, mark in enumerate(marks)]


def build(spec, template, **config):
    return tcsched.build(spec, GPUS[template][0 if template != "wmma" else 1], {"template": template, **config})


def random_pair(template, seed, wanted=lambda spec, config: True):
    """A spec, a GPU, and one of the `wanted` configs that the space offers for them."""
    rng = random.Random(f"{template} {seed}")
    while True:
        spec, gpu = _random_spec(rng, aligned=template in ("wgmma", "tcgen05")), rng.choice(GPUS[template])
        try:
            configs = legal_configs(as_workload(spec), resolve_gpu(gpu), [shipped_space(template)])
        except Refused:  # no output is left, or the rule declines it
            continue
        configs = [config for config in configs if wanted(spec, config)]
        if configs and as_workload(spec).macs < 6e7:
            # Most of a space is small tiles and splits; weights give the large ones their turn.
            weights = [math.sqrt(c["block_m"] * c["block_n"]) / c["split_k"] for c in configs]
            return spec, gpu, rng.choices(configs, weights)[0]


def _random_spec(rng, aligned):
    def extent(most):
        step = rng.choice((16, 64) if aligned else (1, 1, 2, 4, 8, 16, 64))
        return step * rng.randint(1, max(1, most // step))

    def each(rank, *choices):
        return "x".join(str(rng.choice(choices)) for _ in range(rank))

    op = rng.choice(("dense", "dense", "batch_matmul", "conv2d", "conv2d", "conv1d", "conv3d", "conv2d_transpose"))
    if "conv" in op:
        rank, groups = int(op[4]), rng.choice((1, 1, 1, 2, 3))
        letters = "DHW"[-rank:]
        image = ",".join(f"{letter.lower()}={rng.randint(1, (70, 18, 8)[rank - 1])}" for letter in letters)
        ci = groups * rng.choice((3, extent(40), extent(130)))
        keys = f"n={rng.randint(1, 3)},{image},ci={ci},co={groups * extent(260 // groups)},groups={groups}"
        keys += f",kernel={each(rank, 1, 2, 3, 3, 5)},stride={each(rank, 1, 1, 2, 3)}"
        keys += f",pad={each(2 * rank, 0, 1, 1, 2)},dilation={each(rank, 1, 1, 1, 2)}"
        keys += rng.choice(("", "", f",kernel_layout=O{letters}I", f",layout=NC{letters}"))
        keys += f",output_pad={each(rank, 0, 1)}" if "transpose" in op else ""
    else:
        keys = f"b={rng.randint(1, 4)}," if op == "batch_matmul" else ""
        keys += f"m={rng.choice((rng.randint(1, 300), extent(300)))},n={extent(rng.choice((300, 300, 1400)))}"
        keys += (
            f",k={extent(rng.choice((100, 900)))},transpose_a={rng.choice((0, 0, 1))},transpose_b={rng.randint(0, 1)}"
        )
    ending = rng.choice(FLOAT16_ENDINGS) if rng.random() < 0.6 else ",dtype=int8" + rng.choice(INT8_ENDINGS)
    return f"{op}:{keys}{ending}"
