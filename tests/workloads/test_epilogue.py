"""The records of epilogue steps, and the tables that must agree with them. A new record is tested with no edit here."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import te

from tcsched._base.errors import Refused
from tcsched._kernels.templates.gemm.compute import TIR_STEPS, define, placeholders
from tcsched._runtime.torch_calls import TORCH_STEPS, torch_call
from tcsched._workloads.epilogue import STEP_KINDS, Domain, Step
from tcsched._workloads.legality import why_illegal
from tcsched._workloads.samples import mismatch, reference_of, sample_inputs
from tcsched._workloads.spec import as_workload
from tcsched._workloads.step_math import Bounded

STEPS = [
    Step(name, (-2.0, 3.0)[: len(signature)]) for name, kind in STEP_KINDS.items() for signature in kind.signatures
]
DENSE = "dense:m=24,n=16,k=8"


def workload_with(step):
    dtype = "int8" if step.kind.gives == Domain.INT8 or Domain.FLOAT32 not in step.kind.accepts else "float16"
    workload = as_workload(f"{DENSE},dtype={dtype},epilogue={step}")
    assert why_illegal(workload) is None
    return workload


@pytest.mark.parametrize("table", [TIR_STEPS, TORCH_STEPS], ids=["TIR_STEPS", "TORCH_STEPS"])
def test_a_table_has_every_step_and_no_other(table):
    assert set(table) == set(STEP_KINDS)


@pytest.mark.parametrize("step", STEPS, ids=str)
def test_tir_computes_the_reference_within_its_bound(step):
    workload = workload_with(step)
    tensors = placeholders(workload)
    on_cpu = tvm.compile(te.create_prim_func([*tensors, define(workload, tensors)]), "llvm")
    for exact in (True, False):
        inputs = sample_inputs(workload, exact=exact)
        out = tvm.runtime.empty(workload.output_shape, workload.out)
        on_cpu(*map(tvm.runtime.tensor, inputs), out)
        assert mismatch(workload, inputs, out.numpy(), exact=exact) is None
        without_step = reference_of(replace(workload, epilogue=())).output(inputs[:2])
        assert mismatch(workload, inputs, without_step, exact=exact) or (exact and step.name == "round")


@pytest.mark.parametrize("step", STEPS, ids=str)
def test_pytorch_computes_the_reference(step):
    pytest.importorskip("torch")
    workload = workload_with(step)
    inputs = sample_inputs(workload, exact=True)
    np.testing.assert_allclose(
        torch_call(workload, inputs, "cpu")().numpy(), reference_of(workload).output(inputs), 2e-3, 1e-5
    )


@pytest.mark.parametrize("step", STEPS, ids=str)
def test_the_bound_covers_an_error_in_the_steps_input(step):
    values, error = np.linspace(-12, 12, 2401), np.array(0.01)
    tensor = np.full(values.shape, -1.75) if step.takes_tensor else None
    result = step.apply(Bounded(values, error, exact=False), tensor)
    for moved in (values - error, values + error):
        difference = abs(step.apply(Bounded(moved, error, exact=False), tensor).value - result.value)
        assert (difference <= result.error + 1e-12).all()  # float64 rounds too


@pytest.mark.parametrize(
    ("keys", "dtypes"),
    [
        ("epilogue=bias+scale+residual", ["float16", "float32", "float16", "float16"]),
        ("out=float32,epilogue=scale(2)+bias", ["float32", "float32"]),
        ("dtype=int8,epilogue=bias+residual", ["int32", "int32", "int32"]),
        ("dtype=int8,epilogue=bias+scale+bias", ["int32", "float32", "float32", "float32"]),
        ("dtype=int8,epilogue=scale+bias+residual+requantize", ["float32", "float32", "int8", "float32", "int8"]),
    ],
)
def test_the_dtypes_of_the_steps_tensors_and_of_the_output(keys, dtypes):
    workload = as_workload(f"{DENSE},{keys}")
    assert [tensor.dtype for tensor in (*workload.inputs[2:], workload.output)] == dtypes


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["relu", "tanh", "sigmoid", "tanh"], "4 activations; the limit is 3"),
        (["bias"] * 17, "17 steps; the limit is 16"),
    ],
)
def test_the_limits_hold_however_a_workload_is_made(names, message):
    steps = tuple(map(Step, names))
    longest = replace(as_workload(DENSE), epilogue=steps[:-1])
    assert as_workload(str(longest)) == longest
    with pytest.raises(Refused, match=message):
        replace(longest, epilogue=steps)
    with pytest.raises(Refused, match=message):
        as_workload(f"{DENSE},epilogue={'+'.join(names)}")
