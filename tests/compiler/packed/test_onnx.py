"""ONNX's quantized weights stay packed, and give the very values that the model's dequantization does."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tcsched
from tcsched._base.errors import Refused
from tests.compiler.frontend.support import Net, normal, on_cpu, run_onnxruntime
from tests.compiler.packed.support import (
    assert_never_widened,
    constant_bytes,
    fields,
    in_words,
    prepared,
    scales,
    sites_of,
    spread,
)

DTYPES = {"int4": ml_dtypes.int4, "uint4": ml_dtypes.uint4, "int8": np.int8, "uint8": np.uint8}


def n_bits(net, x, n, k, bits=4, block=32, zeros=None, dtype="float16", groups=None, bias=None, seed=0):
    """A MatMulNBits node, and its weight as [k, n]."""
    blocks = -(-k // block)
    integers, by_block = fields(bits, n, blocks * block, seed=seed), scales(n, blocks, dtype=dtype, seed=seed)
    zero_points = np.full((n, blocks), 2 ** (bits - 1)) if zeros is None else fields(bits, n, blocks, seed=seed + 1)
    zero_points = (zero_points + 0.3).astype(dtype) if zeros == "float" else zero_points
    stored = {None: None, "float": zero_points, "packed": in_words(zero_points.astype(int), bits)}[zeros]
    inputs = in_words(integers, bits).reshape(n, blocks, -1), by_block, stored, groups, bias
    y = net.op("MatMulNBits", x, *inputs, domain="com.microsoft", K=k, N=n, bits=bits, block_size=block)
    of_column = np.arange(k) // block if groups is None else groups
    real = (integers[:, :k].astype("float32") - zero_points[:, of_column].astype("float32")) * by_block[:, of_column]
    return y, real.astype(dtype).T


def identity(net, k, dtype="float16"):
    """A product with it is the weight itself."""
    return net.input("x", np.eye(k, dtype=dtype))


def compiled(model, folder, gpu="a100", **options):
    return tcsched.compile(model, gpu, folder / "model.so", **options)


def results(library, feeds):
    return list(library(feeds, device="emulator").values())


@settings(max_examples=6)
@given(
    bits=st.sampled_from([2, 4, 8]),
    block=st.sampled_from([16, 32, 128]),
    k=st.integers(17, 150),
    zeros=st.sampled_from([None, "packed", "float"]),
    is_reordered=st.booleans(),
)
def test_every_form_of_matmul_n_bits_is_one_packed_dense(bits, block, k, zeros, is_reordered):
    net, groups = Net(), np.random.default_rng(k).permutation(np.arange(k, dtype=np.int32) // block)
    y, weight = n_bits(net, identity(net, k), 5, k, bits, block, zeros, groups=groups if is_reordered else None)
    mod = prepared(net.model(y))
    (spec,) = sites_of(mod)
    assert f"weight_dtype=uint{max(bits, 4)},block={min(block, k)}" in spec
    np.testing.assert_array_equal(on_cpu(mod)(net.feeds["x"])[0], weight)


@pytest.mark.slow
@pytest.mark.parametrize("groups", [np.arange(48) % 3, np.arange(48) % 5 % 3])
def test_groups_of_channels_agree_with_onnxruntime(groups):
    """With `g_idx`, its CPU kernel ignores zero points that are packed, so these are floats."""
    net = Net()
    x = net.input("x", normal(3, 48))
    y, _ = n_bits(net, x, 6, 48, 4, 16, "float", "float32", groups.astype(np.int32), normal(6))
    (wanted,) = run_onnxruntime(net.model(y), net.feeds)
    np.testing.assert_allclose(on_cpu(prepared(net.model(y)))(net.feeds["x"])[0], wanted, atol=1e-5)


def dequantize_linear(net, dtype, shape, axis, block, has_zeros, real="float16"):
    """The node, and its result. With no `axis` the tensor has one scale."""
    bits, signed = int(dtype[-1]), dtype[0] == "i"
    by_block = [-(-size // block) if at == axis else size for at, size in enumerate(shape)] if block else None
    own = by_block or ([] if axis is None else [shape[axis]])
    integers, scale = fields(bits, *shape, signed=signed), np.asarray(scales(*own, dtype=real))
    zero_points = np.asarray(fields(bits, *own, signed=signed, seed=1) * has_zeros)
    inputs = [integers.astype(DTYPES[dtype]), scale, *[zero_points.astype(DTYPES[dtype])] * has_zeros]
    node = net.op("DequantizeLinear", *inputs, axis=axis or 0, **({"block_size": block} if block else {}))

    def by_element(values):
        along = [-1 if at == axis else 1 for at in range(len(shape))]
        return spread(values, block, shape[axis], axis) if block else values.reshape(along)

    return node, ((integers - by_element(zero_points)).astype("float32") * by_element(scale)).astype(real)


@settings(max_examples=10)
@given(
    dtype=st.sampled_from(list(DTYPES)),
    n=st.integers(1, 9),
    k=st.integers(50, 130),
    granularity=st.sampled_from(["tensor", "channel", 16, 48]),
    form=st.sampled_from(["MatMul", "Gemm", "Transpose"]),
    has_zeros=st.booleans(),
)
def test_every_form_of_dequantize_linear_is_one_packed_dense(dtype, n, k, granularity, form, has_zeros):
    net, of_k = Net(21), int(form != "MatMul")
    axis, block = {"tensor": (None, 0), "channel": (1 - of_k, 0)}.get(granularity, (of_k, granularity))
    w, weight = dequantize_linear(net, dtype, (n, k) if of_k else (k, n), axis, block, has_zeros)
    w = net.op("Transpose", w) if form == "Transpose" else w
    y = net.op("Gemm", identity(net, k), w, transB=1) if form == "Gemm" else net.op("MatMul", identity(net, k), w)
    mod = prepared(net.model(y))
    (spec,) = sites_of(mod)
    assert f"weight_dtype={dtype},block={16 if block else k}" in spec
    np.testing.assert_array_equal(on_cpu(mod)(net.feeds["x"])[0], weight.T if of_k else weight)


@pytest.mark.parametrize(
    ("axis", "block", "weights"),
    [(0, 0, None), (0, 8, None), pytest.param(1, 16, "weights.safetensors", marks=pytest.mark.slow)],
)
def test_other_scales_stay_packed_and_are_widened_for_tensor_cores(tmp_path, axis, block, weights):
    net = Net(21)
    w, weight = dequantize_linear(net, "int4", (64, 96), axis, block, has_zeros=True)
    library = compiled(
        net.model(net.op("MatMul", identity(net, 64), w)), tmp_path, weights=weights and tmp_path / weights
    )
    assert (library.report["ops"][0]["implementation"], library.report["launches"]) == ("mma", 2)
    assert library.report["memory"]["weights"] < 1.5 * weight.size
    np.testing.assert_array_equal(results(library, net.feeds)[0], weight)


@pytest.mark.parametrize(("dtype", "gpu", "rows"), [("float32", "a100", 1), ("float16", "t4", 40)])
def test_the_fallback_and_turing_read_the_packed_bytes(tmp_path, dtype, gpu, rows):
    net = Net()
    y, weight = n_bits(net, net.input("x", np.eye(136, dtype=dtype)[-rows:]), 50, 136, zeros="packed", dtype=dtype)
    library = compiled(net.model(y), tmp_path, gpu)
    assert (library.report["kernels"], len(library.report["fallback"])) == ((1, 0) if gpu == "t4" else (0, 1))
    assert_never_widened(library.report, 50, 136)
    np.testing.assert_array_equal(results(library, net.feeds)[0], weight[-rows:])


def test_a_cast_rounds_each_weight_once():
    net = Net()
    y, weight = n_bits(net, identity(net, 64, "float32"), 8, 64, dtype="float32")
    mod = prepared(net.model(y), cast="float16")
    assert "block=32,scale_dtype=float32,zero_point=8" in sites_of(mod)[0]
    np.testing.assert_array_equal(on_cpu(mod)(net.feeds["x"])[0], weight.astype("float16"))


@pytest.mark.parametrize(("integer", "fits"), [(9, True), (15, False)])
def test_a_cast_refuses_only_a_weight_that_overflows(integer, fits):
    net, sizes = Net(), {"K": 32, "N": 2, "bits": 4, "block_size": 32}
    inputs = in_words(np.full((2, 1, 32), integer), 4), np.full(2, 2e4, "float32")
    model = net.model(net.op("MatMulNBits", net.input("x", normal(3, 32)), *inputs, domain="com.microsoft", **sizes))
    if fits:
        assert "block=32,zero_point=8" in sites_of(prepared(model, cast="float16"))[0]
    else:
        with pytest.raises(Refused, match=r"overflow the weight of shape \(32, 2\).*140000"):
            prepared(model, cast="float16")


def test_weights_that_are_stored_alike_merge():
    net = Net()
    x = identity(net, 64)
    parts = [n_bits(net, x, 16, 64, zeros=zeros, seed=seed) for seed, zeros in enumerate(["packed", "packed", None])]
    mod = prepared(net.model(net.op("Concat", *(y for y, _ in parts), axis=1)))
    assert [spec.split(",")[1] for spec in sites_of(mod)] == ["n=32", "n=16"]
    np.testing.assert_array_equal(on_cpu(mod)(net.feeds["x"])[0], np.hstack([weight for _, weight in parts]))


def feed_forward(net, x, seed=0):
    gate, up = (n_bits(net, x, 32, 64, zeros="packed", seed=seed + each)[0] for each in (0, 2))
    w, _ = dequantize_linear(net, "int4", (32, 16), 0, 16, has_zeros=False)
    return net.op("Add", net.op("MatMul", net.op("Mul", net.op("Relu", gate), up), w), normal(16, dtype="float16"))


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "weights.safetensors"])
def test_a_model_of_any_length_runs_on_tensor_cores(tmp_path, weights):
    net = Net(21)
    model = net.model(feed_forward(net, net.input("x", normal(3, 64, dtype="float16"), ["rows", 64])))
    options = {"shapes": {"x": ["rows:1..16", 64]}, "weights": weights and tmp_path / weights}
    report = compiled(model, tmp_path, check=net.feeds, **options).report
    assert {op["implementation"] for op in report["ops"]} == {"mma_packed"}
    assert report["launches"] == 2
    assert all(output["relative_error"] < 2e-3 for output in report["check"]["outputs"])


def test_a_check_does_not_let_onnxruntime_round_the_activations(tmp_path):
    net = Net(21)
    x = net.input("x", normal(2, 64))
    y = n_bits(net, x, 16, 64, dtype="float32")[0]
    net.nodes[-1].attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    z = net.op("MatMul", x, dequantize_linear(net, "int4", (64, 16), 0, 32, False, "float32")[0])
    onnx.save(net.model(y, z), tmp_path / "net.onnx", save_as_external_data=True, size_threshold=0)
    assert compiled(tmp_path / "net.onnx", tmp_path, check=True).report["check"]["tolerance"] == 1e-4


def gather(net, data, ids, *others, **attributes):
    return net.op("GatherBlockQuantized", data, ids, *others, domain="com.microsoft", block_size=16, **attributes)


def test_gathers_agree_with_onnxruntime(tmp_path):
    net = Net(21)
    ids = net.input("ids", np.array([[0, 19, -1], [-20, 20, 7]]))
    outputs = [
        gather(net, in_words(fields(bits, 20, 48), bits), ids, scales(20, 3), *zeros, bits=bits)
        for bits, zeros in [(4, [in_words(fields(4, 20, 3), 4)]), (8, []), (2, [])]
    ]
    data, zeros = (fields(4, *shape, signed=True).astype(ml_dtypes.int4) for shape in ((35, 20, 3), (3, 20, 3)))
    outputs.append(gather(net, data, ids, scales(3, 20, 3, dtype="float32"), zeros, gather_axis=1, quantize_axis=0))
    found = results(compiled(net.model(*outputs), tmp_path), net.feeds)
    for ours, theirs in zip(found, run_onnxruntime(net.model(*outputs), net.feeds), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("k", [64, 40])
def test_a_tied_embedding_is_one_copy(k):
    """As onnxruntime-genai writes it, with a row padded to whole blocks."""
    net, blocks = Net(21), -(-k // 16)
    data, by_block = net.weight(in_words(fields(4, 200, blocks, 16), 4)), net.weight(scales(200, blocks))
    x = gather(net, net.op("Reshape", data, np.array([200, -1])), net.input("ids", np.array([3, 199])), by_block)
    x = net.op("Slice", x, np.array([0]), np.array([k]), np.array([-1]))
    model = net.model(net.op("MatMulNBits", x, data, by_block, domain="com.microsoft", K=k, N=200, block_size=16))
    mod = prepared(model)
    assert constant_bytes(mod) < 200 * (32 + 2 * blocks) + 100
    np.testing.assert_allclose(on_cpu(mod)(net.feeds["ids"])[0], run_onnxruntime(model, net.feeds)[0], atol=2e-3)


def test_a_large_4_bit_weight_from_external_data(tmp_path):
    net = Net(21)
    w, weight = dequantize_linear(net, "uint4", (512, 520), 0, 32, has_zeros=True)
    model = net.model(net.op("MatMul", net.input("x", np.eye(512, dtype="float16")[::200]), w))
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True)
    mod = prepared(tmp_path / "net.onnx")
    assert constant_bytes(mod) < 0.6 * weight.size
    np.testing.assert_array_equal(on_cpu(mod)(net.feeds["x"])[0], weight[::200])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda net: net.op("QuantizeLinear", "x", np.float32(1), np.array(0, ml_dtypes.int4)), "only be dequantized"),
        (lambda net: n_bits(net, "x", 2, 32, groups=np.full(32, -1, np.int32))[0], "g_idx must give each of 32"),
        (lambda net: gather(net, np.zeros((2, 32), np.int8), np.array([0]), scales(2, 2)), "int4, uint4 or uint8"),
    ],
)
def test_what_cannot_be_read_is_refused(make, words):
    net = Net(21)
    net.input("x", normal(2, 32))
    with pytest.raises(Refused, match=words):
        prepared(net.model(make(net)))
