"""A model passes the check if rounding only reorders close scores, and not if its scores or its choice are wrong."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import tcsched
from tcsched._base.errors import Failed
from tcsched._compiler.check.tolerance import compare_scores
from tcsched._compiler.fallback.operators import DEFINITIONS
from tcsched._tools.cli.compile_summary import _check
from tests.compiler.check.planted import WIDTH, check, follow_advice, mlp_nodes, save_onnx, weights_of_mlp


def save_with_integer_outputs(nodes, arrays, inputs, outputs):
    save_onnx("net.onnx", nodes, arrays, inputs, outputs)
    model = onnx.load("net.onnx")
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.INT64
    onnx.save(model, "net.onnx")


def save_detector(faults):
    """One tensor is split into 1,000 boxes and their scores."""
    weights, biases = weights_of_mlp(4, faults)
    nodes, arrays = mlp_nodes(weights, biases, [f"fc{at}" for at in range(4)], y="features")
    nodes += [
        helper.make_node("Unsqueeze", ["features", "zero"], ["image"]),
        helper.make_node("Split", ["image", "parts"], ["boxes", "logits"], axis=2),
        helper.make_node("Sigmoid", ["logits"], ["chances"]),
        helper.make_node("Transpose", ["chances"], ["scores"], perm=[0, 2, 1]),
        helper.make_node("NonMaxSuppression", ["boxes", "scores", "most", "half", "half"], ["kept"], "nms"),
        helper.make_node("Gather", ["kept", "two"], ["numbers"], axis=1),
        helper.make_node("Gather", ["boxes", "numbers"], ["detections"], axis=1),
    ]
    numbers = {"zero": [0], "parts": [4, WIDTH - 4], "most": [100], "half": np.float32([0.5]), "two": 2}
    arrays |= {name: np.array(value) for name, value in numbers.items()}
    save_with_integer_outputs(nodes, arrays, {"x": [1000, WIDTH]}, ["kept", "detections"])


@pytest.mark.slow
def test_a_detector_whose_rows_are_reordered_passes_and_says_so():
    save_detector({})
    report = tcsched.compile("net.onnx", "a100", cast="float16", check=True).report["check"]
    assert report["ok"] and [each["name"] for each in report["ranks"]["scores"]] == ["fc3", "chances"]
    assert report["outputs"][0]["relative_error"] != 0 and report["ranks"]["outputs"][0]["relative_error"] == 0
    assert "ranks some close ones differently" in _check(report, verbose=False)[-1]


@pytest.mark.full
def test_a_detector_keeps_only_the_layer_at_fault(capsys):
    save_detector({1: "cancellation"})
    status, report, error = check(capsys, "net.onnx", "--cast", "float16")
    assert (status, report["check"]["fault"]["layer"], report["check"]["fault"]["keep"]) == (1, "fc1", ["fc1"])
    assert follow_advice(capsys, error)[0] == 0


def save_classifier(weight):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["scores"], "fc"),
        helper.make_node("ArgMax", ["scores"], ["y"], "best", axis=1),
    ]
    save_with_integer_outputs(nodes, {"w": weight.astype("float32")}, {"x": [8, WIDTH]}, ["y"])


@pytest.mark.full
def test_an_offset_in_the_scores_does_not_hide_that_their_order_is_lost(capsys):
    save_classifier(np.ones((WIDTH, 2)) * [1, 1 + 1e-4])
    np.savez("in.npz", x=np.ones((8, WIDTH), "float32"))
    _, report, error = check(capsys, "net.onnx", "--cast", "float16", "--inputs", "in.npz")
    assert report["check"]["fault"]["layer"] == "fc" and follow_advice(capsys, error)[0] == 0


@pytest.mark.slow
def test_a_wrong_choice_from_right_scores_fails(monkeypatch):
    monkeypatch.setitem(DEFINITIONS, "argmax", DEFINITIONS["argmin"])
    save_classifier(weights_of_mlp(1, {})[0][0])
    with pytest.raises(Failed, match="at fault is 'best'"):
        tcsched.compile("net.onnx", "a100", check=True)


@pytest.mark.parametrize("fill", [-300, -1e4, -1e9, np.finfo("float32").min, -np.inf])
def test_a_mask_does_not_hide_that_the_order_is_lost(fill):
    generator = np.random.default_rng(0)
    scores, is_seen = generator.standard_normal(200).astype("float32"), generator.random(200) < 0.3

    def agrees(found):
        return compare_scores("s", np.where(is_seen, found, fill), np.where(is_seen, scores, fill), 0.01).ok

    assert agrees(scores.astype("float16").astype("float32")) and not agrees(-scores)


class Retrieving(nn.Linear):
    def forward(self, x):
        return super().forward(x).softmax(-1).topk(200)


@pytest.mark.full
def test_a_top_k_of_a_program():
    torch.manual_seed(0)
    program = torch.export.export(Retrieving(WIDTH, 1000), (torch.zeros(8, WIDTH),))
    assert tcsched.compile(program, "a100", cast="float16", check=True).report["check"]["ranks"]
