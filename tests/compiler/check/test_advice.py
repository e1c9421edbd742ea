"""What a check says of faults in `--cast float16`, and of values near its limit."""

import itertools
import subprocess
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from torch import nn

import tcsched
from tcsched._base.errors import TcschedWarning
from tcsched._base.text import shell_command
from tcsched._compiler.check import layer_map
from tcsched._compiler.check.search import fewest, pattern_for
from tcsched._compiler.transform.cast_keep import matching_layers
from tests.compiler.check.planted import (
    WIDTH,
    check,
    follow_advice,
    mlp_nodes,
    save_mlp,
    save_onnx,
    save_program,
    weights_of_mlp,
)

CAST = "--cast", "float16"


def mended(capsys, *options, file="net.onnx"):
    """The fault that the check finds, once the command that it prints has passed."""
    status, report, error = check(capsys, file, *CAST, *options)
    assert status == 1 and error.splitlines()[-1].strip() == report["check"]["command"]
    assert all(line.isprintable() for line in error.splitlines())
    assert follow_advice(capsys, error)[0] == 0
    return report["check"]["fault"]


def test_the_command_keeps_every_option_and_quotes_any_name(capsys):
    names = ["first", "-it's `a` [b]* $(c)", "red\x1b[31m\n[x]", "last"]
    save_mlp({1: "overflow"}, depth=4, names=names)
    np.savez("my inputs.npz", x=np.random.default_rng(0).standard_normal((8, WIDTH)).astype("float32"))
    fault = mended(capsys, "--inputs=my inputs.npz", "-o", "it's.so", "--keep", "last")
    assert (fault["layer"], fault["keep"]) == (names[1], [names[1], "red?[[]31m?[[]x]"])
    assert fault["result"]["found"]["infinities"] > 0 and fault["reaches"] == fault["result"]["wanted"]["largest"] > 7e4
    assert sorted(path.name for path in Path().iterdir()) == ["it's.so", "my inputs.npz", "net.onnx"]


@pytest.mark.slow
def test_several_faults_are_mended_at_once_and_python_is_told_the_same(monkeypatch):
    monkeypatch.setattr(layer_map, "_MOST_ELEMENTS", 3 * 8 * WIDTH)  # so that the layers are compared in batches
    save_mlp({1: "cancellation", 3: "overflow", 7: "underflow"}, depth=11)
    with pytest.raises(tcsched.TcschedError, match="first layer at fault is 'fc1'") as failure:
        tcsched.compile("net.onnx", "a100", cast="float16", keep="fc10", check=True)
    keep = ["fc10", *failure.value.report["check"]["fault"]["keep"]]
    assert keep == ["fc10", "fc1", "fc3", "fc4", "fc7", "fc8"] and f"keep={keep}" in str(failure.value)
    assert tcsched.compile("net.onnx", "a100", cast="float16", keep=keep, check=True).report["narrowed"] == 5


@pytest.mark.full
def test_an_input_that_overflows_in_an_old_model_with_external_data(capsys):
    save_mlp({}, depth=2, opset=8)
    onnx.save(onnx.load("net.onnx"), "net.onnx", save_as_external_data=True, size_threshold=0, location="net.data")
    np.savez("in.npz", x=np.full((8, WIDTH), 7e4, "float32") * np.eye(8, WIDTH, dtype="float32"))
    fault = mended(capsys, "--inputs", "in.npz")
    assert (fault["layer"], fault["cause"], fault["reaches"]) == ("fc0", "input overflow", 7e4)


@pytest.mark.full
def test_a_cancellation_outside_any_matmul_is_blamed_on_the_matmuls(capsys):
    (first, base, noise), _ = weights_of_mlp(3, {})
    nodes = [
        helper.make_node("MatMul", ["x", "near"], ["a"], "one"),
        helper.make_node("MatMul", ["x", "base"], ["b"], "other"),
        helper.make_node("Sub", ["a", "b"], ["c"], "difference"),
        helper.make_node("MatMul", ["c", "first"], ["y"], "head"),
    ]
    save_onnx("net.onnx", nodes, {"first": first, "base": base, "near": base + noise / 1000}, {"x": [8, WIDTH]})
    fault = mended(capsys)
    assert (fault["layer"], fault["first_difference"]["name"], fault["keep"]) == ("one", "difference", ["one", "other"])


