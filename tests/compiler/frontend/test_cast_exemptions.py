"""The matmuls that `--cast float16` leaves in float32, and what the report says of them."""

import logging

import numpy as np
import pytest

import tcsched
from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.support import Net, assert_all_close, gemm_dtypes, normal, run_onnxruntime

FLOAT, INT32, INT64 = 1, 6, 7  # ONNX's codes
FREQUENCIES = (10000 ** -np.linspace(0, 1, 32)).astype(np.float32).reshape(1, 32, 1)
POSITIONS = np.array([[[0, 500, 2049, 2100]]])


def narrowed(net, output):
    return [dtypes[0] == "float16" for dtypes in gemm_dtypes(load_model(net.model(output), cast="float16"))]


def test_rotary_angles_stay_float32_and_the_report_says_why(tmp_path):
    net = Net()
    angles = net.op("MatMul", FREQUENCIES, net.op("Cast", net.input("positions", POSITIONS), to=FLOAT))
    outer = net.op("MatMul", net.input("column", normal(8, 1)), normal(1, 8))
    model = net.model(net.op("Cos", angles), outer)
    compiled = tcsched.compile(model, "a100", tmp_path / "model.so", cast="float16")
    assert_all_close(list(compiled(net.feeds, device="emulator").values()), run_onnxruntime(model, net.feeds))
    first, second = (op["reason"] for op in compiled.report["ops"])
    assert "positions or counts" in first and "would not speed up" in second
    assert compiled.report["narrowed"] == 0


def test_float_positions_keep_their_angles_and_later_layers_are_narrowed(tmp_path):
    net = Net()
    positions = net.input("positions", np.linspace(2049, 2100, 32, dtype=np.float32).reshape(4, 8))
    frequencies = np.float32(np.arange(64).reshape(8, 8) % 7 / 8)
    features = net.op(
        "Sin", net.op("Transpose", net.op("Mul", net.op("MatMul", positions, frequencies), np.float32(2)))
    )
    hidden = net.op("Cos", net.op("MatMul", normal(8, 8), features))
    assert narrowed(net, hidden) == [False, True]
    compiled = tcsched.compile(net.model(features), "a100", tmp_path / "model.so", cast="float16")
    (found,) = compiled(net.feeds, device="emulator").values()
    # A float32 angle of 15,000 is good to about 0.002, and one from float16 operands to several radians.
    np.testing.assert_allclose(found.T, np.sin(2 * np.float64(net.feeds["positions"]) @ frequencies), atol=0.01)
    assert "into angles" in compiled.report["ops"][0]["reason"]


@pytest.mark.parametrize(
    ("x", "w", "is_narrowed"),
    [
        ((5, 7), (7, 9), False),
        ((5, 8), (8, 9), True),
        ((1, 64), (64, 10), True),
        ((5, 64), (64, 1), True),
        ((5, 1, 64), (64, 1), True),
        ((5, 1, 64), (5, 64, 1), False),
        ((64,), (64,), False),
    ],
)
def test_only_short_sums_and_dot_products_gain_nothing(x, w, is_narrowed):
    net = Net()
    assert narrowed(net, net.op("MatMul", net.input("x", normal(*x)), net.input("w", normal(*w)))) == [is_narrowed]


def test_attention_is_narrowed_whole_however_few_its_keys():
    net = Net()
    q, k, v = (
        net.input(name, normal(*shape)) for name, shape in zip("qkv", [(2, 3, 16), (2, 16, 3), (2, 3, 16)], strict=True)
    )
    assert narrowed(net, net.op("MatMul", net.op("Softmax", net.op("MatMul", q, k)), v)) == [True, True]


def _real(net, value):
    return net.op("Cast", value, to=FLOAT)


def _flags(net):
    return net.op("Cast", net.op("Greater", "x", np.float32(0)), to=INT64)


