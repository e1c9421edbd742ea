"""`--keep`: which layers a pattern names, and that they stay float32."""

import json
import logging

import numpy as np
import onnx
import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.rewrite import dtypes_in
from tcsched._compiler.transform.cast_keep import matching_layers
from tcsched._tools.cli.main import main
from tests.compiler.frontend.nets import encoder, residual_network
from tests.compiler.frontend.support import Net, assert_all_close, gemm_dtypes, normal, run_onnxruntime

NAMES = [
    "/encoder/layer.3/output/dense/MatMul",
    "/encoder/layer.3/output/Add",
    "/encoder/layer.30/output/dense/MatMul",
    "/layer1/layer1.0/downsample/downsample.0/Conv",
    "blocks.3.mlp/linear_7",
    "mix[0]",
    "mix0",
]


@pytest.mark.parametrize(
    ("pattern", "places"),
    [
        ("encoder.layer.3.*", {0, 1}),
        ("encoder.layer.3", {0, 1}),
        ("/encoder/layer.3/", {0, 1}),
        ("/encoder/layer.3/*", {0, 1}),
        ("encoder.layer.3*", {0, 1, 2}),
        ("*.dense", {0, 2}),
        ("*/MatMul", {0, 2}),
        ("layer1.0.downsample.0", {3}),
        ("/layer1/layer1.0", {3}),
        ("blocks.[0-3]", {4}),
        ("mix[0]", {5}),
        ("mix[01]", {6}),
    ],
)
def test_a_pattern_names_layers_and_modules(pattern, places):
    assert matching_layers(NAMES, [pattern]) == places


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.text("ab/.*?[]!-\\\n", min_size=1, max_size=6), min_size=1, max_size=4))
def test_every_layer_is_matched_by_its_own_name(names):
    assert all(place in matching_layers(names, [name]) for place, name in enumerate(names))


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [("layer.3.*", "mean 'encoder.layer.3'"), ("block.3.mlp", "mean 'blocks.3.mlp'"), ("zzz", "such as '/encoder")],
)
def test_a_pattern_that_matches_nothing_is_refused(pattern, hint):
    with pytest.raises(Refused, match=f"matches no layer.*{hint}"):
        matching_layers(NAMES, ["mix0", pattern])


@pytest.mark.parametrize(
    ("options", "words"), [({"keep": ["v1_0"]}, "no --cast"), ({"keep": [3], "cast": "float16"}, "names of layers")]
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(Refused, match=words):
        load_model(encoder(), **options)


def layers(model, op_type):
    return [node.output[0] for node in model.graph.node if node.op_type == op_type]


def wide_gemms(model, keep, shapes=None):
    dtypes = gemm_dtypes(load_model(model, shapes, "float16", keep=keep))
    return [place for place, each in enumerate(dtypes) if each == ("float32",) * 3]


@pytest.mark.parametrize("op_type", ["Conv", "BatchNormalization"])
def test_a_convolution_is_kept_with_its_batch_norm(op_type):
    model, _ = residual_network()
    assert wide_gemms(model, layers(model, op_type)[2]) == [2]


@pytest.mark.parametrize(("op_type", "index"), [("MatMul", 3), ("Softmax", 0), ("MatMul", 4)])
def test_any_of_its_layers_keeps_an_attention(op_type, index):
    model = encoder()
    assert wide_gemms(model, layers(model, op_type)[index], {"ids": "1x8"}) == [3, 4]


def test_keeping_everything_narrows_nothing():
    assert "float16" not in dtypes_in(load_model(residual_network()[0], cast="float16", keep="*"))


def test_a_kept_activation_reads_and_writes_float32():
    net = Net()
    hidden = net.op("Relu", net.op("MatMul", net.input("x", normal(4, 16)), normal(16, 16)))
    model = net.model(net.op("MatMul", hidden, normal(16, 8)))
    results = [gemm_dtypes(load_model(model, cast="float16", keep=keep))[0][2] for keep in ([], [hidden])]
    assert results == ["float16", "float32"]


@pytest.mark.parametrize(("keep", "count"), [("y", 0), ("a", 1), ("c", 2)])
def test_a_branch_is_kept_with_its_if(keep, count):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        choice (float[8, 8] x, float[8, 8] w, bool flag) => (float[8, 8] y) {
            c = Not(flag)
            y = If(c) <
                then_branch = one () => (float[8, 8] a) { a = MatMul(x, w) },
                else_branch = other () => (float[8, 8] b) { b = MatMul(w, x) }>
        }
    """)
    assert load_model(model, cast="float16", keep=keep).attrs.get("tcsched.narrowed", 0) == count


def test_a_branch_that_is_known_to_run_is_kept_with_its_if():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        choice (float[8, 8] x, float[8, 8] w) => (float[8, 8] z) {
            c = Constant <value = bool {1}> ()
            y = If(c) <
                then_branch = one () => (float[8, 8] a) { a = MatMul(x, w) },
                else_branch = other () => (float[8, 8] b) { b = MatMul(w, x) }>
            z = MatMul(y, w)
        }
    """)
    assert wide_gemms(model, "y") == [0]


