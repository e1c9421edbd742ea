"""A few small kernels that between them use every kind of launch argument, shared to save compiling."""

import functools
from typing import NamedTuple

import tcsched
from tcsched._workloads.samples import mismatch, sample_inputs


class Case(NamedTuple):
    spec: str
    gpu: str
    config: dict
    extents: dict = {}  # noqa: RUF012 (never changed)


CASES = {
    "plain": Case("dense:m=40,n=24,k=64", "a100", {"template": "mma"}),
    "workspace": Case("dense:m=70,n=64,k=256,epilogue=bias+relu", "a100", {"template": "mma", "split_k": 2}),
    "extents": Case("batch_matmul:b=2,m=64,n=32,k=32,dynamic=b+m", "a100", {"template": "mma"}, {"b": 3, "m": 131}),
    "opt_in": Case(
        "conv2d:n=1,h=9,w=9,ci=32,co=32,kernel=3x3,stride=2,pad=1,dtype=int8,dynamic=n+h+w",
        "a100",
        {"template": "mma", "block_m": 128, "block_n": 128, "block_k": 64, "stages": 4},
        {"n": 2, "h": 22, "w": 13},
    ),
    "wmma": Case("dense:m=40,n=24,k=64,out=float32", "a100", {"template": "wmma"}),
    "tensor_maps": Case("dense:m=136,n=72,k=256", "h100", {"template": "wgmma"}),
    "tensor_maps_split": Case("dense:m=64,n=64,k=512,dtype=int8", "h100", {"template": "wgmma", "split_k": 2}),
    "norm_first": Case(
        "dense:m=70,n=48,k=256,norm=rms(1),gate=relu,dynamic=m",
        "h100",
        {"template": "wgmma", "split_k": 2},
        {"m": 83},
    ),
    # One map is of a tensor under 128 KiB and one is not, since the driver's maps of small ones have to be mended.
    "tensor_memory": Case("dense:m=136,n=72,k=520", "b200", {"template": "tcgen05"}),
    "beside_tensor_memory": Case("dense:m=40,n=24,k=60", "b200", {"template": "mma"}),
}


@functools.cache
def kernel_of(name):
    return tcsched.build(CASES[name].spec, CASES[name].gpu, CASES[name].config)


def names_for(gpu):
    return [name for name, case in CASES.items() if case.gpu == gpu]


def inputs_of(name, seed=0):
    return sample_inputs(kernel_of(name).workload.at(**CASES[name].extents), exact=True, seed=seed)


def assert_right(name, output, seed=0):
    workload = kernel_of(name).workload.at(**CASES[name].extents)
    assert mismatch(workload, inputs_of(name, seed), output, exact=True) is None
