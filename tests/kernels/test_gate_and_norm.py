"""A dense's gate and its norm: seeded pairs on each template that has them, their roundings, and their refusals."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.configs.space import legal_configs
from tcsched._kernels.configs.space_files import shipped_space
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.check import check_kernel
from tcsched._runtime.torch_calls import torch_call
from tcsched._workloads.epilogue import GATES
from tcsched._workloads.legality import why_illegal
from tcsched._workloads.samples import mismatch, reference_of, sample_inputs
from tcsched._workloads.spec import as_workload
from tests.kernels.support import GPUS, assert_exact, assert_right, build, on_few_sms, sampled

NORMS = (
    "rms(1e-05)",
    "rms(1e-06)+rounded",
    "rms(1e-06)+offset",
    "rms(0.5)+float32_weight",
    "rms(1e-05)+rounded+float32_x",
    "rms(1e-05)+float32_x+float32_weight",
    "layer(1e-05)",
    "layer(1e-12)+float32_weight",
    "layer(1e-05)+float32_x+float32_weight",
)
BEFORE_A_GATE = (
    "",
    ",epilogue=bias",
    ",epilogue=scale+bias,out=float32",
    ",epilogue=bias+clip(-2:3),accumulate=float16",
    ",dtype=int8,epilogue=dynamic_bias+dynamic_scale+bias,out=float16",
)
PACKINGS = (
    ",weight_dtype=uint4,block=32,zero_point=8",
    ",weight_dtype=uint4,block=128,zero_point=packed",
    ",weight_dtype=int8,block=4096,scale_dtype=float32",
    ",weight_dtype=int4,block=16,zero_point=float,offset=1",
)


def random_spec(rng, template, *, gate, norm):
    step = rng.choice((8, 16, 64) if template in ("wgmma", "tcgen05") else (1, 2, 8, 16, 64))
    rows = rng.randint(1, 16 if norm and template.startswith("mma") and rng.random() < 0.75 else 300)
    keys = f"m={rows},n={2 * step * rng.randint(1, 300 // step)},k={8 * rng.randint(1, rng.choice((12, 100, 300)))}"
    keys += f",transpose_b={rng.choice((0, 1, 1))}" + rng.choice(("", ",dynamic=m"))
    if template == "mma_packed":
        keys += rng.choice(PACKINGS)
    keys += f",norm={rng.choice(NORMS)}" if norm else rng.choice(("", "", ",transpose_a=1"))
    if gate:
        keys += f",gate={rng.choice(GATES)},gate_last={rng.randint(0, 1)}{rng.choice(BEFORE_A_GATE)}"
    else:
        keys += rng.choice(("", ",epilogue=bias+residual", ",epilogue=bias+gelu,out=float32"))
    return f"dense:{keys}" if norm or rng.random() < 0.8 else f"batch_matmul:b=2,{keys}"


def random_kernel(template, seed, **features):
    rng = random.Random(f"{template} {seed} {features}")
    while True:
        gpu = resolve_gpu(rng.choice(GPUS[template.removesuffix("_packed")]))
        try:
            workload = as_workload(random_spec(rng, template, **features))
            configs = legal_configs(workload, gpu, [shipped_space(template)]) if workload.macs < 4e7 else []
        except Refused:  # the record or the template declines it
            continue
        if configs:
            weights = [math.sqrt(each["block_m"] * each["block_n"]) / each["split_k"] for each in configs]
            return tcsched.build(workload, gpu, rng.choices(configs, weights)[0])


def assert_right_at_several_sizes(kernel):
    assert_right(kernel)
    for rows in (1, kernel.workload.m + 23) if kernel.workload.dynamic else ():
        assert_exact(kernel, m=rows)


@pytest.mark.parametrize(
    ("template", "seed"),
    [
        *sampled(1, 4, 150, "mma"),
        *sampled(0, 2, 60, "mma_packed"),
        *sampled(1, 3, 60, "wgmma"),
        *sampled(1, 3, 60, "tcgen05"),
    ],
)
def test_a_gated_pair_matches_numpy(template, seed):
    assert_right_at_several_sizes(random_kernel(template, seed, gate=True, norm=False))


@pytest.mark.parametrize(
    ("template", "seed"),
    [
        *sampled(2, 6, 150, "mma"),
        *sampled(1, 3, 60, "mma_packed"),
        *sampled(1, 2, 30, "wgmma"),
        *sampled(0, 2, 30, "tcgen05"),
    ],
)
def test_a_pair_with_a_norm_matches_numpy(template, seed):
    assert_right_at_several_sizes(random_kernel(template, seed, gate=seed % 2 == 1, norm=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "config"),
    [
        ("wgmma", {"block_m": 64, "block_n": 96, "warps_m": 4, "cluster_m": 2}),
        ("tcgen05", {"block_m": 128, "block_n": 128, "warps_n": 2, "cluster_m": 2}),
    ],
)
def test_a_cluster_shares_both_halves_of_the_weight(template, config):
    spec = "dense:m=300,n=400,k=136,epilogue=bias,gate=silu"
    assert_right(tcsched.build(spec, on_few_sms(GPUS[template][0]), {"template": template, "split_k": 1, **config}))


@pytest.mark.parametrize(
    ("config", "launches"),
    [
        ({"block_m": 16, "block_n": 32, "split_k": 4}, 1),
        pytest.param({"block_m": 32, "block_n": 32, "split_k": 2}, 2, marks=pytest.mark.slow),
        pytest.param({"block_m": 16, "block_n": 128, "warps_n": 1, "split_k": 8}, 2, marks=pytest.mark.slow),
    ],
)
def test_a_sampled_check_follows_the_norm_the_gate_and_split_k(config, launches):
    kernel = build(
        "dense:m=15,n=1000,k=8200,norm=rms(1e-05)+rounded,epilogue=bias,gate=gelu", "mma", block_k=32, **config
    )
    assert len(kernel.launches) == launches
    check = check_kernel(kernel, macs=2**18)
    assert check.failure is None and check.sampled


def in_pytorch(norm, x, weight):
    """As transformers writes the norms of Llama and of Gemma."""
    torch = pytest.importorskip("torch")
    x, weight = torch.tensor(x).float(), torch.tensor(weight)
    scaled = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.epsilon)
    return (weight * scaled.half() if norm.rounded else (scaled * (1.0 + weight.float())).half()).numpy()


@pytest.mark.parametrize("norm", ["rms(1e-05)+rounded", pytest.param("rms(1e-06)+offset", marks=pytest.mark.slow)])
def test_the_operand_is_the_models_own_wherever_the_norm_is_done(norm):
    workload = as_workload(f"dense:m=9,n=136,k=136,norm={norm}")
    x, _, weight = sample_inputs(workload, exact=False)
    x[1], x[2], x[3, 5], x[4, 7] = 0, np.linspace(-60000, 50000, 136), np.inf, np.nan
    inside, first = (build(workload, "mma", block_m=rows, split_k=1) for rows in (16, 32))
    assert (len(inside.launches), len(first.launches)) == (1, 2)
    operand, again = (each(x, np.eye(136, dtype=np.float16), weight, device="emulator") for each in (inside, first))
    np.testing.assert_array_equal(operand, again)
    assert np.isnan(operand[3:5]).all()
    finite = [0, 1, 2, 5, 6, 7, 8]
    # Only the order of a row's sum differs, and that seldom tips a rounding.
    assert (operand[finite] != in_pytorch(workload.norm, x, weight)[finite]).mean() < 0.005


def test_a_norm_compiles_where_nothing_else_is_float16():
    assert_right(build("dense:m=2,n=16,k=40,norm=rms(1e-05),out=float32", "mma"))


def test_the_bound_tells_one_rounding_from_two():
    twice = as_workload("dense:m=8,n=64,k=64,norm=rms(1e-05)+rounded")
    once = replace(twice, norm=replace(twice.norm, rounded=False))
    inputs = sample_inputs(twice, exact=False)
    assert mismatch(twice, inputs, reference_of(twice).output(inputs), exact=False) is None
    assert mismatch(twice, inputs, reference_of(once).output(inputs), exact=False)


@pytest.mark.parametrize(
    "keys", ["epilogue=bias,gate=silu", "gate=gelu,gate_last=1,norm=rms(1e-05)+offset", "norm=layer(0.5)"]
)
def test_pytorch_computes_the_reference(keys):
    pytest.importorskip("torch")
    workload = as_workload(f"dense:m=5,n=24,k=32,{keys}")
    inputs = sample_inputs(workload, exact=False)
    wanted = reference_of(workload).output(inputs)
    np.testing.assert_allclose(torch_call(workload, inputs, "cpu")().numpy(), wanted, atol=abs(wanted).max() / 200)


def test_the_spec_is_canonical():
    workload = as_workload("dense:gate=SiLU,m=1,n=8,k=8,gate_last=0,norm=RMS(0.00001) + offset + rounded")
    assert str(workload) == "dense:m=1,n=8,k=8,norm=rms(1e-05)+rounded+offset,gate=silu"
    assert as_workload(str(workload)) == workload
    assert [each.name for each in workload.inputs] == ["x", "w", "norm_weight"]
    assert workload.output_shape == (1, 4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("n=7,k=8,gate=silu", "n must be even and fixed"),
        ("n=8,k=8,gate=silu,dynamic=n", "n must be even and fixed"),
        ("n=8,k=8,gate=swish", "gate"),
        ("n=8,k=8,gate_last=1", "gate_last needs a gate"),
        ("n=8,k=8,gate=silu,epilogue=residual", "a value for each column"),
        ("n=8,k=12,norm=rms(0)", "k must be a multiple of 8"),
        ("n=8,k=8,norm=rms(0),dtype=int8", "a float16 dense"),
        ("n=8,k=8,norm=rms", "A norm looks like"),
        ("n=8,k=8,norm=rms(nan)", "epsilon must be"),
        ("n=8,k=8,norm=rms(0)+twice", "norm option"),
        ("n=8,k=8,norm=layer(0)+rounded", "only an RMS norm"),
    ],
)
def test_a_bad_spec_is_refused(keys, message):
    with pytest.raises(Refused, match=message):
        as_workload(f"dense:m=1,{keys}")


def test_what_cannot_be_done_says_why():
    assert "needs real numbers" in why_illegal(as_workload("dense:m=1,n=8,k=8,dtype=int8,gate=relu"))
    for key, value in (("gate", "silu"), ("norm", "rms(0)")):
        workload = as_workload(f"dense:m=1,n=8,k=8,{key}={value}")
        assert f"wmma has no {key}" in TEMPLATES["wmma"].why_not(workload, resolve_gpu("t4"))
