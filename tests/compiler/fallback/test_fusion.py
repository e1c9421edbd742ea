"""What shares a launch, and that the results are still right."""

import numpy as np
import onnx.parser
import pytest
import torch
from torch.nn import functional
from tvm import relax

import tcsched
from tests.compiler.fallback.support import assert_all_close, assert_all_equal, compiled, run, schedules
from tests.compiler.passes.models import const, named, nn, op, reals

GAMMA, BETA = reals(384, dtype="float32", seed=1), reals(384, dtype="float32", seed=2)


def exact(array):
    return torch.from_numpy(array).double()


def layer_norm(x):
    return functional.layer_norm(x, [384], exact(GAMMA), exact(BETA)).numpy()


def part(x, start, end):
    return op.strided_slice(x, [x.ty.ndim - 1], [start], [end])


def test_a_residual_its_norm_and_the_casts_are_one_launch_at_any_length(tmp_path):
    def body(x, y):
        total = named(x + op.astype(y, "float32"))
        normalised = named(nn.layer_norm(total, const(GAMMA), const(BETA), -1))
        halves = [op.astype(each, "float16") for each in (normalised, nn.rms_norm(total, const(GAMMA), -1, 1e-6))]
        return relax.Tuple([total, normalised, *halves])

    library = compiled(
        tmp_path, body, (("b", "n", 384), "float32"), (("b", "n", 384), "float16"), bounds={"n": (1, 512)}
    )
    assert schedules(library) == ["row reduction"]
    for shape in ((2, 5, 384), (1, 1, 384)):
        x, y = reals(*shape, dtype="float32"), reals(*shape, seed=1)
        total = exact(x + y)
        rms = functional.rms_norm(total, [384], exact(GAMMA), 1e-6)
        assert_all_close(run(library, x, y), [total, layer_norm(total), layer_norm(total), rms], 1e-3)


def test_embeddings_and_their_norm_are_one_launch(tmp_path):
    words, places = reals(50, 384, dtype="float32"), reals(9, 384, dtype="float32", seed=1)
    tokens = np.array([[3, 49, 0, -1, 7, 7, 1]])

    def body(tokens):
        total = op.take(const(words), tokens, 0) + op.take(const(places), op.arange(7), 0)
        return op.astype(nn.layer_norm(total, const(GAMMA), const(BETA), -1), "float16")

    library = compiled(tmp_path, body, tokens)
    assert schedules(library) == ["row reduction"]
    assert_all_close(run(library, tokens), [layer_norm(exact(words[tokens] + places[:7]))], 1e-3)


def test_the_rotary_embedding_of_queries_and_keys_is_one_launch_and_so_is_a_gate(tmp_path):
    def body(x, cos, sin, y):
        def rotated(start, heads):
            shape = (1, x.ty.shape[1], heads, 16)
            own = named(op.permute_dims(op.reshape(part(x, start, start + 16 * heads), shape), [0, 2, 1, 3]))
            return own * cos + op.concat([op.negative(part(own, 8, 16)), part(own, 0, 8)], -1) * sin

        return relax.Tuple([rotated(0, 3), rotated(48, 1), nn.silu(part(y, 0, 40)) * part(y, 40, 80)])

    wide, table = ((1, "n", 80), "float32"), (("n", 16), "float32")
    library = compiled(tmp_path, body, wide, table, table, wide)
    assert schedules(library) == ["elementwise"] * 2
    x, y = (reals(1, 37, 80, dtype="float32", seed=seed) for seed in (0, 1))
    cos, sin = (reals(37, 16, dtype="float32", seed=seed) for seed in (0, 1))
    heads = x[..., :64].reshape(1, 37, 4, 16).transpose(0, 2, 1, 3)
    heads = heads * cos + np.concatenate([-heads[..., 8:], heads[..., :8]], -1) * sin
    gated = functional.silu(exact(y[..., :40])) * exact(y[..., 40:])
    assert_all_close(run(library, x, cos, sin, y), [heads[:, :3], heads[:, 3:], gated], 1e-6)


def test_dynamic_quantization_finds_its_range_in_the_kernel_that_makes_the_tensor(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        g (float[50, 384] x, float[384] gamma) => (float[50, 384] y, uint8[50, 384] q, float scale, uint8 zero) {
            y = LayerNormalization(x, gamma)
            q, scale, zero = DynamicQuantizeLinear(y)
        }
    """)
    library = tcsched.compile(model, "a100", tmp_path / "model.so")
    assert schedules(library) == ["row reduction", "row reduction", "elementwise"]
    y, *found = library({"x": reals(50, 384, dtype="float32"), "gamma": GAMMA}, device="emulator").values()
    scale = (y.max() - y.min()) / np.float32(255)
    zero = np.round(-y.min() / scale)
    assert_all_equal(found, [np.clip(np.round(y / scale) + zero, 0, 255), scale, zero])


def test_the_report_gives_each_launch_its_operators_and_its_bytes(tmp_path):
    def body(x, y):
        return nn.relu(op.matmul(x, y) + const(np.ones(40, np.float32)))

    (launch,) = compiled(tmp_path, body, ((24, 16), "float32"), ((16, 40), "float32")).report["fallback"]
    assert (launch["schedule"], launch["operators"]) == ("gemm", ["matmul", "add", "nn.relu"])
    assert launch["least_bytes"] == 4 * (24 * 16 + 16 * 40 + 40 + 24 * 40)
    assert launch["flops"] == 24 * 40 * (2 * 16 + 2)


@pytest.mark.full
def test_long_chains_and_many_inputs_are_cut_into_several_kernels(tmp_path):
    def body(x):
        y = x
        for _ in range(150):
            y = named(op.abs(y - const(1, "int32")))
        return relax.Tuple([y, op.concat([x + const([number] * 4, "int32") for number in range(70)], 0)])

    x = np.array([[1, 200, 151, -7]], np.int32)
    assert_all_equal(run(compiled(tmp_path, body, x), x), [[[1, 50, 1, 1]], x + np.arange(70)[:, None]])


def test_a_launch_names_only_the_operators_that_it_computes(tmp_path):
    library = compiled(tmp_path, lambda x: nn.softmax(nn.max_pool1d(x, 2, 2)), reals(2, 3, 64, dtype="float32"))
    assert [launch["operators"] for launch in library.report["fallback"]] == [["nn.max_pool1d"], ["nn.softmax"]]
