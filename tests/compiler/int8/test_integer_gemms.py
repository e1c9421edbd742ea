"""MatMulInteger and ConvInteger, rewritten to int8 × int8, must give exactly the sums that they define."""

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st

from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.passes import run_stages
from tests.compiler.frontend.nets import residual_network
from tests.compiler.frontend.support import Net, gemm_dtypes, on_cpu, operators
from tests.compiler.int8.support import exact_convolution, integers, rewritten, run_rewritten

DTYPES = st.sampled_from(["uint8", "int8"])


def given_as(net, name, array, how):
    return None if how == "absent" else net.input(name, array) if how == "input" else array


def test_uint8_is_shifted_exactly():
    net = Net()
    y = net.op("MatMulInteger", net.input("x", np.full((16, 16), 200, np.uint8)), np.full((16, 16), -1, np.int8))
    assert (run_rewritten(net.model(y), net.feeds)[0] == -3200).all()


@pytest.mark.slow
@settings(max_examples=25)
@given(st.data())
def test_matmul_with_any_zero_points(data):
    a_shape, b_shape = data.draw(
        st.sampled_from(
            [((5, 7), (7, 3)), ((2, 5, 7), (7, 3)), ((2, 1, 5, 7), (3, 7, 4)), ((7,), (7, 3)), ((5, 7), (7,))]
        )
    )
    a, b = integers(data.draw(DTYPES), *a_shape), integers(data.draw(DTYPES), *b_shape, seed=1)
    a_zero = integers(a.dtype, *([5] if a.ndim == 2 and data.draw(st.booleans()) else []), seed=2)
    b_zero = integers(b.dtype, *(b.shape[-1:] if b.ndim > 1 and data.draw(st.booleans()) else []), seed=3)
    a_how, b_how = (data.draw(st.sampled_from(["weight", "input", "absent"])) for _ in range(2))
    net = Net()
    operands = net.input("a", a), given_as(net, "b", b, data.draw(st.sampled_from(["weight", "input"])))
    y = net.op("MatMulInteger", *operands, given_as(net, "za", a_zero, a_how), given_as(net, "zb", b_zero, b_how))
    left = a.astype(np.int32) - (0 if a_how == "absent" else a_zero[:, None] if a_zero.ndim else a_zero)
    right = b.astype(np.int32) - (0 if b_how == "absent" else b_zero)
    np.testing.assert_array_equal(run_rewritten(net.model(y), net.feeds)[0], left @ right, strict=True)


@pytest.mark.parametrize("zero_point", [0, 131])
@pytest.mark.parametrize("shape", ["2x8x6x6", "nx8x6x6"])
def test_padding_stands_for_the_zero_point(zero_point, shape):
    x, w, net = integers("uint8", 2, 8, 6, 6), integers("int8", 4, 8, 3, 3), Net()
    y = net.op("ConvInteger", net.input("x", x, ["n", 8, 6, 6]), w, np.uint8(zero_point), pads=[1] * 4)
    expected = exact_convolution(x, w, zero_point, 0, pads=[1] * 4, strides=[1, 1], dilations=[1, 1], group=1)
    np.testing.assert_array_equal(run_rewritten(net.model(y), net.feeds, {"x": shape})[0], expected, strict=True)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.data())
def test_convolution_with_any_window_and_zero_points(data):
    def numbers(low, high, count):
        return [data.draw(st.integers(low, high)) for _ in range(count)]

    rank, group = data.draw(st.sampled_from([2, 2, 1, 3])), data.draw(st.sampled_from([1, 2, 4]))
    window = {"pads": numbers(0, 3, 2 * rank), "strides": numbers(1, 3, rank), "dilations": numbers(1, 2, rank)}
    x = integers(data.draw(st.sampled_from(["int8", "uint8"])), 2, 4, *numbers(5, 7, rank))
    w = integers(data.draw(DTYPES), 4, 4 // group, *numbers(1, 3, rank), seed=1)
    x_zero, w_zero = integers(x.dtype, seed=2), integers(w.dtype, *data.draw(st.sampled_from([(), (4,)])), seed=3)
    net, hows = Net(), st.sampled_from(["weight", "weight", "input"])
    operands = [net.input("x", x)]
    operands += [given_as(net, *pair, data.draw(hows)) for pair in (("w", w), ("zx", x_zero), ("zw", w_zero))]
    model = net.model(net.op("ConvInteger", *operands, group=group, **window))
    expected = exact_convolution(x, w, x_zero, w_zero, group=group, **window)
    np.testing.assert_array_equal(run_rewritten(model, net.feeds)[0], expected, strict=True)


def test_the_border_is_corrected_without_a_padded_copy():
    x, w, net = integers("int8", 2, 3, 7, 6), integers("int8", 4, 3, 3, 2), Net()
    window = {"pads": [2, 0, 1, 3], "strides": [2, 1], "dilations": [1, 2], "group": 1}
    mod = rewritten(net.model(net.op("ConvInteger", net.input("x", x), w, np.int8(-77), **window)))
    assert "nn.pad" not in operators(mod)
    np.testing.assert_array_equal(on_cpu(mod)(x)[0], exact_convolution(x, w, -77, 0, **window))


def test_wider_integers_are_left_alone():
    net = Net()
    x = net.op("Cast", net.input("x", integers("uint8", 2, 2)), to=6)
    mod = run_stages(load_model(net.model(net.op("MatMul", x, np.array([[0, 1], [256, 2]], np.int32)))), "int8")
    assert gemm_dtypes(mod) == [("int32",) * 3]


def test_a_float_model_is_untouched():
    mod = load_model(residual_network()[0])
    tvm.ir.assert_structural_equal(run_stages(mod, "int8"), mod)
