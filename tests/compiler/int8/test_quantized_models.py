"""QDQ, QOperator and dynamically quantized models against onnxruntime."""

import numpy as np
import pytest
from onnxruntime import quantization

from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.passes import run_stages
from tests.compiler.frontend.nets import residual_network
from tests.compiler.frontend.support import (
    Net,
    assert_all_close,
    gemm_dtypes,
    normal,
    on_cpu,
    operators,
    run_onnxruntime,
)
from tests.compiler.int8.support import integers, quantize_statically, rewritten, run_rewritten

UINT8, INT8 = quantization.QuantType.QUInt8, quantization.QuantType.QInt8
CONTRIB = {"domain": "com.microsoft"}


def scales(*shape, size=0.02):
    return (size * (1 + abs(normal(*shape)))).astype(np.float32)


def assert_within_a_step(got, expected):
    """Two right implementations differ only where a value falls on a tie, to float32's last place."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    difference = abs(got.astype(int) - expected)
    assert difference.max() <= 1 and difference.sum() <= 2
    assert len(np.unique(expected)) > 8


@pytest.mark.parametrize(("activation", "weight"), [("uint8", "uint8"), ("int8", "int8")])
def test_linear_convolution_and_matmul(activation, weight):
    net = Net()
    x = [net.input("x", integers(activation, 2, 6, 5, 5)), scales(), integers(activation, seed=5)]
    zero = integers(weight, seed=1) if weight == "uint8" else np.int8(0)
    y = [scales(size=0.5), np.array(100, activation)]
    bias = np.arange(-2000, 2000, 1000, dtype=np.int32)
    conv = net.op("QLinearConv", *x, integers(weight, 4, 3, 3, 3), scales(4), zero, *y, bias, pads=[1] * 4, group=2)
    matmul = net.op("QLinearMatMul", *x, integers(weight, 5, 3), scales(3), np.full(3, zero), *y)
    model = net.model(conv, matmul)
    for pair in zip(run_rewritten(model, net.feeds), run_onnxruntime(model, net.feeds), strict=True):
        assert_within_a_step(*pair)


@pytest.mark.parametrize("quantized_output", [True, False])
def test_onnxruntimes_gemm(quantized_output):
    net = Net()
    x = [net.input("x", integers("uint8", 6, 9)), scales(), np.uint8(120)]
    w = [integers("uint8", 7, 9), scales(7), integers("uint8", 7, seed=4)]
    y = [scales(size=0.2), np.uint8(128)] if quantized_output else []
    model = net.model(net.op("QGemm", *x, *w, np.arange(7, dtype=np.int32) * 999, *y, transB=1, alpha=0.5, **CONTRIB))
    got, expected = run_rewritten(model, net.feeds), run_onnxruntime(model, net.feeds)
    if quantized_output:
        assert_within_a_step(got[0], expected[0])
    else:
        assert_all_close(got, expected)


def test_onnxruntimes_other_quantized_operators():
    net = Net()
    a, b = ([net.input(name, integers("uint8", 2, 9, 4, 4, seed=ord(name))), scales(), np.uint8(99)] for name in "ab")
    b[1], y = np.float32(0.01371), [np.float32(0.0517), np.uint8(111)]
    model = net.model(
        net.op("QLinearAdd", *a, *b, *y, **CONTRIB),
        net.op("QLinearMul", *a, *b, *y, **CONTRIB),
        net.op("QLinearLeakyRelu", *a, *y, alpha=0.1, **CONTRIB),
        net.op("QLinearSigmoid", *a, *y, **CONTRIB),
        net.op("QLinearGlobalAveragePool", *a, *y, **CONTRIB),
        net.op("QLinearAveragePool", *a, *y, kernel_shape=[2, 2], channels_last=1, **CONTRIB),
        net.op("QLinearConcat", *y, *a, *b, axis=1, **CONTRIB),
        net.op("QLinearSoftmax", *a, np.float32(1 / 256), np.uint8(0), opset=13, **CONTRIB),
        net.op("QLinearWhere", normal(2, 9, 4, 4) > 0, *a, *b, *y, **CONTRIB),
    )
    got = on_cpu(run_stages(load_model(model), "int8"))(*net.feeds.values())
    for pair in zip(got, run_onnxruntime(model, net.feeds), strict=True):
        assert_within_a_step(*pair)


@pytest.mark.parametrize("x", [normal(3, 8), np.zeros((3, 8), np.float32), 1 + abs(normal(3, 8))])
def test_dynamic_quantization(x):
    net, w = Net(), [integers("uint8", 8, 5), scales(5), integers("uint8", 5, seed=2)]
    data, scale, zero_point = net.op("DynamicQuantizeLinear", net.input("x", x), outputs=3)
    fused = net.op("DynamicQuantizeMatMul", "x", *w, normal(5), **CONTRIB)
    scaled = net.op("MatMulIntegerToFloat", data, w[0], scale, w[1], zero_point, w[2], **CONTRIB)
    model = net.model(data, scale, zero_point, net.op("MatMulInteger", data, w[0], zero_point, w[2]), fused, scaled)
    assert_all_close(run_rewritten(model, net.feeds), run_onnxruntime(model, net.feeds))


def test_ties_round_to_even():
    net = Net()
    model = net.model(
        net.op("QuantizeLinear", net.input("x", np.arange(-300, 300, dtype="f")), np.float32(2), np.uint8(131))
    )
    assert_all_close(
        on_cpu(run_stages(load_model(model), "int8"))(*net.feeds.values()), run_onnxruntime(model, net.feeds), 0
    )


def fake_quantized(net, x, scale, zero_point, **axis):
    return net.op("DequantizeLinear", net.op("QuantizeLinear", x, scale, zero_point, **axis), scale, zero_point, **axis)


def test_qdq_with_float_weights_and_with_two_activations():
    net = Net()
    x = fake_quantized(net, net.input("x", normal(2, 4, 6)), scales(), np.uint8(140))
    w = fake_quantized(net, normal(6, 3), scales(3), np.zeros(3, np.int8), axis=1)
    kernel = fake_quantized(net, normal(4, 3, 2), scales(3), np.zeros(3, np.int8), axis=1)
    symmetric = fake_quantized(net, "x", scales(), np.int8(0))
    model = net.model(
        net.op("MatMul", net.op("Reshape", x, [8, 6]), w),
        net.op("MatMul", x, net.op("Transpose", x, perm=[0, 2, 1])),
        net.op("ConvTranspose", symmetric, kernel, strides=[2]),
    )
    assert_all_close(run_rewritten(model, net.feeds), run_onnxruntime(model, net.feeds))


def test_a_scale_along_the_sum_stays_in_float():
    net = Net()
    x = fake_quantized(net, net.input("x", normal(2, 6)), scales(), np.uint8(140))
    model = net.model(net.op("MatMul", x, fake_quantized(net, normal(6, 3), scales(6), np.zeros(6, np.int8), axis=0)))
    mod = run_stages(load_model(model), "int8")
    assert gemm_dtypes(mod) == [("float32",) * 3]
    assert_all_close(on_cpu(mod)(*net.feeds.values()), run_onnxruntime(model, net.feeds))


def test_a_sum_that_would_overflow_int32_stays_in_float():
    net, length = Net(), 40000
    x = net.op("DequantizeLinear", net.input("x", np.full((1, length), 255, np.uint8)), np.float32(1))
    model = net.model(
        net.op("MatMul", x, net.op("DequantizeLinear", np.full((length, 1), 255, np.uint8), np.float32(1)))
    )
    (got,) = on_cpu(run_stages(load_model(model), "int8"))(*net.feeds.values())
    np.testing.assert_allclose(got, length * 255.0**2, rtol=1e-3)


def test_a_fused_residual_keeps_the_clamp_and_the_rounding():
    net, x, w = Net(), integers("int8", 8, 8), integers("int8", 8, 8)
    real = net.op("DequantizeLinear", net.input("x", x), np.float32(0.02), np.int8(-28))
    matmul = net.op("MatMul", real, net.op("DequantizeLinear", w, np.float32(0.01)))
    model = net.model(net.op("Add", real, fake_quantized(net, matmul, np.float32(0.0137), np.uint8(0))))
    assert_all_close(run_rewritten(model, net.feeds), run_onnxruntime(model, net.feeds))


@pytest.mark.parametrize(
    ("form", "activation", "weight", "per_channel"),
    [
        ("QDQ", UINT8, INT8, True),
        pytest.param("QDQ", INT8, INT8, False, marks=pytest.mark.full),
        pytest.param("QOperator", UINT8, UINT8, True, marks=pytest.mark.full),
    ],
)
def test_a_statically_quantized_network(tmp_path, form, activation, weight, per_channel):
    model, feeds = residual_network(batch=2, batch_norm=False)
    options = {"activation_type": activation, "weight_type": weight, "per_channel": per_channel}
    quantized = quantize_statically(model, feeds, tmp_path, form, **options)
    mod = rewritten(quantized)
    assert "quantize" not in operators(mod)
    (got,), (expected,) = on_cpu(mod)(*feeds.values()), run_onnxruntime(quantized, feeds)
    step = np.ptp(expected) / 255
    np.testing.assert_allclose(got, expected, atol=2.5 * step)
    assert gemm_dtypes(load_model(quantized, cast="float16")) == gemm_dtypes(mod)
