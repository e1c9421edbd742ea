"""Quantizing in the epilogue of a float16 GEMM, and after an activation."""

import numpy as np
import pytest

import tcsched
from tests.compiler.frontend.support import Net, run_onnxruntime
from tests.compiler.int8.support import integers


def compiled_exactly(net, output, folder, **options):
    """Its workload, once its result has proved to be onnxruntime's."""
    model = net.model(output)
    compiled = tcsched.compile(model, "a100", folder / "model.so", **options)
    np.testing.assert_array_equal(*compiled(net.feeds, device="emulator").values(), *run_onnxruntime(model, net.feeds))
    (op,) = compiled.report["ops"]
    return op["workload"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_float16_gemm_quantizes_its_result_unless_the_model_rounds_it_first(tmp_path, dtype):
    """The sums are whole numbers that float32 holds and float16 does not."""
    net = Net(opset=19)
    y = net.op(
        "MatMul", net.input("x", integers("int8", 9, 32).astype(dtype)), (integers("int8", 32, 24) // 8).astype(dtype)
    )
    y = net.op("QuantizeLinear", net.op("Relu", net.op("Cast", y, to=1)), np.float32(41), np.int8(-100))
    assert ("requantize(-100)" in compiled_exactly(net, y, tmp_path, cast="float16")) == (dtype == "float32")


@pytest.mark.parametrize(("scale", "divides"), [(0.8137, False), pytest.param(82, True, marks=pytest.mark.slow)])
def test_the_division_after_a_gelu_stays_only_for_an_exact_tie(tmp_path, scale, divides):
    """gelu passes these values on unchanged. Odd multiples of 41 are ties for a scale of 82."""
    net, rows = Net(opset=20), np.arange(1, 128, dtype=np.int8).reshape(-1, 1) * np.eye(1, 16, dtype=np.int8)
    x = net.op("DequantizeLinear", net.input("x", rows), np.float32(1))
    y = net.op("MatMul", x, net.op("DequantizeLinear", np.tile(np.int8([41, 7]), (16, 8)), np.float32(1)))
    y = net.op("QuantizeLinear", net.op("Gelu", y), np.float32(scale), np.int8(-3))
    assert ("divide" in compiled_exactly(net, y, tmp_path)) == divides
