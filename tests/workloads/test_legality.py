"""The legality rule and the names of GPUs, through the public entrances."""

import pytest
import tvm

import tcsched
from tcsched._cuda.gpus import resolve_gpu

OPERATORS = [
    "dense:m=16,n=16,k=16",
    "batch_matmul:b=2,m=16,n=16,k=16",
    "conv2d:n=1,h=8,w=8,ci=16,co=16,kernel=3",
    "conv1d:n=1,w=8,ci=16,co=16,kernel=3",
    "conv3d:n=1,d=4,h=4,w=4,ci=16,co=16,kernel=3",
    "conv2d_transpose:n=1,h=8,w=8,ci=16,co=16,kernel=3",
]
DENSE = OPERATORS[0]


@pytest.mark.parametrize("spec", OPERATORS)
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [
        *((dtype, dtype) for dtype in ("float32", "tf32", "bfloat16", "float8_e4m3fn", "uint8", "int4")),
        ("float16", "float32"),
        ("float32", "float16"),
        ("uint8", "int8"),
        ("float16", "int8"),
    ],
)
def test_other_operands_are_refused_by_name(spec, dtype, weight_dtype):
    for entrance in (tcsched.build, tcsched.space):
        with pytest.raises(tcsched.IllegalWorkload, match=f"{dtype} × {weight_dtype} .* yourself"):
            entrance(f"{spec},dtype={dtype},weight_dtype={weight_dtype}", "a100")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (DENSE + ",dtype=int8,out=int8", "would narrow it. Add epilogue=requantize"),
        (DENSE + ",dtype=int8,out=float16", "would narrow it"),
        (DENSE + ",dtype=int8,accumulate=int8", "accumulate in int32"),
        (DENSE + ",dtype=int8,epilogue=gelu", "Put a scale step before it"),
        (DENSE + ",dtype=int8,epilogue=clip(0:0.5)", "whole numbers"),
        (DENSE + ",dtype=int8,epilogue=requantize+bias", "only relu and clip"),
        (DENSE + ",dtype=int8,dynamic=k", "could overflow"),
        (DENSE + ",out=int8", "float16 or float32"),
        (DENSE + ",epilogue=requantize,out=float16", "requantize gives int8"),
        ("dense:m=1,n=1,k=131072,dtype=int8", "could overflow int32; the limit is 131,071"),
        (OPERATORS[-1] + ",stride=2,dilation=2", "share a factor"),
    ],
)
def test_nothing_is_narrowed_in_silence(spec, message):
    with pytest.raises(tcsched.IllegalWorkload, match=message):
        tcsched.build(spec, "t4")


@pytest.mark.parametrize("target", ["llvm", "vulkan", "sm_61", "sm_70"])
def test_a_target_without_our_tensor_cores_is_refused(target):
    as_tvm = tvm.target.Target({"kind": "cuda", "arch": target} if target.startswith("sm") else target)
    for gpu in (target, as_tvm):
        with pytest.raises(tcsched.IllegalWorkload, match=target):
            tcsched.build(DENSE, gpu)


@pytest.mark.parametrize(
    ("given", "name", "arch"),
    [
        (" A100 ", "a100", "sm_80"),
        ("GeForce RTX 4090", "rtx4090", "sm_89"),
        ("sm_86", "sm_86", "sm_86"),
        ("sm_90", "sm_90", "sm_90a"),
        ("cuda -arch=sm_75", "sm_75", "sm_75"),
        ({"kind": "cuda", "arch": "sm_120"}, "sm_120", "sm_120"),
        ("nvidia/nvidia-h100", "h100", "sm_90a"),
        ("nvidia/geforce-rtx-3090", "rtx3090", "sm_86"),
    ],
)
def test_names_of_gpus(given, name, arch):
    assert (resolve_gpu(given).name, resolve_gpu(given).arch) == (name, arch)


@pytest.mark.parametrize(
    ("given", "message"), [("h1000", "'h100'"), ("nvidia/none", "no such target"), ("sm_99", "sm_90")]
)
def test_an_unknown_gpu_is_refused(given, message):
    with pytest.raises(tcsched.TcschedError, match=message):
        resolve_gpu(given)
