"""Quantized transformer layers: what joins which kernel, and what the summary says where int8 does not pay."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import tcsched
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.partition.attention_quantized import QUANTIZED
from tcsched._compiler.passes import sites_to_emit
from tcsched._cuda.gpus import GPUS
from tcsched._tools.cli.compile_summary import print_summary
from tests.compiler.frontend.nets import encoder, encoder_feeds
from tests.compiler.frontend.support import Net, normal, run_onnxruntime
from tests.compiler.int8.support import integers, typed
from tutorials.calibrate_int8 import Samples, dense_layers, quantize

FEEDS = encoder_feeds(3, 11)
DYNAMIC, STATIC = dict.fromkeys(FEEDS, "batch:1..4,length:1..16"), dict.fromkeys(FEEDS, (3, 11))
UINT8 = {"activation_type": quantization.QuantType.QUInt8}
SLOW = {"marks": pytest.mark.slow}


def quantized_encoder(folder, how, **options):
    source, target = folder / "float.onnx", folder / "int8.onnx"
    model = typed(encoder())
    dense = [node.name for node in dense_layers(model)]
    onnx.save(model, source)
    if how == "recipe":
        quantize(source, target, [FEEDS], **options)
    elif how == "dynamic":
        quantization.quantize_dynamic(source, target)
    else:
        options |= {"op_types_to_quantize": ["MatMul"], "nodes_to_quantize": dense if how == "dense" else None}
        quantization.quantize_static(source, target, Samples([FEEDS]), **options)
    return onnx.load(target)


def sites_of(model, shapes=None, cast="float16", gpu="a100"):
    return sites_to_emit(load_model(model, shapes, cast), GPUS[gpu])


def assert_agrees(compiled, model, feeds):
    """Rounding attention's operands to float16 tips a few values to the next step."""
    (found,), (expected,) = compiled(feeds, device="emulator").values(), run_onnxruntime(model, feeds)
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(("how", "options"), [("recipe", {}), pytest.param("dense", UINT8, **SLOW)])
def test_a_layer_has_five_tensor_core_kernels(tmp_path, how, options):
    sites = sites_of(quantized_encoder(tmp_path, how, **options), DYNAMIC)
    assert not any(site.declined for site in sites)
    qkv, attention, _, up, _ = workloads = [site.workloads[0] for site in sites]
    assert [each.dtype for each in workloads] == ["int8", "float16", "int8", "int8", "int8"]
    assert (qkv.out, attention.out, up.out) == ("float16", "int8", "int8")
    assert [step.name for step in up.epilogue[-2:]] == ["gelu", "requantize"]
    assert sum("normalized_residual" in str(each) for each in workloads) == (2 if how == "recipe" else 0)


@pytest.mark.parametrize(
    ("how", "options", "shapes"),
    [
        pytest.param("recipe", {"per_channel": False, **UINT8}, DYNAMIC, **SLOW),
        pytest.param("dense", {}, STATIC, **SLOW),
        pytest.param(
            "dense", {"quant_format": quantization.QuantFormat.QOperator, **UINT8}, STATIC, marks=pytest.mark.full
        ),
    ],
)
def test_a_layer_is_seven_launches_and_agrees(tmp_path, how, options, shapes):
    model = quantized_encoder(tmp_path, how, **options)
    compiled = tcsched.compile(model, "a100", tmp_path / "model.so", shapes=shapes, cast="float16")
    # Besides the layer's two norms, there are the embedding and the mask.
    fallbacks = [each["operators"] for each in compiled.report["fallback"] if "zeros" not in each["operators"]]
    assert len(fallbacks) == 4 and sum("nn.layer_norm" in each or "rsqrt" in each for each in fallbacks) == 3
    assert compiled.report["int8"]["float16_seconds"] is None
    for feeds in (FEEDS, encoder_feeds(1, 5)) if shapes is DYNAMIC else (FEEDS,):
        assert_agrees(compiled, model, feeds)


@pytest.mark.slow
def test_the_recipe_works_with_weights_apart(tmp_path):
    model = quantized_encoder(tmp_path, "recipe")
    options = {"shapes": STATIC, "cast": "float16", "weights": tmp_path / "weights.safetensors"}
    compiled = tcsched.compile(model, "a100", tmp_path / "model.so", **options)
    assert any(op["workload"].startswith("attention") and "out=int8" in op["workload"] for op in compiled.report["ops"])
    assert_agrees(compiled, model, FEEDS)


def test_quantized_attention_has_its_remedy_where_a_kernel_would_take_it(tmp_path):
    model = quantized_encoder(tmp_path, "every matmul")
    reasons = [
        [site.declined for site in sites_of(model, STATIC, gpu=gpu) if site.operator == "attention"]
        for gpu in ("a100", "t4")
    ]
    assert reasons[0] == [QUANTIZED] and len(reasons[1]) == 1 and "sm_80" in reasons[1][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "phrases"),
    [
        ("every matmul", ["keeps 1 attention from fusing", "tutorials/calibrate_int8.py"]),
        ("dynamic", ["1 attention in float32 cannot fuse: compile with --cast float16", "calibrate the model"]),
    ],
)
def test_the_summary_says_that_int8_is_slower(tmp_path, capsys, how, phrases):
    report = tcsched.compile(quantized_encoder(tmp_path, how), "a100", tmp_path / "model.so", shapes=STATIC).report
    print_summary(report, "tcsched tune", verbose=False)
    summary = " ".join(capsys.readouterr().out.split())
    assert all(phrase in summary for phrase in ("slower than float16", *phrases))