@pytest.mark.parametrize(("steps", "keep", "count"), [(5, "last", 1), (1, "last", 1), (5, "of_row", 3)])
def test_a_matmul_outside_its_loop_is_kept_with_it(steps, keep, count):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        scanning (float[8, 8] first, float[{steps}, 8, 8] xs, float[8, 8] w) => (float[8, 8] y) {{
            last = Scan(first, xs) <num_scan_inputs=1, body = step (float[8, 8] h, float[8, 8] x) => (float[8, 8] s) {{
                of_row = MatMul(x, w)
                carried = MatMul(h, w)
                invariant = MatMul(w, w)
                s = Sum(of_row, carried, invariant)
            }}>
            y = MatMul(last, w)
        }}
    """)
    assert load_model(model, cast="float16", keep=keep).attrs["tcsched.narrowed"] == count


@pytest.mark.slow
def test_a_programs_scan_is_kept_whole_and_alone():
    torch = pytest.importorskip("torch")
    from torch._higher_order_ops.scan import scan

    class Scanning(torch.nn.Module):
        def forward(self, first, xs, w):
            return scan(lambda h, x: (x @ w + h @ w, h.clone()), first, xs)[0].tanh() @ w

    program = torch.export.export(Scanning(), (torch.randn(8, 8), torch.randn(5, 8, 8), torch.randn(8, 8)))
    assert load_model(program, cast="float16", keep="scan").attrs["tcsched.narrowed"] == 1


def overflowing():
    """`mix` reads values beyond float16, and shares them with no other GEMM. `side` shares `up`'s input."""
    net = Net()
    x = net.input("x", np.rint(normal(4, 16) * 4) * 64)
    up, side = (net.op("MatMul", x, np.rint(normal(16, 16, seed=seed) * 4) * 64) for seed in range(2))
    mixed = net.op("MatMul", net.op("Relu", up), normal(16, 16) * 1e-6)
    net.nodes[-1].name = "mix"
    return net.model(mixed, net.op("Mul", up, side)), net.feeds


def test_a_kept_layer_takes_values_beyond_float16(tmp_path, monkeypatch, capsys):
    model, feeds = overflowing()
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "model.onnx")
    options = ["model.onnx", "--gpu", "a100", "--cast", "float16", "--keep", "mix"]
    assert main(["compile", *options]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "Kept mix" in text and "--keep names its layer" in text and "--cast float16 --keep mix --log" in text
    got = list(tcsched.load("model.so", device="emulator")(feeds).values())
    assert_all_close(got, run_onnxruntime(model, feeds))
    assert main(["explain", *options, "--json"]) == 0
    assert sum("--keep" in op["reason"] for op in json.loads(capsys.readouterr().out)["ops"]) == 1


def test_a_weight_beyond_float16_is_refused_with_the_layer_to_keep():
    net = Net()
    model = net.model(net.op("MatMul", net.input("x", normal(1, 8)), normal(8, 8) * 1e6))
    with pytest.raises(Refused, match="--keep v0_0,"):
        load_model(model, cast="float16")
    assert wide_gemms(model, "v0_0") == [0]


def blocks():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    def block():
        return torch.nn.Sequential(torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8), torch.nn.Dropout())

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList([block(), block()])

        def forward(self, x):
            return self.blocks[1](self.blocks[0](x))

    return torch, Model().eval(), torch.randn(1, 8, 4, 4)


def assert_only_the_first_block_is_kept(report):
    assert report["kept"] and all(name.startswith("blocks.0.") for name in report["kept"])
    assert ["--keep" in op["reason"] for op in report["ops"]] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "weights.safetensors"])
def test_a_pytorch_module_is_kept_by_its_path(tmp_path, weights):
    torch, module, x = blocks()
    options = {"cast": "float16", "keep": ["blocks.0"], "check": True, "weights": weights and tmp_path / weights}
    compiled = tcsched.compile(torch.export.export(module, (x,)), "a100", tmp_path / "model.so", **options)
    assert_only_the_first_block_is_kept(compiled.report)


@pytest.mark.slow
def test_torch_compile_keeps_a_module(caplog):
    torch, module, x = blocks()
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "tcsched")
    options = {"device": "emulator", "cast": "float16", "keep": ["blocks.0"]}
    with torch.no_grad():
        got = torch.compile(module, backend="tcsched", fullgraph=True, options=options)(x)
        torch.testing.assert_close(got, module(x), atol=2e-3, rtol=2e-3)
    (report,) = (record.report for record in caplog.records if hasattr(record, "report"))
    assert_only_the_first_block_is_kept(report)
