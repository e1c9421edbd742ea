"""The spec, the tensors and the reference of dense with packed weights."""

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te

import tcsched
from tcsched._base.errors import IllegalConfig, Refused
from tcsched._kernels.templates.gemm.compute import define, placeholders
from tcsched._workloads.samples import mismatch, reference_of, sample_inputs
from tcsched._workloads.spec import as_workload
from tests.kernels.packed.support import random_spec

DENSE = "dense:m=2,n=8,k=96"
INT4 = f"{DENSE},weight_dtype=uint4,block=32"


@given(st.randoms(use_true_random=False))
@settings(max_examples=25, deadline=None)
def test_a_spec_reads_back_and_its_sampled_reference_is_the_whole_one(rng):
    workload = as_workload(random_spec(rng))
    assert as_workload(str(workload)) == workload
    reference, inputs = reference_of(workload.at()), sample_inputs(workload.at(), exact=False)
    points = reference.sample_points(8, seed=0)
    for whole, sample in zip(
        reference.allowed_range(inputs, exact=False),
        reference.allowed_range_at(inputs, points, exact=False),
        strict=True,
    ):
        np.testing.assert_array_equal(whole.ravel()[points], sample)


def test_spellings_of_one_computation_are_one_workload():
    assert as_workload(f"{INT4},dequantize=float32") == as_workload(INT4)
    assert as_workload(f"{INT4},offset=1,dequantize=float32") != as_workload(f"{INT4},offset=1")
    assert str(as_workload(f"{DENSE},block=4096,weight_dtype=i8")) == f"{DENSE},weight_dtype=int8,block=96"


def test_the_tensors_are_as_large_as_those_of_matmulnbits():
    workload = as_workload(f"{INT4},zero_point=packed,epilogue=bias")
    assert [(each.name, each.shape, each.dtype) for each in workload.inputs[1:]] == [
        ("w", (8, 48), "uint8"),
        ("w_scales", (8, 3), "float16"),
        ("w_zero_points", (8, 2), "uint8"),
        ("bias", (8,), "float16"),
    ]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"{DENSE},weight_dtype=int4", "give dense the key block"),
        (f"{DENSE},weight_dtype=int4,zero_point=3", "zero_point is for packed weights"),
        (f"{DENSE},block=32", "weight_dtype of int4, uint4, int8, uint8, not float16"),
        (f"{DENSE},weight_dtype=int4,block=48", "power of two from 16"),
        (f"{DENSE},weight_dtype=int4,block=0", "power of two from 16"),
        (f"{INT4},zero_point=16", "from 0 to 15"),
        (f"{INT4},zero_point=tensor", "packed or float"),
        (f"{INT4},scale_dtype=bfloat16", "float16 or float32"),
        (f"{INT4},scale_dtype=float32,dequantize=float16", "must be float32"),
        (f"{INT4},transpose_b=0", "no transposes"),
        (f"{INT4},dynamic=k", "cannot read 'k' at run time"),
        (f"{INT4},dtype=float32", "float32 × float16 does not run on tensor cores"),
        (f"{INT4},dtype=int8", "int8 × float16 does not run on tensor cores"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(spec, message):
    with pytest.raises(Refused, match=message):
        tcsched.build(spec, "a100")


@pytest.mark.parametrize(
    ("gpu", "config", "message"),
    [
        ("a100", {"template": "mma"}, "which has: mma_packed"),
        ("a100", {"block_k": 32}, "from 64 to 256"),
        ("t4", {"stages": 3}, "has no cp.async"),
        ("h100", {"template": "wgmma", "split_k": 2}, "must be 1 for packed weights"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(gpu, config, message):
    with pytest.raises(IllegalConfig, match=message):
        tcsched.build(INT4, gpu, config)


@pytest.mark.parametrize(
    "keys", ["weight_dtype=int4,zero_point=packed,offset=1", "weight_dtype=uint8,zero_point=float"]
)
def test_the_compute_definition_agrees_with_the_reference(keys):
    workload = as_workload(f"dense:m=2,n=3,k=37,block=16,scale_dtype=float32,{keys}")
    tensors, inputs = placeholders(workload), sample_inputs(workload, exact=False)
    function = tvm.compile(te.create_prim_func([*tensors, define(workload, tensors)]), "llvm")
    output = tvm.runtime.tensor(np.zeros((2, 3), "float16"))
    function(*map(tvm.runtime.tensor, inputs), output)
    assert mismatch(workload, inputs, output.numpy(), exact=False) is None
