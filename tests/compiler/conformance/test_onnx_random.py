"""Operators with random attributes, on an image whose size is read at run time, against onnxruntime."""

import random

import numpy as np
import pytest

from tests.compiler.frontend.onnx_support import compiled
from tests.compiler.frontend.support import Net, normal, run_onnxruntime

CHANNELS = 4
SIZES = ((1, 7, 9), (2, 12, 8))  # batch, height and width


def pair(draw, low, high):
    return [draw.randint(low, high) for _ in range(2)]


def window(draw):
    kernel = pair(draw, 1, 3)
    settings = {"kernel_shape": kernel, "strides": [draw.randint(1, taps) for taps in kernel]}
    if draw.random() < 0.3:
        return {**settings, "auto_pad": draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    return {**settings, "pads": [draw.randrange(taps) for taps in kernel * 2]}


def pool(net, draw):
    settings, op = window(draw), draw.choice(["MaxPool", "AveragePool", "LpPool"])
    if "pads" in settings:
        settings["ceil_mode"] = draw.randint(0, 1)
        if op == "AveragePool":
            settings["count_include_pad"] = draw.randint(0, 1)
        if not settings.get("count_include_pad"):
            settings["dilations"] = pair(draw, 1, 2)
    return net.op(op, "x", **settings)


def convolution(net, draw):
    settings, groups = window(draw), draw.choice([1, 2, CHANNELS])
    weights = normal(CHANNELS, CHANNELS // groups, *settings["kernel_shape"], scale=0.3).astype(net.feeds["x"].dtype)
    op = draw.choice(["Conv", "ConvTranspose"])
    if "pads" in settings:
        settings["dilations"] = pair(draw, 1, 2)
        if op == "ConvTranspose":
            settings["output_padding"] = [draw.randrange(stride) for stride in settings["strides"]]
    return net.op(op, "x", weights, weights[:, 0, 0, 0], group=groups, **settings)


def resize(net, draw):
    settings = {
        "mode": draw.choice(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": draw.choice(
            ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
        ),
    }
    if settings["mode"] == "nearest":
        settings["nearest_mode"] = draw.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    elif settings["coordinate_transformation_mode"] == "half_pixel":
        settings["antialias"] = draw.randint(0, 1)
    if draw.random() < 0.5:
        return net.op("Resize", "x", None, np.float32([1, 1, *draw.choices([0.5, 0.6, 1.3, 2], k=2)]), **settings)
    sizes = net.op("Concat", net.op("Shape", "x", end=2), pair(draw, 2, 15), axis=0)
    return net.op("Resize", "x", None, None, sizes, **settings)


def pad(net, draw):
    mode = draw.choice(["constant", "reflect", "edge", "wrap"])
    least = -2 if mode == "constant" else 0
    return net.op("Pad", "x", [0, 0, *pair(draw, least, 3), 0, 0, *pair(draw, least, 3)], mode=mode)


def sliced(net, draw):
    steps = draw.choices([1, 1, 2, 3, -1, -2], k=2)
    return net.op("Slice", "x", pair(draw, -10, 10), pair(draw, -13, 13), [2, -1], steps)


def reduction(net, draw):
    kind = draw.choice(["Max", "Min", "Mean", "Sum", "L1", "L2", "LogSumExp", "SumSquare"])
    return net.op(f"Reduce{kind}", "x", draw.sample(range(-4, 0), draw.randint(1, 3)), keepdims=draw.randint(0, 1))


def along_an_axis(net, draw):
    op = draw.choice(["Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "LpNormalization", "Flatten"])
    return net.op(op, "x", axis=draw.randrange(-4, 4))


def sampled(net, draw):
    dtype = net.feeds["x"].dtype
    regions = np.array([[0.5, 1, 6, 5.5], [2, 0, 20, 3], [-3, -2, 1.25, 1]], dtype)
    settings = {
        "coordinate_transformation_mode": draw.choice(["half_pixel", "output_half_pixel"]),
        "sampling_ratio": draw.randint(0, 2),
        "spatial_scale": draw.choice([0.5, 1.0]),
    }
    return net.op("RoiAlign", "x", regions, [0, 0, 0], output_height=2, output_width=3, **settings)


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=pytest.mark.conformance if seed < 4 else pytest.mark.full) for seed in range(24)],
)
def test_random_operators(tmp_path, seed):
    net, draw = Net(opset=19), random.Random(seed)
    dtype, tolerance = ("float16", 4e-3) if seed % 4 == 3 else ("float32", 5e-5)
    images = [normal(batch, CHANNELS, *sides, dtype=dtype) for batch, *sides in SIZES]
    net.input("x", images[0], ["n", CHANNELS, "h", "w"])
    makers = (pool, pool, convolution, resize, resize, pad, sliced, sliced, reduction, along_an_axis, sampled)
    outputs = [make(net, draw) for make in makers]
    model, nodes = net.model(*outputs), {node.output[0]: node for node in net.nodes}
    run = compiled(model, tmp_path, shapes={"x": f"?x{CHANNELS}x?x?"})
    for image in images:
        for name, found, wanted in zip(outputs, run({"x": image}), run_onnxruntime(model, {"x": image}), strict=True):
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=str(nodes[name]), strict=True)
