"""A config that builds can be launched, also one from outside the shipped spaces."""

import dataclasses
import random

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import IllegalConfig
from tcsched._cuda.gpus import GPUS
from tcsched._cuda.tvm_runtime import prepare_tvm
from tcsched._kernels import build as build_module
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._kernels.templates.wgmma import rules
from tcsched._runtime.launch_limits import why_cannot_launch
from tcsched._runtime.program import Launch, TensorMap
from tcsched._workloads.samples import mismatch, sample_inputs
from tcsched._workloads.spec import as_workload

TALL = {"template": "wgmma", "block_m": 384, "block_n": 64, "warps_m": 12, "stages": 2}
GEMMS = (
    "dense:m=1000,n=512,k=512",
    "dense:m=1024,n=512,k=512,transpose_a=1,transpose_b=0,out=float32,epilogue=residual",
    "batch_matmul:b=70000,m=512,n=256,k=256,dtype=int8",
    "conv2d:n=8,h=28,w=28,ci=64,co=256,kernel=3,pad=1",
)
ATTENTION = "attention:b=70000,heads=2,seq_q=512,seq_kv=512,head_dim=16"
CASES = {
    "wmma": ("t4", GEMMS),
    "mma": ("rtx4090", GEMMS),
    "mma_packed": ("rtx4090", ["dense:m=4096,n=4096,k=4096,weight_dtype=uint8,block=32,zero_point=packed"]),
    "wgmma": ("h100", GEMMS),
    "tcgen05": ("b200", GEMMS),
    "grouped": ("a100", ["conv2d:n=8,h=28,w=28,ci=512,co=512,kernel=3,pad=1,groups=64"]),
    "flash": ("a10", [ATTENTION]),
    "flash_wgmma": ("h100", [ATTENTION]),
    "flash_tcgen05": ("b200", [ATTENTION]),
}
SIZES, COUNTS = (16, 32, 64, 128, 192, 256, 384, 512), (1, 2, 4, 8, 12, 16)


def test_a_tile_of_more_rows_than_a_tma_box_is_refused(monkeypatch):
    for dtype in ("float16", "int8"):
        with pytest.raises(IllegalConfig, match="block_m=384 must be at most 256"):
            tcsched.build(f"dense:m=768,n=64,k=256,dtype={dtype}", "h100", TALL)
    monkeypatch.setattr(rules, "MAX_TMA_BOX", 512)
    monkeypatch.setattr(build_module.cache, "load", lambda *_: None)
    with pytest.raises(IllegalConfig, match=r"the TMA box of x is \(64, 384\)"):
        tcsched.build("dense:m=768,n=64,k=256", "h100", TALL)


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["dense:m=400,n=64,k=64,transpose_a=1", "conv2d:n=1,h=20,w=20,ci=16,co=64,kernel=3"])
def test_such_a_tile_runs_where_it_is_not_one_box(spec):
    kernel = tcsched.build(spec, "h100", TALL)
    inputs = sample_inputs(kernel.workload, exact=True)
    assert mismatch(kernel.workload, inputs, np.asarray(kernel(*inputs, device="emulator")), exact=True) is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"grid": (1, 65536, 1)}, "its grid"),
        ({"block": (64, 32, 1)}, "2048 threads"),
        ({"shared_bytes": 2**18}, "shared memory"),
        ({"dims": (64, 2**32 + 1)}, "dimensions"),
        ({"stride_bytes": (2**40,)}, "strides"),
        ({"stride_bytes": (136,)}, "strides"),
        ({"box": (128, 8)}, "swizzle"),
    ],
)
def test_each_of_the_drivers_limits_is_checked(change, words):
    tensor_map = TensorMap("x", "float16", (64, 64), (128,), (64, 64), 128)
    launch = Launch("kernel", (1, 1, 1), (128, 1, 1), 0, (tensor_map,))
    assert why_cannot_launch(launch, GPUS["h100"]) is None
    change = change if hasattr(launch, *change) else {"args": (dataclasses.replace(tensor_map, **change),)}
    assert words in why_cannot_launch(dataclasses.replace(launch, **change), GPUS["h100"])


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_rules_refuse_what_could_not_be_launched(name):
    """A seeded walk through the legal configs finds the tallest and the widest tile, and those are generated."""
    prepare_tvm()
    template, gpu, generator = TEMPLATES[name], GPUS[CASES[name][0]], random.Random(0)
    for workload in map(as_workload, CASES[name][1]):
        legal = [next(config for config in tcsched.space(workload, gpu) if config["template"] == name)]
        for _ in range(4000):
            keys = generator.sample(template.keys, 3)
            config = {**legal[-1], **{key: generator.choice(SIZES if "block" in key else COUNTS) for key in keys}}
            legal += [config] * (template.check_config(workload, gpu, config) is None)
        assert len(legal) > 10
        for key in template.keys[:2]:
            config = max(legal, key=lambda each: each[key])
            for launch in template.generate(workload, gpu, config, "kernel").launches_at(workload.extents, gpu.sms):
                assert why_cannot_launch(launch, gpu) is None, config
