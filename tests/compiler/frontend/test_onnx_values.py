"""ONNX models that stock converters get wrong in silence, compiled and run in the emulator."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.onnx_support import check, compiled, legacy_export
from tests.compiler.frontend.support import Net, assert_all_close, normal, run_onnxruntime


def floats(*values):
    return np.array(values, np.float32)


def test_resizing(tmp_path):
    net = Net(opset=19)
    three, eight = (net.input(f"x{count}", np.arange(count, dtype=np.float32)[None]) for count in (3, 8))
    image = net.input("image", normal(1, 3, 9, 7))
    as_pytorch = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    outputs = [
        net.op("Resize", three, None, None, [1, 5], **as_pytorch),
        net.op("Resize", eight, None, floats(1, 0.6), mode="linear"),
        net.op("Resize", image, None, None, [1, 3, 4, 3], mode="linear", antialias=1),
        net.op("Resize", image, None, floats(1, 2, 2, 1), mode="linear"),
    ]
    nearest, linear, *_ = check(tmp_path, net, *outputs)
    assert nearest.tolist() == [[0, 0, 1, 1, 2]]
    np.testing.assert_allclose(linear, [[1 / 3, 2, 11 / 3, 16 / 3]], rtol=1e-5)


def test_a_transposed_convolution_takes_its_output_shape(tmp_path):
    net = Net()
    x = net.input("x", normal(1, 1, 2, 2))
    (y,) = check(tmp_path, net, net.op("ConvTranspose", x, normal(1, 1, 3, 3), strides=[2, 2], output_shape=[4, 4]))
    assert y.shape == (1, 1, 4, 4)


@pytest.mark.parametrize("opset", [11, pytest.param(17, marks=pytest.mark.full)])
def test_the_legacy_exporters_resizing_and_padding(tmp_path, opset):
    functional = pytest.importorskip("torch").nn.functional

    def function(x):
        return (
            functional.interpolate(x, size=(7, 9)),
            functional.interpolate(x, size=(x.shape[2] + 2, 3), mode="bilinear"),
            functional.interpolate(x[:, 0], size=8, mode="linear"),
            functional.pad(x, (0, 1, 0, 1)),
        )

    model = legacy_export(function, {"x": normal(2, 2, 3, 5)}, opset_version=opset, dynamic_axes={"x": {0: "n"}})
    run, feeds = compiled(model, tmp_path, shapes={"x": "nx2x3x5"}), {"x": normal(3, 2, 3, 5)}
    assert_all_close(run(feeds), run_onnxruntime(model, feeds))


def test_the_legacy_exporters_indexing_and_integers(tmp_path):
    torch = pytest.importorskip("torch")
    from tests.compiler.frontend.torch_support import in_pytorch

    def function(x, i, cache):
        written, kept = x.clone(), cache.clone()
        written[:, i[:2]] = x[:, :2] * 10
        kept[:, :, i] = cache[:, :, :3] * 10
        return (
            (torch.ones(4) * x.abs().max() > 0).cumsum(0),
            x[torch.arange(3), i.abs()],  # this exporter flattens the indices, and so misplaces negative ones
            written,
            kept,
            torch.cat([torch.tensor([]), cache], -2),
            (x > 1).any(),
            torch.div(i, 2, rounding_mode="floor"),
        )

    feeds = {"x": normal(3, 4), "i": np.array([-1, 0, 2]), "cache": normal(2, 3, 5)}
    outputs = compiled(legacy_export(function, feeds), tmp_path)(feeds)
    assert_all_close(outputs, in_pytorch(function, *feeds.values()))
    assert outputs[0].tolist() == [1, 2, 3, 4]


def test_a_negative_coordinate_counts_from_the_end_of_its_own_axis(tmp_path):
    net = Net()
    x, places = net.input("x", normal(3, 4)), net.input("places", np.array([[0, -1], [1, 0], [-1, -2]]))
    read, _ = check(tmp_path, net, net.op("GatherND", x, places), net.op("ScatterND", x, places, floats(7, 8, 9)))
    assert read[0] == net.feeds["x"][0, -1]


def test_a_layer_norm_gives_its_statistics(tmp_path):
    net, x = Net(), normal(3, 8)
    _, mean, inverse = check(tmp_path, net, *net.op("LayerNormalization", net.input("x", x), normal(8), outputs=3))
    np.testing.assert_allclose(np.hstack([mean, inverse]).T, [x.mean(1), (x.var(1) + 1e-5) ** -0.5], rtol=1e-5)


def test_attention_within_a_window(tmp_path):
    net = Net(opset=25)
    operands = [net.input(name, normal(1, 2, 7, 4, seed=ord(name))) for name in "qkv"]
    windows = [{"left_window_size": 2, "is_causal": 1}, {"left_window_size": 1, "right_window_size": 2}, {}]
    model = net.model(*(net.op("Attention", *operands, **window) for window in windows))
    expected = ReferenceEvaluator(model).run(None, net.feeds)
    assert_all_close(compiled(model, tmp_path)(net.feeds), expected)
    assert not np.allclose(expected[1], expected[2], atol=0.1)


def test_halves_are_computed_in_float32_and_rounded_once(tmp_path):
    net = Net(opset=22)
    x, zero = net.input("x", np.float16([300, 400])), net.input("zero", np.float16([0]))
    outputs = [
        net.op("Add", zero, net.op("ReduceSum", np.ones((1, 8192), np.float16), [1], keepdims=0)),
        net.op("ReduceL2", x),
        net.op("LpNormalization", x),
        net.op("Mean", *[net.op("Mul", x, np.float16(128))] * 3),
    ]
    found = compiled(net.model(*outputs), tmp_path)(net.feeds)
    assert_all_close(found, [np.float16(one) for one in ([8192], [500], [0.6, 0.8], [38400, 51200])], tolerance=0)


def test_variance_does_not_cancel(tmp_path):
    net, ones, zeros = Net(opset=21), np.ones(2, np.float32), np.zeros(2, np.float32)
    x = 1000 + normal(1, 2, 40, scale=0.1)
    net.input("x", x)
    outputs = [
        net.op("GroupNormalization", "x", ones, zeros, num_groups=2),
        net.op("InstanceNormalization", "x", ones, zeros),
        net.op("LayerNormalization", "x", np.ones(40, np.float32)),
    ]
    exact = x.astype(np.float64)
    exact = (exact - exact.mean(-1, keepdims=True)) / np.sqrt(exact.var(-1, keepdims=True) + 1e-5)
    assert_all_close(compiled(net.model(*outputs), tmp_path)(net.feeds), [exact.astype(np.float32)] * 3, 2e-3)


def test_float_arithmetic_is_kept_as_it_is_written(tmp_path):
    net, large = Net(), np.float32(2**23)
    x = net.input("x", floats(0.3, 1.7, np.inf, np.nan))
    rounded, *_ = check(
        tmp_path,
        net,
        net.op("Sub", net.op("Add", x, large), large),
        net.op("Sub", x, x),
        net.op("Mul", x, np.float32(0)),
        *(net.op(op, x) for op in ("Relu", "Sign", "Softplus", "Elu")),
        net.op("Clip", x, np.float32(0), np.float32(1)),
    )
    assert rounded[:2].tolist() == [0, 2]


def test_an_overflow_under_cast_shows_as_nan(tmp_path):
    net = Net()
    product = net.op("MatMul", net.input("x", floats([1e5, *[1] * 7])), np.eye(8, dtype=np.float32))
    model = net.model(net.op("Relu", net.op("LayerNormalization", product, floats(*[1] * 8))))
    assert np.isnan(compiled(model, tmp_path, cast="float16")(net.feeds)).all()


def test_a_bfloat16_model_is_narrowed_only_when_cast(tmp_path):
    net, bfloat16 = Net(), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    x, weight = (normal(*shape).astype(bfloat16) for shape in ((4, 16), (16, 8)))
    narrow = net.op("Cast", net.input("x", x.astype(np.float32)), to=onnx.TensorProto.BFLOAT16)
    model = net.model(net.op("Cast", net.op("MatMul", narrow, weight), to=onnx.TensorProto.FLOAT))
    for cast, count in ((None, 0), ("float16", 1)):
        library = tcsched.compile(model, "a100", tmp_path / f"{cast}.so", cast=cast)
        assert (library.report["narrowed"], library.report["tensor_core_share"]) == (count, count)
        (found,) = library(net.feeds, device="emulator").values()
        np.testing.assert_allclose(found, x.astype(float) @ weight.astype(float), rtol=2**-8, atol=1e-6)


def test_an_output_may_have_no_elements(tmp_path):
    net = Net()
    x = net.input("x", normal(3, 4))
    assert check(tmp_path, net, net.op("Slice", x, [5], [9]), net.op("Neg", x))[0].shape == (0, 4)


def test_every_unsupported_operator_attribute_and_input_is_listed_at_once():
    net = Net()
    x = net.input("x", normal(1, 4, 4))
    volumes = net.op("Det", x, name="head/det")
    noise = [net.op("RandomNormalLike", x, name=f"noise{index}") for index in range(3)]
    rotary = net.op("Attention", x, normal(4, 12), name="self", domain="com.microsoft", num_heads=1, do_rotary=1)
    shared = net.op("MultiHeadAttention", x, x, x, *[None] * 5, x, name="cross", domain="com.microsoft", num_heads=1)
    with pytest.raises(Refused) as caught:
        load_model(net.model(volumes, *noise, rotary, shared))
    for words in (
        "'Det' (node 'head/det')",
        "'RandomNormalLike' (node 'noise0' and 2 more)",
        "Attention with the attribute do_rotary' (node 'self')",
        "MultiHeadAttention with input 8' (node 'cross')",
    ):
        assert words in str(caught.value)


def test_an_output_that_no_converter_gives_is_refused_only_if_it_is_used():
    net = Net()
    x = net.input("x", normal(1, 2, 4))
    y, mean, *_ = net.op("SkipSimplifiedLayerNormalization", x, x, normal(4), outputs=4, domain="com.microsoft")
    load_model(net.model(y))
    with pytest.raises(Refused, match=f"its output '{mean}' cannot be computed"):
        load_model(net.model(y, mean))