@pytest.mark.full
@pytest.mark.parametrize(("scale", "layer", "cause"), [("x", "shrink", "underflow"), ("w", "fc", "rounding")])
def test_tiny_activations_are_blamed_on_their_layer_and_tiny_weights_on_their_matmul(capsys, scale, layer, cause):
    (weight,), _ = weights_of_mlp(1, {})
    operands = ["tiny" if name == scale else name for name in "xw"]
    nodes = [
        helper.make_node("Mul", [scale, "factor"], ["tiny"], "shrink"),
        helper.make_node("MatMul", operands, ["y"], "fc"),
    ]
    save_onnx("net.onnx", nodes, {"w": weight, "factor": np.array(1e-7, "float32")}, {"x": [8, WIDTH]})
    fault = mended(capsys)
    assert (fault["layer"], fault["cause"], fault["keep"]) == (layer, cause, ["fc"])


@pytest.mark.full
def test_a_residual_convnet_whose_layers_onnxruntime_would_fuse(capsys):
    generator = np.random.default_rng(0)
    scales = {"w0": 1e4, "w1": 1e-3, "w2": 0.1}
    arrays = {name: generator.normal(0, scale, (16, 16, 3, 3)).astype("float32") for name, scale in scales.items()}
    nodes = [
        helper.make_node("Conv", ["x", "w0", "b"], ["large"], pads=[1] * 4),
        helper.make_node("Relu", ["large"], ["a"]),
        helper.make_node("Conv", ["a", "w1", "b"], ["reader"], pads=[1] * 4),
        helper.make_node("Add", ["reader", "x"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["c"]),
        helper.make_node("Conv", ["c", "w2", "b"], ["y"], pads=[1] * 4),
    ]
    save_onnx("net.onnx", nodes, arrays | {"b": np.ones(16, "float32")}, {"x": [1, 16, 6, 6]})
    assert mended(capsys)["keep"] == ["large", "reader"]


@pytest.mark.slow
def test_state_that_one_call_spoils_for_the_next(capsys):
    weights, _ = weights_of_mlp(3, {0: "overflow"})
    nodes = [
        helper.make_node("MatMul", ["x", "w0"], ["a"], "large"),
        helper.make_node("MatMul", ["a", "w1"], ["new"], "writer"),
        helper.make_node("Add", ["x", "old"], ["sum"], "sum"),
        helper.make_node("MatMul", ["sum", "w2"], ["y"], "reader"),
    ]
    arrays = {f"w{at}": weight for at, weight in enumerate(weights)}
    save_onnx("net.onnx", nodes, arrays, {"x": [8, WIDTH], "old": [8, WIDTH]}, ["y", "new"])
    fault = mended(capsys, "--state", "old=new")
    assert (fault["layer"], fault["keep"]) == ("large", ["large", "writer"])


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.write, self.read = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.write.weight.data *= 2e5
        self.register_buffer("memory", torch.zeros(8, WIDTH))

    def forward(self, x):
        y = self.read(self.memory + x)
        self.memory.add_(self.write(x))
        return y


@pytest.mark.full
def test_a_buffer_that_overflows_in_the_second_call(capsys):
    save_program(Remembering(), torch.zeros(8, WIDTH))
    fault = mended(capsys, file="net.pt2")
    assert (fault["layer"], fault["keep"]) == ("add", ["read/linear"])


@pytest.mark.slow
def test_a_fault_in_a_branch(capsys):
    nodes, arrays = mlp_nodes(*weights_of_mlp(4, {1: "overflow"}), [f"fc{at}" for at in range(4)], y="taken")
    branches = {
        f"{key}_branch": helper.make_graph(own, key, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)])
        for key, own, name in (("then", nodes, "taken"), ("else", [helper.make_node("Neg", ["x"], ["other"])], "other"))
    }
    outer = [
        helper.make_node("ReduceMax", ["x"], ["most"], keepdims=0),
        helper.make_node("Greater", ["most", "zero"], ["condition"]),
        helper.make_node("If", ["condition"], ["y"], "choice", **branches),
    ]
    save_onnx("net.onnx", outer, arrays | {"zero": np.array(0, "float32")}, {"x": [8, WIDTH]})
    fault = mended(capsys)
    assert (fault["layer"], fault["first_difference"]["name"], fault["keep"]) == ("fc2", "choice", ["fc2"])


