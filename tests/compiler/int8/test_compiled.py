"""Quantized models through the whole pass, with the generated kernels run in the emulator."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import tcsched
from tcsched._runtime.model.run import run_model
from tests.compiler.frontend.nets import encoder, encoder_feeds, residual_network
from tests.compiler.frontend.support import Net, run_onnxruntime
from tests.compiler.int8.support import exact_convolution, integers, quantize_statically, typed


@pytest.mark.parametrize("gpu", ["a100", pytest.param("h100", marks=pytest.mark.full)])
def test_uint8_sums_are_exact_at_the_border_too(tmp_path, gpu):
    net, window = Net(), {"pads": [1] * 4, "strides": [1, 1], "dilations": [1, 1], "group": 1}
    x, w = integers("uint8", 1, 16, 6, 6), integers("int8", 16, 16, 3, 3)
    rows = net.input("rows", np.full((16, 16), 200, np.uint8))
    outputs = [net.op("MatMulInteger", rows, np.full((16, 16), -1, np.int8))]
    expected = [np.full((16, 16), -3200, np.int32)]
    # A model's input is padded with its zero point; what comes from a pool has its border corrected instead.
    images = net.input("x", x), net.op("MaxPool", net.input("shifted", (x ^ 128).view(np.int8)), kernel_shape=[1, 1])
    for zero_point in (0, 131):
        outputs.append(net.op("ConvInteger", images[0], w, np.uint8(zero_point), **window))
        outputs.append(net.op("ConvInteger", images[1], w, np.int8(zero_point - 128), **window))
        expected += [exact_convolution(x, w, zero_point, 0, **window)] * 2
    compiled = tcsched.compile(net.model(*outputs), gpu, tmp_path / "model.so")
    assert compiled.report["tensor_core_share"] == 1
    for found, wanted in zip(compiled(net.feeds, device="emulator").values(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("form", ["QOperator", pytest.param("QDQ", marks=pytest.mark.full)])
def test_each_quantized_convolution_is_one_launch_with_its_residual(tmp_path, form):
    model, feeds = residual_network(batch_norm=False)
    kinds = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
    quantized = quantize_statically(
        model, feeds, tmp_path, form, per_channel=True, extra_options={"WeightSymmetric": True}, **kinds
    )
    compiled = tcsched.compile(quantized, "a100", tmp_path / "model.so")
    workloads = [op["workload"] for op in compiled.report["ops"]]
    assert compiled.report["tensor_core_share"] == 1 and len(workloads) == 8
    assert all("requantize" in workload for workload in workloads)
    assert sum("+quantized_residual(" in workload for workload in workloads) == 2
    run = run_model(compiled.path, feeds, "emulator")
    # The input's quantization, two pools, and three changes of scale around the second and at the end.
    assert sum(count for name, count in run.launches.items() if not name.startswith("tcsched_")) <= 6
    (expected,) = run_onnxruntime(quantized, feeds)
    np.testing.assert_allclose(*run.outputs.values(), expected, atol=1.1 * np.ptp(expected) / 255)


def test_every_matmul_integer_of_an_encoder_is_on_tensor_cores(tmp_path):
    onnx.save(typed(encoder()), tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx", per_channel=True, reduce_range=True)
    feeds = encoder_feeds(2, 7)
    compiled = tcsched.compile(tmp_path / "int8.onnx", "a100", tmp_path / "model.so", shapes={"ids": "1..2x1..8"})
    placed = [op["workload"] for op in compiled.report["ops"] if op["config"]]
    # The query, key and value projections are merged into one. Each of the four has a variant for a single row.
    assert sum("m=1," in workload for workload in placed) == 4
    assert all("dtype=int8" in workload and "dynamic=m" in workload for workload in placed)
    (expected,) = run_onnxruntime(onnx.load(tmp_path / "int8.onnx"), feeds)
    np.testing.assert_allclose(*compiled(feeds, device="emulator").values(), expected, atol=1e-2)
