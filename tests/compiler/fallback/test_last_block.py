"""Reductions to one value, whose last block does the work of a second launch."""

import numpy as np
import pytest

import tcsched
from tests.compiler.fallback.support import assert_all_equal, schedules
from tests.compiler.frontend.support import Net, normal, run_onnxruntime


def quantized_three_times(x, shape):
    net, outputs = Net(), []
    y = net.input("x", x, shape)
    for factor in (3, -0.7, 0.1):
        outputs += net.op("DynamicQuantizeLinear", y, outputs=3)
        y = net.op("Add", net.op("Mul", net.op("DequantizeLinear", *outputs[-3:]), np.float32(factor)), "x")
    return net.model(*outputs)


@pytest.mark.parametrize(
    ("gpu", "rows", "sizes"),
    [
        ("t4", "67", (67, 67)),
        pytest.param("a100", "rows", (1, 70, 3), marks=pytest.mark.slow),
        pytest.param("h100", "0..9000", (601, 5), marks=pytest.mark.slow),
    ],
)
def test_dynamic_quantization_takes_two_launches_after_the_first(tmp_path, gpu, rows, sizes):
    model = quantized_three_times(normal(1, 260), ["rows", 260])
    library = tcsched.compile(model, gpu, tmp_path / "model.so", shapes={"x": f"{rows},260"})
    assert schedules(library).count("full reduction") == 2 and len(schedules(library)) <= 7
    for size in sizes:
        feeds = {"x": normal(size, 260) + size % 3}
        assert_all_equal(library(feeds, device="emulator").values(), run_onnxruntime(model, feeds))


@pytest.mark.slow
def test_sums_of_any_length_and_a_nan(tmp_path):
    net = Net()
    total = net.op("ReduceSum", net.input("x", normal(1), ["n"]))
    greatest = net.op("ReduceMax", net.op("Sub", "x", total))
    model = net.model(total, greatest, net.op("ReduceSum", net.op("Max", "x", greatest)))
    library = tcsched.compile(model, "a100", tmp_path / "model.so", shapes={"x": "0..1000000"})
    assert schedules(library).count("full reduction") == 2
    for x in (np.zeros(0), np.ones(1), np.arange(50_001) % 7 - 3.0, np.where(np.arange(9000) == 4100, np.nan, 1)):
        greatest = (x - x.sum()).max(initial=-np.inf)
        found = library({"x": x.astype("float32")}, device="emulator").values()
        assert_all_equal(found, [[x.sum()], [greatest], [np.maximum(x, greatest).sum()]])