def attention_then(tail):
    """[2, 3, 5, 8] is attended, and `tail` makes the model's outputs of that."""
    net = Net()
    q, k, v = (net.input(name, normal(2, 3, 5, 8, seed=ord(name), dtype="float16").astype("f")) for name in "qkv")
    scores = net.op("MatMul", q, net.op("Transpose", k, perm=[0, 1, 3, 2]))
    return net, net.model(*tail(net, net.op("MatMul", net.op("Softmax", scores), v)))


def heads_last(net, x):
    return net.op("Reshape", net.op("Transpose", x, perm=[0, 2, 1, 3]), [2, 5, 24])


def to_int8(net, x, scale=0.02, zero_point=-7, **axis):
    return net.op("QuantizeLinear", x, np.float32(scale), np.full(np.shape(scale), zero_point, np.int8), **axis)


def as_in_pytorch(net, x):
    return to_int8(net, net.op("Clip", net.op("Mul", x, np.float32(60)), np.float32(-57), np.float32(70)), 1)


BY_CHANNEL = 0.01 + abs(normal(24, scale=0.02))
FUSED = {
    "before the transpose": lambda net, x: [heads_last(net, to_int8(net, x))],
    "by channel": lambda net, x: [to_int8(net, heads_last(net, x), BY_CHANNEL, axis=2)],
    "in a reduced range": lambda net, x: [as_in_pytorch(net, heads_last(net, x))],
}
APART = {
    "by column of a head": lambda net, x: [to_int8(net, x, BY_CHANNEL[:8], axis=3)],
    "by query": lambda net, x: [to_int8(net, heads_last(net, x), BY_CHANNEL[:5], axis=1)],
    "after a bias": lambda net, x: [to_int8(net, net.op("Add", x, np.float32(0.3)))],
    "after a relu": lambda net, x: [to_int8(net, net.op("Relu", x))],
    "by channel after a relu": lambda net, x: [
        to_int8(net, net.op("Mul", net.op("Relu", heads_last(net, x)), 1 / BY_CHANNEL), 1)
    ],
    "with another reader": lambda net, x: [to_int8(net, x), x],
    "by a run-time factor": lambda net, x: [to_int8(net, net.op("Mul", x, net.input("f", np.float32([40]))), 1)],
}


@pytest.mark.parametrize("name", [*FUSED, *APART])
def test_attention_takes_in_only_a_plain_quantization(name):
    (site,) = sites_of(attention_then((FUSED | APART)[name])[1])
    assert site.workloads[0].out == ("int8" if name in FUSED else "float32")


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_attention_quantizes_as_onnxruntime_does(tmp_path, name):
    net, model = attention_then(FUSED[name])
    (found,) = tcsched.compile(model, "a100", tmp_path / "model.so", cast="float16")(
        net.feeds, device="emulator"
    ).values()
    (expected,) = run_onnxruntime(model, net.feeds)
    assert abs(found.astype(int) - expected).max() <= 1 and (found != expected).mean() < 0.03
    assert (found.min(), found.max()) == (expected.min(), expected.max())


@pytest.mark.slow
@pytest.mark.parametrize("is_rounded", [(True, True), (True, False)])
def test_rounded_results_of_merged_projections_are_exact(tmp_path, is_rounded):
    net = Net()
    x = net.op("DequantizeLinear", net.input("x", integers("int8", 9, 32)), np.float32(2**-6), np.int8(3))
    parts = []
    for seed, rounds in enumerate(is_rounded):
        y = net.op("MatMul", x, net.op("DequantizeLinear", integers("int8", 32, 16, seed=seed), np.float32(2**-8)))
        scale, zero_point = np.float32(2.0 ** (seed - 6)), np.int8(-20 * seed)
        if rounds:
            y = net.op("DequantizeLinear", net.op("QuantizeLinear", y, scale, zero_point), scale, zero_point)
        parts.append(to_int8(net, net.op("Add", y, normal(16, seed=seed)), 0.0371))
    model = net.model(net.op("Concat", *parts, axis=0))
    (found,) = tcsched.compile(model, "a100", tmp_path / "model.so")(net.feeds, device="emulator").values()
    np.testing.assert_array_equal(found, *run_onnxruntime(model, net.feeds))


@pytest.mark.slow
def test_the_recipe_takes_a_model_of_opset_11(tmp_path):
    """Its softmax gets a Flatten and a Reshape when the recipe converts it, since the rank is not inferred."""
    net = Net(opset=11)
    x = net.input("x", normal(2, 5, 16))
    shape = net.op("Concat", net.op("Slice", net.op("Shape", x), [0], [2]), [2, 8], axis=0)
    q, k, v = (
        net.op(
            "Transpose", net.op("Reshape", net.op("MatMul", x, normal(16, 16, seed=seed, scale=0.2)), shape), perm=perm
        )
        for seed, perm in enumerate(([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    )
    scores = net.op("Reshape", product := net.op("MatMul", q, k), net.op("Shape", product))
    onnx.save(source := typed(net.model(net.op("MatMul", net.op("Softmax", scores, axis=3), v))), tmp_path / "old.onnx")
    quantize(tmp_path / "old.onnx", tmp_path / "int8.onnx", [net.feeds])
    model = onnx.load(tmp_path / "int8.onnx")
    assert "Flatten" in {node.op_type for node in model.graph.node}
    compiled = tcsched.compile(model, "a100", tmp_path / "model.so", cast="float16")
    assert [op["workload"].partition(":")[0] for op in compiled.report["ops"]] == ["dense", "attention"]
    assert_agrees(compiled, model, net.feeds)
    np.testing.assert_allclose(*run_onnxruntime(model, net.feeds), *run_onnxruntime(source, net.feeds), atol=0.1)
