"""Float steps after a GEMM, and formulas that look like an activation, are computed as the graph writes them."""

import math

import numpy as np
import pytest

import tcsched
from tcsched._compiler.passes import prepare
from tests.compiler.passes.models import (
    const,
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

X, W = integers(16, 16, limit=40) / np.float16(8), integers(16, 16, seed=1)
SUM = X.astype(np.float32) @ W  # exact, in float16 too
MAGIC = 12582912  # float32 has no fractions from 2²³ on


def half(value):
    return const(value, "float16")


def single(value):
    return const(value, "float32")


def dense(x):
    return op.astype(op.matmul(x, const(W)), "float32")


def emulated(body, folder, x=X):
    compiled = tcsched.compile(model(body, x), "a100", folder / "model.so")
    (result,) = compiled({"x": x}, device="emulator").values()
    return result, compiled.report["launches"]


def test_a_constant_that_is_added_and_taken_away_rounds(tmp_path):
    result, launches = emulated(lambda x: dense(x) + single(MAGIC) - single(MAGIC), tmp_path)
    np.testing.assert_array_equal(result, np.rint(SUM))
    assert launches == 1 and (result != SUM).any()


@pytest.mark.parametrize("merges", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_rounds_in_float16_too(tmp_path, merges):
    def body(x):
        rounded = op.matmul(x, const(W)) + half(1536) + half(-1536)
        return op.maximum(rounded, op.matmul(x, const(-W))) if merges else rounded

    expected = np.maximum(np.rint(SUM), -SUM) if merges else np.rint(SUM)
    np.testing.assert_array_equal(emulated(body, tmp_path)[0], expected)


_STEPS = {
    "add": (op.add, np.add, [MAGIC, -MAGIC, 0.1, 1e-9, -3]),
    "subtract": (op.subtract, np.subtract, [MAGIC, 0.1, 49152]),
    "multiply": (op.multiply, np.multiply, [0.1, 3, 1e30, 1e-30, 0.0, -0.0, 0.25]),
    "divide": (op.divide, np.divide, [41, 0.1, -7, 4]),
    "maximum": (op.maximum, np.maximum, [0, -2.5]),
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_seeded_float32_steps_give_the_graphs_bits(tmp_path, seed):
    rng, x = np.random.default_rng(seed), X.copy()
    x[0, 0], x[1, 0] = np.inf, np.nan
    # A product and the sum after it may be one fused multiply-add, so the sums come first.
    names = [*rng.choice(["add", "subtract", "divide"], 3), *rng.choice(["multiply", "divide", "maximum"], 3)]
    steps = [(*_STEPS[name][:2], np.float32(rng.choice(_STEPS[name][2]))) for name in names]

    def body(x):
        y = dense(x)
        for operator, _, constant in steps:
            y = operator(y, const(constant))
        return y

    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32)[:, :, None] * W).sum(1)
        for _, function, constant in steps:
            expected = function(expected, constant)
    np.testing.assert_array_equal(emulated(body, tmp_path, x)[0], expected)


def test_a_quotient_that_is_whole_stays_whole(tmp_path):
    x = np.eye(16, dtype=np.float16) * 41
    np.testing.assert_array_equal(emulated(lambda x: op.floor(dense(x) / single(41)), tmp_path, x)[0], W)


def test_scales_that_underflow_together_stay_apart():
    mod = model(lambda x: dense(x) * single(2.0**-100) * single(2.0**-100), X)
    assert workloads(mod)[0].count("scale") == 2


def test_a_tiny_bias_is_not_lost_before_a_large_scale():
    x = np.zeros_like(X)
    mod = model(lambda x: op.astype((dense(x) + single(1e-9)) * single(1e9), "float16"), x)
    assert (in_emulator(mod, x)[0] == 1).all()


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        ("float32", lambda y: op.sigmoid(y + single(MAGIC) - single(MAGIC)) * y),
        ("float32", lambda y: op.sigmoid(y + y * y * single(0)) * y),
        ("float32", lambda y: op.sigmoid(op.astype(op.astype(y, "bfloat16"), "float32")) * y),
        ("float16", lambda y: op.sigmoid(y * half(1 + 2**-10)) * y),
        ("float16", lambda y: y * (op.erf(y * half(math.sqrt(0.5))) + half(1)) * half(0.5 + 2**-11)),
    ],
)
def test_a_formula_that_differs_from_an_activation_in_floats_is_not_one(dtype, body):
    assert {"nn.gelu", "nn.silu"}.isdisjoint(operators(prepare(model(body, X.astype(dtype)))))


def test_a_batch_norm_with_no_variance_gives_infinities():
    x, ones = reals(2, 4, 3, 3, dtype="float32"), np.ones(4, np.float32)
    statistics = [const(each) for each in (ones, ones, ones / 2, 0 * ones)]
    mod = model(lambda x: nn.batch_norm(x, *statistics, axis=1, epsilon=0, training=False)[0], x)
    np.testing.assert_array_equal(on_cpu(prepare(mod), x)[0], np.where(x > 0.5, np.inf, -np.inf))


def test_a_layer_norm_that_broadcasts_keeps_its_shape():
    x, ones = reals(1, 8, dtype="float32"), np.ones(8, np.float32)

    def body(x):
        centred = named(x - op.mean(x, -1, keepdims=True))
        variance = op.mean(op.power(centred, single(np.full((3, 8), 2))), -1, keepdims=True)
        return centred / op.sqrt(variance + single(1e-5)) * const(ones) + const(ones)

    assert on_cpu(prepare(model(body, x)), x)[0].shape == (3, 8)


def test_a_folded_argmax_finds_a_nan():
    x = np.zeros(2, np.int64)
    mod = model(lambda x: x + op.argmax(single([[1, np.nan, 3], [np.nan, 5, 2]]), 1), x)
    assert on_cpu(prepare(mod), x)[0].tolist() == [1, 0]


def test_constants_that_differ_in_a_last_bit_or_in_the_sign_of_zero_are_not_shared():
    x = np.ones(4, np.float32)

    def body(x):
        padded = [nn.pad(x, [1, 0], pad_value=value) for value in (0.0, -0.0, 1e-20)]
        return op.concat([*padded, *(x * single(value) for value in (0.0, -0.0, 1e-20, 2e-20))])

    assert [operators(prepare(model(body, x))).count(name) for name in ("nn.pad", "multiply")] == [3, 4]
