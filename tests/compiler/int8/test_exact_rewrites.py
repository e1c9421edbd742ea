"""The int8 rewrites keep every rounding, saturation and wrap-around that the graph has."""

import numpy as np
import pytest

import tcsched
from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.support import Net, run_onnxruntime
from tests.compiler.int8.support import integers
from tests.compiler.passes.models import const, in_emulator, model, nn, on_cpu, op, workloads

ONE = np.float32(1)
EVERY_INT8 = np.arange(-128, 128, dtype=np.int8)


def compiled_and_run(net, output, folder):
    graph = net.model(output)
    compiled = tcsched.compile(graph, "a100", folder / "model.so")
    (got,) = compiled(net.feeds, device="emulator").values()
    np.testing.assert_array_equal(got, run_onnxruntime(graph, net.feeds)[0], strict=True)
    return got, compiled.report


def residual_block(scales, zero_points, *, relu=False, is_constant=False):
    """Every int8 value as a GEMM's result, plus every int8 value. With three scales, the sum is quantized too."""
    net = Net()
    x = np.pad(EVERY_INT8[:, None], [(0, 0), (0, 15)])
    operands = (net.input("x", x), np.ones((16, 256), np.int8))
    product = net.op("MatMul", *(net.op("DequantizeLinear", each, ONE) for each in operands))
    own, other, *last = ((np.float32(scale), zero) for scale, zero in zip(scales, zero_points, strict=True))
    rounded = net.op("DequantizeLinear", net.op("QuantizeLinear", product, *own), *own)
    addend = np.tile(EVERY_INT8, (256, 1))
    residual = net.op("DequantizeLinear", addend if is_constant else net.input("residual", addend), *other)
    total = net.op("Add", rounded, residual)
    total = net.op("Relu", total) if relu else total
    return net, net.op("QuantizeLinear", total, *last[0]) if last else total


def test_a_result_is_rounded_before_its_residual_in_one_launch(tmp_path):
    got, report = compiled_and_run(*residual_block([4, 1], np.zeros(2, np.int8)), tmp_path)
    assert got[128 - 77, 128] == -76
    assert (report["launches"], report["tensor_core_share"]) == (1, 1)


@pytest.mark.parametrize("scales", [[4, 0.3, 3], pytest.param([4, 0.3], marks=pytest.mark.slow)])
def test_a_constant_residual_is_added_in_the_same_launch(tmp_path, scales):
    block = residual_block(scales, np.array([3, -7, 1], np.int8)[: len(scales)], is_constant=True)
    assert compiled_and_run(*block, tmp_path)[1]["launches"] == 1


def seeded_block(seed):
    """Scales in simple ratios put many of the sums on or beside a tie."""
    rng = np.random.default_rng(seed)
    scales = rng.choice([0.1, 0.3, 0.7, 1, 1.4], 1) * rng.choice([1, 2, 3, 6, 14], 3)
    return residual_block(scales, rng.integers(-128, 128, 3).astype(np.int8), relu=bool(seed % 2))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_every_quantized_sum_is_rounded_as_the_graph_says(tmp_path, seed):
    _, report = compiled_and_run(*seeded_block(seed), tmp_path)
    assert report["launches"] == 1


def quantized_product(scale, unit=1, relu=False):
    net = Net()
    x, w = np.pad(EVERY_INT8[:, None], [(0, 0), (0, 15)]), np.tile(np.arange(1, 17, dtype=np.int8), (16, 1))
    operands = net.op("DequantizeLinear", net.input("x", x), np.float32(unit)), net.op("DequantizeLinear", w, ONE)
    product = net.op("MatMul", *operands)
    return net, net.op("QuantizeLinear", net.op("Relu", product) if relu else product, np.float32(scale), np.int8(0))


@pytest.mark.parametrize("relu", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_tie_rounds_to_even_where_a_reciprocal_would_miss_it(tmp_path, relu):
    _, report = compiled_and_run(*quantized_product(14, relu=relu), tmp_path)
    assert report["launches"] == 1


@pytest.mark.parametrize(("scale", "unit"), [(4, 1), (0.01371, 0.00213)])
def test_other_scales_are_one_product(scale, unit):
    net, output = quantized_product(scale, unit)
    assert workloads(load_model(net.model(output))) == ["dense:m=256,n=16,k=16,dtype=int8,epilogue=requantize"]


def test_a_bias_stays_in_float_unless_the_accumulator_has_room_for_it():
    x, w, bias = integers("int8", 4, 16), integers("int8", 16, 8), np.full(8, 2**29, np.int32)
    offsets = np.full((4, 8), 2**31 - 2**20, np.int32)

    def body(x, offsets):
        real = op.astype(op.matmul(x, const(w), "int32") + offsets, "float32") * const(0.5, "float32")
        return real + op.dequantize(const(bias), const(0.5, "float32"), const(0, "int32"), 0)

    (got,) = in_emulator(model(body, x, offsets), x, offsets)
    np.testing.assert_allclose(got, (x.astype(int) @ w + offsets + bias) / 2, rtol=1e-6)


def test_an_int32_bias_wraps_around_as_in_the_graph(tmp_path):
    net = Net()
    product = net.op("MatMulInteger", net.input("x", integers("int8", 16, 16)), integers("int8", 16, 16, seed=1))
    got, report = compiled_and_run(net, net.op("Add", product, np.full(16, 2**31 - 1, np.int32)), tmp_path)
    assert report["launches"] == 1 and got.min() < 0 < got.max()


@pytest.mark.parametrize("zero_point", [const(-5, "int8"), const(300, "int32"), const(2.5, "float16")], ids=str)
def test_a_zero_point_that_its_tensor_cannot_hold(zero_point):
    x, w = np.linspace(-300, 300, 64, dtype=np.float32).reshape(4, 16), integers("int8", 16, 8)
    one, zero = const(1, "float32"), float(zero_point.value.numpy())

    def body(x):
        real = op.dequantize(op.quantize(x, one, zero_point, 0, "uint8"), one, const(200, "int32"), 0)
        return op.matmul(real, op.dequantize(const(w), one, const(0, "int8"), 0))

    expected = (np.trunc(np.clip(np.rint(x) + zero, 0, 255)) - 200) @ w
    np.testing.assert_array_equal(in_emulator(model(body, x), x)[0], expected)


def test_a_wide_zero_point_is_not_padded_into_int8():
    x, w, zero_point = integers("int8", 1, 16, 4), integers("int8", 8, 16, 3), np.array(1000, np.int32)
    mod = model(lambda x, zero: nn.conv1d(op.astype(x, "int32") - zero, const(w, "int32"), padding=1), x, zero_point)
    np.testing.assert_array_equal(in_emulator(mod, x, zero_point)[0], on_cpu(mod, x, zero_point)[0])


def test_a_dequantize_that_overflows_is_not_undone(tmp_path):
    net, scale = Net(), np.float32(1e37)
    real = net.op("DequantizeLinear", net.input("x", EVERY_INT8), scale, np.int8(0))
    got, _ = compiled_and_run(net, net.op("QuantizeLinear", real, scale, np.int8(0)), tmp_path)
    assert got[128 + 100] == 127


def test_a_dequantized_value_beyond_float16_is_infinite(tmp_path):
    net = Net(opset=21)
    real = net.op("DequantizeLinear", net.input("x", EVERY_INT8), np.float16(1000), np.int8(0))
    got, _ = compiled_and_run(net, real, tmp_path)
    assert got[[0, -1]].tolist() == [-np.inf, np.inf]
