"""What `--cast float16` narrows, and what it leaves alone."""

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.exprs import dtype_of, op_name
from tcsched._compiler.graph.rewrite import inspect
from tests.compiler.frontend.nets import encoder, encoder_feeds, residual_network
from tests.compiler.frontend.support import (
    Net,
    assert_all_close,
    gemm_dtypes,
    normal,
    on_cpu,
    operators,
    run_onnxruntime,
)

HALF, WIDE = ("float16",) * 3, ("float16", "float16", "float32")


def test_nothing_is_narrowed_unless_asked():
    mod = load_model(encoder(), {"ids": "1x8"})
    assert set(gemm_dtypes(mod)) == {("float32",) * 3}
    assert "tcsched.cast" not in mod.attrs


@pytest.mark.slow
def test_softmax_norms_and_masks_stay_float32():
    model, feeds = encoder(), encoder_feeds(2, 9)
    mod = load_model(model, {"ids": "2x9"}, cast="float16")
    assert (mod.attrs["tcsched.cast"], mod.attrs["tcsched.narrowed"]) == ("float16", 8)
    assert set(gemm_dtypes(mod)) == {HALF, WIDE}
    dtypes = []
    delicate = ("nn.softmax", "nn.layer_norm", "multiply", "subtract")
    inspect(mod, lambda _, __, call: dtypes.append(dtype_of(call.args[0])) if op_name(call) in delicate else None)
    assert set(dtypes) == {"float32"}
    assert_all_close(on_cpu(mod)(*feeds.values()), run_onnxruntime(model, feeds), 2e-2)


def test_a_residual_network_needs_no_cast_between_its_convolutions():
    model, feeds = residual_network()
    mod = load_model(model, cast="float16")
    assert gemm_dtypes(mod) == [HALF] * 6 + [WIDE] * 2
    assert operators(mod).count("astype") == 2
    assert "nn.batch_norm" not in operators(mod)
    assert_all_close(on_cpu(mod)(*feeds.values()), run_onnxruntime(model, feeds), 2e-2)


def test_a_result_beyond_float16_reaches_the_output():
    net = Net()
    model = net.model(net.op("MatMul", net.input("x", np.full((2, 16), 200, np.float32)), np.full((16, 3), 100, "f")))
    assert on_cpu(load_model(model, cast="float16"))(*net.feeds.values())[0].tolist() == [[320000] * 3] * 2


@pytest.mark.parametrize("as_input", [False, True])
def test_a_mask_between_two_gemms_is_not_narrowed(as_input):
    net = Net()
    mask = np.array([[0, -1e9] * 4], np.float32)
    hidden = net.op("MatMul", net.input("x", normal(1, 8)), normal(8, 8))
    masked = net.op("Add", hidden, net.op("Reshape", net.input("mask", mask.T), [1, 8]) if as_input else mask)
    mod = load_model(net.model(net.op("MatMul", net.op("Relu", masked), normal(8, 2))), cast="float16")
    assert gemm_dtypes(mod) == [WIDE, WIDE]


def test_a_weight_that_would_overflow_is_named():
    net, large = Net(), normal(8, 8)
    large[1, 2] = -1e5
    x = net.op("MatMul", net.input("x", normal(1, 8)), net.weight(normal(8, 8), "first.weight"))
    model = net.model(net.op("Gemm", x, net.weight(large, "second.weight"), transB=1))
    with pytest.raises(Refused, match=r"'second.weight'.*100000.*65504"):
        load_model(model, cast="float16")


def test_a_weight_that_overflows_once_batch_norm_is_folded_is_named():
    net, ones = Net(), np.ones(2, np.float32)
    y = net.op("Conv", net.input("x", normal(1, 2, 3, 3)), net.weight(np.full((2, 2, 1, 1), 900, "f"), "stem.weight"))
    model = net.model(net.op("BatchNormalization", y, ones, ones, ones, 0 * ones))
    with pytest.raises(Refused, match=r"'stem.weight'.*batch norm"):
        load_model(model, cast="float16")


def test_a_model_with_no_float32_gemm_is_not_reported_as_narrowed():
    net = Net()
    model = net.model(net.op("MatMul", net.input("x", normal(2, 4, dtype="float16")), normal(4, 4, dtype="float16")))
    assert "tcsched.cast" not in load_model(model, cast="float16").attrs


def test_an_unknown_cast_is_refused():
    with pytest.raises(Refused, match=r"bfloat16.*float16"):
        load_model(encoder(), cast="bfloat16")


def bfloat16_block(largest=1.0):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = torch.nn.Embedding(10, 32), torch.nn.LayerNorm(32)
            self.up, self.down = torch.nn.Linear(32, 128), torch.nn.Linear(64, 32)

        def forward(self, ids):
            x = self.table(ids)
            gate, up = self.up(self.norm(x)).chunk(2, -1)
            return x + self.down(torch.nn.functional.silu(gate) * up)

    block = Block().eval()
    block.down.weight.data[0, 0] = largest
    return torch.export.export(block.bfloat16(), (torch.arange(10)[None],))


@pytest.mark.parametrize(("cast", "narrowed", "share"), [(None, 0, 0), ("float16", 2, 1)])
def test_bfloat16_reaches_tensor_cores_only_when_cast(tmp_path, cast, narrowed, share):
    ids = {"ids": np.arange(10)[None]}
    report = tcsched.compile(bfloat16_block(), "a100", tmp_path / "block.so", cast=cast, check=ids).report
    assert (report["narrowed"], report["tensor_core_share"], report["check"]["ok"]) == (narrowed, share, True)


def test_a_bfloat16_weight_beyond_float16_is_refused_by_name():
    with pytest.raises(Refused, match=r"overflow the weight '.*down.weight'"):
        load_model(bfloat16_block(largest=1e5), cast="float16")