@pytest.mark.full
def test_a_fault_in_a_loop(capsys):
    nodes, arrays = mlp_nodes(*weights_of_mlp(4, {1: "overflow"}), [f"fc{at}" for at in range(4)], "old", "new")
    kinds = {"step": TensorProto.INT64, "go": TensorProto.BOOL, "old": TensorProto.FLOAT}
    given = [
        helper.make_tensor_value_info(name, kind, [8, WIDTH] if name == "old" else []) for name, kind in kinds.items()
    ]
    results = [helper.make_tensor_value_info(name, kinds[like], None) for name, like in (("on", "go"), ("new", "old"))]
    body = helper.make_graph([*nodes, helper.make_node("Identity", ["go"], ["on"])], "body", given, results)
    loop = helper.make_node("Loop", ["count", "", "x"], ["y"], "loop", body=body)
    save_onnx("net.onnx", [loop], arrays | {"count": np.array(3)}, {"x": [8, WIDTH]})
    assert "fc2" in mended(capsys)["keep"]


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.first.weight.data *= 2e5

    def forward(self, x):
        return torch.cond(x.max() > 0, lambda x: self.second(self.first(x)), self.third, (x,))


@pytest.mark.full
def test_a_fault_in_a_branch_of_a_program(capsys):
    save_program(Choosing(), torch.zeros(8, WIDTH))
    assert len(mended(capsys, file="net.pt2")["keep"]) == 1


def test_a_passing_check_warns_of_a_value_near_the_limit_and_changes_nothing():
    save_mlp({1: "near"}, depth=4)
    with pytest.warns(TcschedWarning, match=r"'fc1' reaches \d\.\d+e\+04 .* ends at 65504.* add --keep fc2$"):
        checked = tcsched.compile("net.onnx", "a100", "checked.so", cast="float16", check=True)
    (entry,) = checked.report["check"]["near_limit"]
    assert (entry["layer"], entry["keep"]) == ("fc1", ["fc2"]) and 16376 < entry["largest"] < 65504
    assert tcsched.compile("net.onnx", "a100", cast="float16").path.read_bytes() == checked.path.read_bytes()
    with warnings.catch_warnings():
        warnings.simplefilter("error", TcschedWarning)  # the value is as large, but no longer narrowed
        assert not tcsched.compile("net.onnx", "a100", cast="float16", keep="fc2", check=True).report["check"][
            "near_limit"
        ]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 99), min_size=1))
def test_the_search_finds_what_is_needed_in_few_trials(needed):
    trials = itertools.count()
    found = fewest(range(100), lambda kept: next(trials) >= 0 and needed <= kept)
    assert found == needed if len(needed) <= 4 else found >= needed
    assert next(trials) <= min(14 * len(needed), 65)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text("ab/.*?[]!-' \n\x1b", min_size=1, max_size=6))
def test_a_pattern_matches_its_layer(name):
    assert pattern_for(name).isprintable() and 1 in matching_layers(["other", name], [pattern_for(name)])


def test_a_shell_reads_back_the_words_of_a_command():
    words = ["plain", "it's $HOME `id`", "a\nb\x1b[0m'é7", ""]
    line = shell_command(["printf", r"%s\0", *words])
    assert line.isprintable()
    assert (
        subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout.decode().split("\0")[:-1] == words
    )