OPERANDS = {
    "integers": (False, lambda net: _real(net, "ids")),
    "scaled and moved": (False, lambda net: net.op("Transpose", net.op("Div", _real(net, "ids"), normal(16)))),
    "beside features": (False, lambda net: net.op("Concat", "x", _real(net, "ids"), axis=0)),
    "a running sum": (False, lambda net: net.op("CumSum", _real(net, _flags(net)), np.int64(0))),
    "a count of flags": (False, lambda net: net.op("ReduceSum", _real(net, _flags(net)), [0])),
    "a long constant range": (False, lambda _: np.arange(4096, dtype=np.float32).reshape(-1, 16)),
    "flags": (True, lambda net: _real(net, _flags(net))),
    "masked features": (True, lambda net: net.op("Mul", "x", _real(net, "ids"))),
    "an embedding": (True, lambda net: net.op("Gather", normal(4, 16), "ids")),
    "sines of positions": (True, lambda net: net.op("Sin", _real(net, "ids"))),
    "pixels": (True, lambda net: net.op("Div", _real(net, net.op("Cast", "bytes", to=INT32)), np.float32(255))),
    "a quantized layer": (
        True,
        lambda net: _real(net, net.op("MatMulInteger", "bytes", "bytes", np.uint8(3), np.uint8(5))),
    ),
}


@pytest.mark.parametrize("kind", OPERANDS)
def test_positions_and_counts_are_told_from_features(kind):
    net, (is_narrowed, operand) = Net(), OPERANDS[kind]
    for name, dtype in {"x": "float32", "w": "float32", "ids": "int64", "bytes": "uint8"}.items():
        net.input(name, np.ones((16, 16), dtype))
    assert narrowed(net, net.op("MatMul", operand(net), "w"))[-1] == is_narrowed


def test_constants_that_cancel_between_two_gemms_are_not_narrowed():
    net = Net()
    hidden = net.op("MatMul", net.input("x", normal(4, 16)), normal(16, 16))
    hidden = net.op("Add", net.op("Add", hidden, np.float32(1000.3)), np.float32(-1000))
    mod = load_model(net.model(net.op("MatMul", hidden, normal(16, 8))), cast="float16")
    assert [dtypes[2] for dtypes in gemm_dtypes(mod)] == ["float32"] * 2


@pytest.mark.slow
def test_torch_compile_leaves_rotary_angles(caplog):
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "tcsched")

    def rotary(frequencies, positions):
        return (frequencies @ positions.float()).cos()

    tensors = torch.from_numpy(FREQUENCIES), torch.from_numpy(POSITIONS)
    options = {"device": "emulator", "cast": "float16"}
    got = torch.compile(rotary, backend="tcsched", fullgraph=True, options=options)(*tensors)
    torch.testing.assert_close(got, rotary(*tensors))
    (report,) = (record.report for record in caplog.records if hasattr(record, "report"))
    assert "positions or counts" in report["ops"][0]["reason"]


@pytest.mark.slow
def test_a_llama_layer_far_into_its_context(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, vocab_size=16, initializer_range=0.2, use_cache=False)

    class Rotary(torch.nn.Module):
        """With a matmul, which some releases of transformers spell as a broadcast product."""

        def forward(self, _, position_ids):
            angles = (torch.tensor(FREQUENCIES[:, ::2]) @ position_ids[:, None].float()).mT.repeat(1, 1, 2)
            return angles.cos(), angles.sin()

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.llama = transformers.LlamaModel(config)
            self.llama.rotary_emb = Rotary()

        def forward(self, ids, positions):
            return self.llama(ids, torch.ones_like(ids), positions).last_hidden_state

    layer, inputs = Layer().eval(), {"ids": torch.arange(8)[None], "positions": torch.arange(2097, 2105)[None]}
    program = torch.export.export(layer, tuple(inputs.values()))
    compiled = tcsched.compile(program, "a100", tmp_path / "llama.so", cast="float16")
    (got,) = compiled({name: each.numpy() for name, each in inputs.items()}, device="emulator").values()
    expected = layer(*inputs.values()).detach().numpy()
    assert np.linalg.norm(got - expected) < 0.005 * np.linalg.norm(expected)
    assert ["positions or counts" in op["reason"] for op in compiled.report["ops"] if not op["config"]] == [True]
