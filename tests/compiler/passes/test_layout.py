"""Convolutional networks change layout once, and still compute what stock TVM computes from the original."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcsched._compiler.passes import run_stages
from tcsched._workloads.spec import as_workload
from tests.compiler.passes.models import (
    const,
    fused,
    in_emulator,
    integers,
    model,
    named,
    nn,
    on_cpu,
    op,
    operators,
    reals,
    workloads,
)

IMAGE = integers(2, 8, 6, 6, limit=1)


def conv(x, channels=8, seed=0):
    weight = integers(channels, int(named(x).ty.shape[1]), 3, 3, seed=seed, limit=1)
    return nn.conv2d(x, const(weight), padding=1)


def batch_norm(x, dtype):
    gamma, beta, mean, variance = (abs(reals(8, dtype=dtype, seed=seed)) + 0.5 for seed in range(4))
    normalised = nn.batch_norm(x, *map(const, (gamma, beta, mean, variance)), axis=1, training=False)[0]
    scale = gamma / np.sqrt(variance.astype(np.float64) + 1e-5)
    return normalised, scale.reshape(8, 1, 1), (beta - mean * scale).reshape(8, 1, 1)


BETWEEN = {
    "residual": lambda x: nn.relu(conv(x, seed=2) * const(0.125, "float16") + x),
    "bias": lambda x: x + const(integers(8, 1, 1)),
    "map": lambda x: x * const(integers(6, 6, limit=1)),
    "max_pool": lambda x: nn.max_pool2d(x, 3, padding=1),
    "avg_pool": lambda x: nn.avg_pool2d(x, 2, padding=(0, 0, 1, 1), count_include_pad=True),
    "squeeze_excite": lambda x: x * op.clip(op.max(x, [2, 3], keepdims=True), 0, 1),
    "concat": lambda x: conv(op.concat([x, nn.relu(x)], 1), seed=3) * const(2**-4, "float16"),
    "depthwise": lambda x: nn.conv2d(x, const(integers(8, 1, 3, 3, limit=1)), padding=1, groups=8),
    "resize": lambda x: nn.max_pool2d(op.image.resize2d(x, (12, 12), method="nearest_neighbor"), 2, 2),
    "pad": lambda x: nn.max_pool2d(nn.pad(x, [0, 0, 0, 0, 1, 0, 0, 2], pad_value=1.0), (2, 3)),
    "prelu": lambda x: nn.prelu(x, const(integers(8)), axis=1),
}


def agrees_with_stock_tvm(mod, *arrays):
    found, right = in_emulator(mod, *arrays)[0], on_cpu(mod, *arrays)[0]
    assert found.dtype == right.dtype
    np.testing.assert_allclose(found, right, atol=2e-3 * abs(right).max())


def two_convolutions(between):
    return model(lambda x: op.astype(conv(BETWEEN[between](named(conv(x))), seed=1), "float32"), IMAGE)


@pytest.mark.parametrize("name", BETWEEN)
def test_no_transpose_is_left_between_two_convolutions(name):
    assert operators(fused(two_convolutions(name))).count("permute_dims") == 2


@pytest.mark.parametrize("name", [pytest.param(one, marks=[pytest.mark.slow] * (one != "residual")) for one in BETWEEN])
def test_what_lies_between_two_convolutions_keeps_its_values(name):
    agrees_with_stock_tvm(two_convolutions(name), IMAGE)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.permutations(range(4)), st.sets(st.integers(-4, -1), min_size=1), st.booleans())
def test_a_transpose_sinks_past_a_reduction(axes, reduced, keepdims):
    x = integers(2, 3, 4, 5)
    mod = model(lambda x: op.sum(op.abs(op.permute_dims(x, axes)), list(reduced), keepdims), x)
    right = abs(x.transpose(axes)).sum(tuple(reduced), keepdims=keepdims)
    np.testing.assert_array_equal(in_emulator(mod, x)[0], right)


def test_a_three_channel_stem_gains_a_channel_and_its_explicit_padding_folds():
    x = integers(1, 3, 9, 9)
    mod = model(lambda x: nn.conv2d(nn.pad(x, [0, 0, 0, 0, 0, 1, 2, 1]), const(integers(8, 3, 3, 3)), strides=2), x)
    assert workloads(mod) == ["conv2d:n=1,h=10,w=12,ci=4,co=8,kernel=3x3,stride=2,kernel_layout=OHWI,kernel_pitch=4"]
    agrees_with_stock_tvm(mod, x)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.integers(7, 12), st.integers(1, 7), st.integers(1, 3), st.integers(0, 3))
def test_a_stem_of_any_window_keeps_its_values(width, kernel, stride, pad):
    x, w = integers(2, 3, 8, width), integers(8, 3, kernel, kernel)
    agrees_with_stock_tvm(model(lambda x: nn.conv2d(x, const(w), strides=stride, padding=pad), x), x)


def test_float16_weights_are_not_rounded_again_by_batch_norm():
    affine = []

    def body(x):
        normalised, *affine[:] = batch_norm(conv(x), "float16")
        return nn.relu(normalised)

    mod = model(body, IMAGE)
    assert [spec.partition("epilogue=")[2] for spec in workloads(mod)] == ["scale+bias+bias+relu"]
    right = np.maximum(on_cpu(model(conv, IMAGE), IMAGE)[0] * affine[0] + affine[1], 0)
    np.testing.assert_allclose(in_emulator(mod, IMAGE)[0], right, rtol=2**-11, atol=1e-6)


def test_float32_weights_take_batch_norm_in():
    x = IMAGE.astype("float32")
    weight, bias = const(reals(8, 8, 3, 3, dtype="float32")), const(reals(1, 8, 1, 1, dtype="float32"))
    mod = model(lambda x: batch_norm(nn.conv2d(x, weight) + bias, "float32")[0], x)
    assert operators(run_stages(mod, "dataflow", "simplify")) == ["nn.conv2d", "add"]
    np.testing.assert_allclose(on_cpu(run_stages(mod, "dataflow", "simplify"), x)[0], on_cpu(mod, x)[0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "shape", "spec"),
    [
        (
            lambda x: nn.conv1d(x, const(integers(6, 2, 3)), 2, (1, 0), groups=2),
            (2, 4, 9),
            "conv1d:n=2,w=9,ci=4,co=6,kernel=3,stride=2,pad=1x0,groups=2,kernel_layout=OWI",
        ),
        (
            lambda x: nn.conv3d(x, const(integers(6, 4, 1, 2, 3)), padding=(0, 1, 0, 1, 0, 2), dilation=(1, 2, 1)),
            (1, 4, 3, 4, 5),
            "conv3d:n=1,d=3,h=4,w=5,ci=4,co=6,kernel=1x2x3,pad=0x1x0x1x0x2,dilation=1x2x1,kernel_layout=ODHWI",
        ),
        (
            lambda x: nn.conv2d_transpose(x, const(integers(4, 3, 3, 2)), 2, (1, 0), (1, 0), groups=2),
            (1, 4, 3, 4),
            "conv2d_transpose:n=1,h=3,w=4,ci=4,co=6,kernel=3x2,stride=2,pad=1x0,output_pad=1x0,groups=2,kernel_layout=OHWI",
        ),
        (
            lambda x: nn.conv2d(x, const(integers(3, 3, 4, 6)), data_layout="NHWC", kernel_layout="HWIO"),
            (1, 5, 5, 4),
            "conv2d:n=1,h=5,w=5,ci=4,co=6,kernel=3x3,kernel_layout=OHWI",
        ),
    ],
)
def test_every_kind_of_convolution_is_read_right(body, shape, spec):
    x = integers(*shape)
    mod = model(body, x)
    assert workloads(mod) == [str(as_workload(spec))]
    np.testing.assert_array_equal(in_emulator(mod, x)[0], on_cpu(mod, x)[0])


def test_a_declined_transposed_convolution_goes_back_to_a_layout_that_tvm_has():
    x = integers(1, 4, 3, 3)
    agrees_with_stock_tvm(model(lambda x: nn.conv2d_transpose(x, const(integers(4, 1, 2, 2)), 2, groups=4), x), x)
