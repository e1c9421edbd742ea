"""A quantized model passes the check if it differs only by values next to a tie, and not if anything else differs."""

import numpy as np
import pytest
from tvm import relax

import tcsched
from tcsched._base.errors import Failed
from tcsched._compiler.fallback.ir.tensors import mapped
from tcsched._compiler.fallback.operators import DEFINITIONS
from tcsched._tools.cli.compile_summary import _check
from tests.compiler.frontend.support import Net
from tests.compiler.passes.models import model

SCALE, TIES = np.float32(2**-7), 32
# Each model gives the rounding errors of the first values, so that one other rounding is a large difference.
X = np.concatenate([np.arange(TIES) * 3 + 0.5, np.random.default_rng(0).uniform(0, 99, 4064)]).astype("float32") * SCALE


def in_onnx():
    net, parameters = Net(), (SCALE, np.int8(0))
    steps = net.op("QuantizeLinear", net.op("Log", net.op("Exp", net.input("x", X))), *parameters)
    errors = net.op("Sub", net.op("DequantizeLinear", steps, *parameters), "x")
    return net.model(net.op("Sin", net.op("Slice", errors, np.array([0]), np.array([TIES]))))


def in_pytorch():
    pytest.importorskip("torch")
    from tests.compiler.frontend.torch_support import exported
    from tests.compiler.pt2e.support import INT8, through_8_bits

    return exported(lambda x: (through_8_bits(x.exp().log(), float(SCALE), 0, INT8) - x)[:TIES].sin(), X)


def in_relax():
    def body(x):
        op, parameters = relax.op, (relax.const(SCALE), relax.const(0, "int8"))
        errors = op.dequantize(op.quantize(op.log(op.exp(x)), *parameters), *parameters) - x
        return op.sin(op.strided_slice(errors, [0], [0], [TIES]))

    return model(body, (X.shape, "float32"))


def multiply_result(monkeypatch, operator, factor):
    right = DEFINITIONS[operator]
    monkeypatch.setitem(DEFINITIONS, operator, lambda call: mapped(call.dtype, lambda x: x * factor, right(call)))


@pytest.mark.parametrize(
    "make", [in_onnx, *(pytest.param(each, marks=pytest.mark.slow) for each in (in_pytorch, in_relax))]
)
def test_a_last_bit_at_a_tie_is_no_fault(tmp_path, monkeypatch, make):
    name = "tensors_0" if make is in_pytorch else "x"
    multiply_result(monkeypatch, "log", 1 + 2**-22)
    check = tcsched.compile(make(), "a100", tmp_path / "model.so", check={name: X}).report["check"]
    ties = check["ties"]
    assert check["ok"] and check["outputs"][0]["relative_error"] > check["tolerance"]
    assert ties["values"] == X.size and 0 < ties["differing"] <= TIES and ties["outputs"][0]["relative_error"] < 1e-6
    verdict, explanation = _check(check, verbose=False)
    assert "agrees" in verdict and "allowed 1e-04" in verdict and f"round {ties['differing']} of them" in explanation


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["log", "sin"])
def test_a_small_fault_before_or_after_the_quantization_is_one(tmp_path, monkeypatch, operator):
    multiply_result(monkeypatch, "log", 1 + 2**-22)
    multiply_result(monkeypatch, operator, 1.001)
    with pytest.raises(Failed, match="disagrees"):
        tcsched.compile(in_onnx(), "a100", tmp_path / "model.so", check={"x": X})


@pytest.mark.slow
def test_most_values_one_step_off_are_a_fault_even_at_the_tolerance_of_float16(tmp_path, monkeypatch):
    right, net, parameters = DEFINITIONS["log"], Net(), (SCALE, np.int8(0))
    monkeypatch.setitem(
        DEFINITIONS, "log", lambda call: mapped(call.dtype, lambda x: x + 0.9 * float(SCALE), right(call))
    )
    steps = net.op("QuantizeLinear", net.op("Log", net.op("Exp", net.input("x", X))), *parameters)
    errors = net.op("Sub", net.op("DequantizeLinear", steps, *parameters), "x")
    with pytest.raises(Failed, match="disagrees"):
        tcsched.compile(net.model(net.op("Cast", errors, to=10)), "a100", tmp_path / "model.so", check={"x": X})
