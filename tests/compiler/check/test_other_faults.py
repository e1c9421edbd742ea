"""Faults that no cast causes, and the words for each kind of mismatch."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import tcsched
from tcsched._base.errors import Failed
from tcsched._compiler.check.rebuilds import Rebuilds
from tcsched._compiler.codegen import calls
from tcsched._compiler.frontend.onnx.table import CONVERTERS
from tcsched._runtime.model.agreement import compare
from tests.compiler.check.planted import WIDTH, check, follow_advice, mlp_nodes, save_onnx, weights_of_mlp


def save_half_mlp(faults):
    nodes, arrays = mlp_nodes(*weights_of_mlp(4, faults), [f"fc{at}" for at in range(4)])
    arrays = {name: array.astype("float16") for name, array in arrays.items()}
    save_onnx("net.onnx", nodes, arrays, {"x": [8, WIDTH]}, dtype=TensorProto.FLOAT16)


def failed(capsys, *options):
    status, report, error = check(capsys, "net.onnx", *options)
    assert status == 1
    return report["check"]["fault"], error


@pytest.mark.slow
def test_a_float16_model_that_overflows_by_itself(capsys):
    save_half_mlp({1: "overflow"})
    fault, error = failed(capsys)
    assert (fault["layer"], fault["cause"], fault["keep"]) == ("fc1", "model overflow", [])
    assert fault["result"]["found"]["infinities"] > 0 and "export the model in float32" in error
    status, _, error = follow_advice(capsys, error)
    assert status == 1 and list(Path("dump").glob("kernel-*.cu")) and error.endswith("  ls -- dump\n")


def save_widening_mlp(dtype):
    """Only its second layer has 24 outputs."""
    generator, widths = np.random.default_rng(0), [16, 16, 24, 16]
    weights = [generator.standard_normal(shape).astype(dtype) for shape in itertools.pairwise(widths)]
    nodes, arrays = mlp_nodes(weights, [np.ones(width, dtype) for width in widths[1:]], ["fc0", "fc1", "fc2"])
    save_onnx("net.onnx", nodes, arrays, {"x": [8, WIDTH]}, dtype=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@pytest.fixture
def _kernel_without_its_relu(monkeypatch):
    def build(requests):
        def kernel(workload, gpu):
            spec = str(workload).replace("+relu", "") if "n=24" in str(workload) else str(workload)
            return dataclasses.replace(tcsched.build(spec, gpu), workload=workload)

        return [kernel(workload, gpu) for workload, gpu, *_ in requests]

    monkeypatch.setattr(calls, "build_kernels", build)


@pytest.mark.usefixtures("_kernel_without_its_relu")
@pytest.mark.parametrize(
    "dtype", [pytest.param("float16", marks=pytest.mark.slow), pytest.param("float32", marks=pytest.mark.full)]
)
def test_a_wrong_kernel(capsys, dtype):
    save_widening_mlp(dtype)
    fault, error = failed(capsys, *["--cast", "float16"] * (dtype == "float32"))
    assert (fault["layer"], fault["cause"], fault["first_difference"]["name"]) == ("fc1", "unknown", "relu1")
    assert fault["keep"] == ["fc1"] * (dtype == "float32") and "--dump" in error


@pytest.fixture
def _tanh_as_sigmoid(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Tanh", CONVERTERS["Sigmoid"])
    steps = ["Abs", "Tanh", "Exp", "Softmax"]
    names = ["x", "a", "b", "c", "y"]
    nodes = [helper.make_node(op, [x], [y], op.lower()) for op, x, y in zip(steps, names, names[1:], strict=False)]
    save_onnx("net.onnx", nodes, {}, {"x": [8, WIDTH]})


@pytest.mark.slow
@pytest.mark.usefixtures("_tanh_as_sigmoid")
def test_a_wrong_operator_inside_a_fused_launch(capsys):
    fault, _ = failed(capsys)
    assert (fault["layer"], fault["cause"], fault["result"]["mismatch"]) == ("tanh", "unknown", "values")


@pytest.mark.usefixtures("_tanh_as_sigmoid")
def test_the_verdict_stands_if_the_layers_cannot_be_compared(capsys, monkeypatch):
    def fail(*_):
        raise Failed("there is no room.")

    monkeypatch.setattr(Rebuilds, "results", fail)
    fault, error = failed(capsys)
    assert fault is None and "'y' disagrees" in error and "could not be compared: there is no room." in error


@pytest.mark.full
@pytest.mark.usefixtures("_kernel_without_its_relu")
def test_a_wrong_kernel_of_an_int8_model(capsys):
    generator, nodes, arrays, x = np.random.default_rng(0), [], {"zero": np.int8(0), "step": np.float32(0.03)}, "x"
    for at, shape in enumerate([(16, 16), (16, 24), (24, 16)]):
        arrays |= {f"w{at}": generator.integers(-15, 15, shape).astype("int8")}
        nodes += [
            helper.make_node("QuantizeLinear", [x, "step", "zero"], [f"q{at}"]),
            helper.make_node("DequantizeLinear", [f"q{at}", "step", "zero"], [f"d{at}"]),
            helper.make_node("DequantizeLinear", [f"w{at}", "step", "zero"], [f"v{at}"]),
            helper.make_node("MatMul", [f"d{at}", f"v{at}"], [f"h{at}"], f"fc{at}"),
            helper.make_node("Relu", [f"h{at}"], [x := f"a{at}"]),
        ]
    save_onnx("net.onnx", nodes, arrays, {"x": [8, WIDTH]}, [x])
    fault, error = failed(capsys)
    assert (fault["layer"], fault["keep"]) == ("fc1", []) and error.endswith("--dump dump\n")


@pytest.mark.parametrize(
    ("found", "wanted", "mismatch", "words"),
    [
        ([1, 2], [[1, 2]], "shape", "its shape is (2,), and should be (1, 2)"),
        ([np.nan, np.inf], [1, 2], "nans", "it has 1 NaN, and should have none"),
        ([1, 2], [np.nan, np.nan], "nans", "it has 0 NaNs, and should have 2"),
        ([np.inf, np.nan], [1, np.nan], "infinities", "it has 1 infinity, and should have none"),
        ([np.inf, 1], [-np.inf, 1], "infinities", "it has 1 infinity, as it should, but not the same ones"),
        ([np.inf, 3], [np.inf, 2], "values", "its relative error is 0.5, and its largest error 1"),
    ],
)
def test_each_kind_of_mismatch_has_its_own_words(found, wanted, mismatch, words):
    agreement = compare("y", np.array(found, "float16"), np.array(wanted, "float32"), 0.01)
    assert (agreement.ok, agreement.mismatch, agreement.how_it_differs()) == (False, mismatch, words)
