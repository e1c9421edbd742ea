"""Rounding, special values, and graphs that TVM's own schedules get wrong. PyTorch in float64 is the reference."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from tvm import relax, te, tirx
from tvm.script import tirx as T

from tests.compiler.fallback.support import assert_all_close, assert_all_equal, compiled, run, schedules
from tests.compiler.passes.models import const, named, nn, op, reals


def singles(*shape, seed=0):
    return reals(*shape, dtype="float32", seed=seed)


def exact(array):
    return torch.from_numpy(array).double()


@pytest.mark.parametrize("length", [6, 32])
def test_causal_attention_and_a_masked_matmul_in_float32(tmp_path, length):
    q, k, v = (singles(1, 2, length, 8, seed=seed) for seed in range(3))
    mask = np.tril(np.ones((length, length), bool))

    def body(q, k, v, mask):
        by_position = (op.permute_dims(each, [0, 2, 1, 3]) for each in (q, k, v))
        attended = op.permute_dims(nn.attention(*by_position, causal_mask="TopLeft"), [0, 2, 1, 3])
        return relax.Tuple(
            [attended, op.where(mask, op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])), const(0, "float32"))]
        )

    attended = functional.scaled_dot_product_attention(*map(exact, (q, k, v)), is_causal=True)
    found = run(compiled(tmp_path, body, q, k, v, mask), q, k, v, mask)
    assert_all_close(found, [attended, np.where(mask, exact(q) @ exact(k).mT, 0)], 1e-5)


def test_a_bias_is_added_once_after_a_sum_of_one_term(tmp_path):
    def body(x, y):
        def depthwise(image, dtype):
            return nn.conv2d(image, const(np.ones((2, 1, 1, 1)), dtype), groups=2) + const([[[10]], [[20]]], dtype)

        dense = op.matmul(x, const([[1, 1]], "float32")) + const([10, 20], "float32")
        return relax.Tuple([dense, depthwise(y, "float32"), depthwise(op.astype(y, "float16"), "float16")])

    x, y = np.ones((1, 1), np.float32), np.ones((1, 2, 1, 1), np.float32)
    assert_all_equal([each.ravel() for each in run(compiled(tmp_path, body, x, y), x, y)], [[11, 21]] * 3)


def test_grouped_and_long_depthwise_convolutions(tmp_path):
    x, weight, bias = singles(1, 16, 8, 8), singles(16, 8, 1, 1), singles(16, 1, 1)
    y, taps = reals(1, 256, 100), reals(256, 1, 31)

    def body(x, y):
        grouped = nn.conv2d(x, const(weight), groups=2) + const(bias)
        return relax.Tuple([grouped, nn.conv1d(y, const(taps), padding=15, groups=256)])

    grouped, depthwise = run(compiled(tmp_path, body, x, y), x, y)
    assert_all_close([grouped], [functional.conv2d(exact(x), exact(weight), exact(bias.ravel()), groups=2)], 1e-5)
    assert_all_close([depthwise], [functional.conv1d(exact(y), exact(taps), padding=15, groups=256)], 1e-3)


@pytest.mark.parametrize("gpu", ["a100", pytest.param("t4", marks=pytest.mark.full)])
def test_nan_and_infinities_pass_through_as_in_pytorch(tmp_path, gpu):
    x = np.array([[-np.inf] * 4, [1, np.nan, 3, np.nan], [np.inf, 0, np.inf, -np.inf], [2, -1, 2, -1]], np.float32)

    def body(x):
        pooled = nn.max_pool2d(op.reshape(x, (1, 4, 2, 2)), 2, padding=1)
        rows = [op.max(x, 1), op.min(x, 1), op.argmax(x, 1), op.argmin(x, 1)]
        return relax.Tuple([*rows, nn.relu(x), op.clip(x, 0, 2), x * const(0, "float32"), pooled])

    given = torch.from_numpy(x)
    rows = [given.amax(1), given.amin(1), given.argmax(1), given.argmin(1)]
    wanted = [*rows, given.relu(), given.clip(0, 2), given * 0, functional.max_pool2d(given.view(1, 4, 2, 2), 2, 1, 1)]
    assert_all_equal(run(compiled(tmp_path, body, x, gpu=gpu), x), wanted)


@pytest.mark.parametrize(("dtype", "large"), [("float32", 2**23), ("float16", 2**10)])
def test_arithmetic_is_done_as_written_and_each_step_is_rounded(tmp_path, dtype, large):
    x, c, three = reals(99, dtype=dtype) * 9, np.array(large, dtype), np.array(3, dtype)

    def body(x):
        return relax.Tuple([x + const(c) - const(c), x / const(three), x * x - x])

    assert_all_equal(run(compiled(tmp_path, body, x), x), [x + c - c, x / three, x * x - x])


def test_long_rows_and_columns_are_shared_among_blocks_and_variance_does_not_cancel(tmp_path):
    x, image = singles(2, 20_001) + 1000, singles(1, 37, 37, 12) + 1000
    x[1, :9000] = -np.inf
    ones, zeros = const(np.ones(12, np.float32)), const(np.zeros(12, np.float32))

    def body(x, image):
        first = op.strided_slice(x, [0], [0], [1])
        normalised = nn.group_norm(image, ones, zeros, 4, 3, [1, 2])
        return relax.Tuple([op.argmax(x, 1), nn.log_softmax(x), op.variance(first), normalised, op.mean(image, [1, 2])])

    library = compiled(tmp_path, body, x, image)
    assert {"row reduction", "column reduction"} <= set(schedules(library))
    normalised = functional.group_norm(exact(image).permute(0, 3, 1, 2), 4).permute(0, 2, 3, 1)
    wanted = [
        x.argmax(1),
        exact(x).log_softmax(1),
        exact(x[0]).var(correction=0),
        normalised,
        exact(image).mean((1, 2)),
    ]
    assert_all_close(run(library, x, image), wanted, 3e-4)


def test_a_dynamic_image_is_shared_among_blocks_whatever_its_batch_may_be(tmp_path):
    gamma = singles(16)

    def body(x):
        return nn.group_norm(x, const(gamma), const(gamma), 4, 3, [1, 2])

    library = compiled(tmp_path, body, (("b", "h", "w", 16), "float32"))
    assert len(schedules(library)) == 3
    for x in (singles(2, 13, 11, 16), singles(1, 1, 2, 16)):
        wanted = functional.group_norm(exact(x).permute(0, 3, 1, 2), 4, exact(gamma), exact(gamma))
        assert_all_close(run(library, x), [wanted.permute(0, 2, 3, 1)], 1e-5)


def test_narrow_operands_have_wide_accumulators(tmp_path):
    x, y = np.full((9, 600), 255, np.uint8), np.ones((9, 600), np.float32)

    def body(x, y):
        narrow = named(op.astype(y, "bfloat16"))  # in which 256 + 1 is 256
        floats = (op.matmul(narrow, op.permute_dims(narrow)), op.sum(narrow, 1))
        return relax.Tuple(
            [op.matmul(x, op.permute_dims(x), "int32"), *(op.astype(each, "float32") for each in floats)]
        )

    wanted = [np.full((9, 9), 255 * 255 * 600), np.full((9, 9), 600), np.full(9, 600)]
    assert_all_equal(run(compiled(tmp_path, body, x, y), x, y), wanted)


@T.prim_func(s_tir=True, private=True)
def running_difference(x: T.Buffer((3, 7), "float32"), y: T.Buffer((3, 7), "float32")):
    for i in range(3):
        y[i, 0] = x[i, 0]
        for j in range(1, 7):
            y[i, j] = x[i, j] - y[i, j - 1]


def growing_window_sum(x):
    def total(i, j):
        k = te.reduce_axis((0, j + 1))
        return te.sum(x[i, k], k)

    return te.compute(x.shape, total)


def test_any_other_function_takes_the_plain_schedule_and_is_reported(tmp_path):
    def body(x):
        builder = relax.BlockBuilder.current()
        serial = relax.call_tir(builder.add_func(running_difference, "running_difference"), [x], x.ty)
        bits = builder.call_te(lambda x: te.compute(x.shape, lambda *at: tirx.reinterpret("int32", x(*at))), x)
        return relax.Tuple([serial, builder.call_te(growing_window_sum, x), bits])

    x = np.arange(21, dtype=np.float32).reshape(3, 7) ** 2
    library, signs = compiled(tmp_path, body, x), (-1) ** np.arange(7)
    assert schedules(library) == ["plain"] * 3
    assert library.report["fallback"][0]["name"] == "running_difference"
    assert_all_equal(run(library, x), [(x * signs).cumsum(1) * signs, x.cumsum(1), x.view(np.int32)])


def test_empty_tensors_need_no_launch_and_reduce_to_the_identity(tmp_path):
    def body(x, y):
        rest = named(op.strided_slice(x, [0], [1], [x.ty.shape[0]], assume_inbound=True))  # empty when n is 1
        products = [op.matmul(op.permute_dims(each), each) for each in (rest, y)]
        joined = op.concat([y, rest, x], 0)
        return relax.Tuple([nn.relu(rest), nn.softmax(rest), op.sum(rest, 0), op.prod(y, 0), joined, *products])

    library = compiled(tmp_path, body, (("n", 9), "float32"), ((0, 9), "float32"))
    y = np.zeros((0, 9), np.float32)
    for x in (singles(1, 9), singles(3, 9)):
        rest = exact(x[1:])
        wanted = [rest.relu(), rest.softmax(1), rest.sum(0), np.ones(9), np.concatenate([x[1:], x]), rest.T @ rest]
        assert_all_close(run(library, x, y), [*wanted, np.zeros((9, 9))], 1e-5)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_integers_wrap_after_each_operator(tmp_path, dtype):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max // 2 + 1, 0, 7], dtype)
    one, two = np.array(1, dtype), np.array(2, dtype)

    def body(x):
        wide = op.astype(x * x, "int64")
        return relax.Tuple(
            [op.floor_divide(x * const(two), const(two)), x + const(one) > x, wide, op.abs(x), op.sum(x)]
        )

    wanted = [x * two // two, x + one > x, x * x, np.abs(x), x.sum(dtype=dtype)]
    assert_all_equal(run(compiled(tmp_path, body, x), x), wanted)


def test_float16_composites_are_computed_in_float32_and_rounded_once(tmp_path):
    x, gamma = reals(16, 64) * 3, reals(64)
    x[0] *= 200  # whose squares overflow float16

    def body(x):
        activations = [each(x) for each in (nn.gelu, nn.gelu_tanh, nn.silu, nn.softplus, op.sigmoid, nn.log_softmax)]
        norms = [nn.layer_norm(x, const(gamma), const(gamma), -1), nn.rms_norm(x, const(gamma), -1, 1e-5)]
        return relax.Tuple([*activations, *norms, op.std(x, 1)])

    y, weight = exact(x), exact(gamma)
    wanted = [functional.gelu(y), functional.gelu(y, approximate="tanh"), functional.silu(y), functional.softplus(y)]
    wanted += [y.sigmoid(), y.log_softmax(1), functional.layer_norm(y, [64], weight, weight)]
    wanted += [functional.rms_norm(y, [64], weight, 1e-5), y.std(1, correction=0)]
    for number, (found, right) in enumerate(zip(run(compiled(tmp_path, body, x), x), wanted, strict=True)):
        # Half a unit of float16, and a few of float32 at the size of the terms.
        np.testing.assert_allclose(found, right, rtol=2**-11, atol=2**-19, err_msg=f"output {number}")


def test_a_cache_of_one_more_than_a_dynamic_length_is_transposed(tmp_path):
    def body(x, y):
        cache = named(op.concat([x, y], 2))
        return relax.Tuple([cache, op.permute_dims(cache, [0, 1, 3, 2]), op.permute_dims(cache, [0, 2, 1, 3])])

    library = compiled(tmp_path, body, ((1, 2, "past", 16), "float16"), ((1, 2, 1, 16), "float16"))
    for past in (1, 22):
        x, y = reals(1, 2, past, 16), reals(1, 2, 1, 16, seed=1)
        cache = np.concatenate([x, y], 2)
        assert_all_equal(run(library, x, y), [cache, cache.swapaxes(2, 3), cache.swapaxes(1, 2)])


@pytest.mark.parametrize("filters", [2, 12])
def test_a_transposed_convolution_with_channels_last(tmp_path, filters):
    x, weight = singles(1, 5, 6, 8), singles(8, filters, 3, 2)
    options = {"padding": (1, 0), "output_padding": (1, 0), "groups": 2, "dilation": (1, 2)}

    def body(x):
        return nn.conv2d_transpose(x, const(weight), (2, 3), data_layout="NHWC", **options)

    library = compiled(tmp_path, body, x)
    assert len(schedules(library)) == 1
    wanted = functional.conv_transpose2d(exact(x).permute(0, 3, 1, 2), exact(weight), stride=(2, 3), **options)
    assert_all_close(run(library, x), [wanted.permute(0, 2, 3, 1)], 1e-5)


def test_a_plain_function_of_two_stages_takes_dynamic_sizes(tmp_path):
    def doubled_sums(x):
        sums = growing_window_sum(x)
        return te.compute(x.shape, lambda i, j: 2 * sums[i, j])

    library = compiled(
        tmp_path, lambda x: relax.BlockBuilder.current().call_te(doubled_sums, x), (("m", "n"), "float32")
    )
    assert schedules(library) == ["plain"] * 2
    x = np.arange(135, dtype=np.float32).reshape(5, 27)
    np.testing.assert_array_equal(run(library, x)[0], 2 * x.cumsum(1))
