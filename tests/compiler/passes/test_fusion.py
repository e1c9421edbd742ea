"""Which workloads a graph becomes, and that they compute what the graph did."""

import math
from operator import attrgetter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcsched._compiler.epilogue.steps import RELAX_STEPS
from tcsched._workloads.epilogue import MAX_STEPS, STEP_KINDS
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

X, W = integers(5, 16), integers(16, 8, seed=1)
DENSE = "dense:m=5,n=8,k=16"
SUM = X.astype(np.float64) @ W


def dense(x, out_dtype=None):
    return op.matmul(x, const(W), out_dtype=out_dtype)


def half(value):
    return const(value, "float16")


def single(value):
    return const(value, "float32")


@pytest.mark.parametrize(
    ("body", "epilogue", "right"),
    [
        (lambda y: half(np.arange(8)) + y, "bias", SUM + np.arange(8)),
        (lambda y: nn.relu(y - half(np.arange(8))), "bias+relu", np.maximum(SUM - np.arange(8), 0)),
        (lambda y: y / half(4) * half(2), "scale(0.5)", SUM / 2),
        (lambda y: y * half(np.arange(8)) + half(3), "scale+bias", SUM * np.arange(8) + 3),
        (lambda y: op.minimum(op.maximum(y, half(0)), half(6)), "clip(0:6)", SUM.clip(0, 6)),
        (lambda y: y + half(np.arange(5).reshape(5, 1)), "residual", SUM + np.arange(5).reshape(5, 1)),
        (lambda y: op.reshape(y, (1, 5, 8)) + half(np.arange(8)), "bias", [SUM + np.arange(8)]),
        (lambda y: op.reshape(y, (10, 4)) * half(np.arange(4)), None, SUM.reshape(10, 4) * np.arange(4)),
        (lambda y: half(3) - y, None, 3 - SUM),
        (lambda y: y + y, None, 2 * SUM),
        (lambda y: y + half(np.ones((2, 1, 1))), None, [SUM + 1] * 2),
        (lambda y: op.maximum(y, half(1)), None, np.maximum(SUM, 1)),
        (lambda y: op.astype(op.astype(y / half(4), "int32"), "float16"), "scale(0.25)", np.trunc(SUM / 4)),
    ],
)
def test_elementwise_work_joins_the_epilogue_only_where_it_means_the_same(body, epilogue, right):
    mod = model(lambda x: body(named(dense(x))), X)
    assert workloads(mod) == [f"{DENSE},epilogue={epilogue}" if epilogue else DENSE]
    np.testing.assert_array_equal(in_emulator(mod, X)[0], right)


def test_every_epilogue_step_has_a_relax_spelling():
    assert set(RELAX_STEPS) == set(STEP_KINDS)


@pytest.mark.parametrize("name", [name for name, spelling in RELAX_STEPS.items() if spelling.is_activation])
def test_an_activations_operator_becomes_the_step_that_computes_the_same(name):
    (operator,) = RELAX_STEPS[name].operators
    mod = model(lambda x: attrgetter(operator)(op)(dense(x, "float32") * single(0.25)), X)
    assert workloads(mod) == [f"{DENSE},out=float32,epilogue=scale(0.25)+{name}"]
    np.testing.assert_allclose(in_emulator(mod, X)[0], on_cpu(mod, X)[0], atol=1e-6)


def test_steps_past_the_epilogues_limit_stay_in_the_graph():
    def body(x):
        y = dense(x)
        for _ in range(MAX_STEPS // 2 + 1):
            y = (y + half(1)) * half(-1)
        return y

    mod = model(body, X)
    assert workloads(mod) == [f"{DENSE},epilogue={'+'.join(['bias', 'scale(-1)'] * (MAX_STEPS // 2))}"]
    assert operators(fused(mod)) == ["call_dps_packed", "add", "multiply"]
    np.testing.assert_array_equal(in_emulator(mod, X)[0], on_cpu(mod, X)[0])


def test_a_value_that_is_also_an_output_ends_the_chain():
    def body(x):
        y = named(dense(x) + half(1))
        return y, nn.relu(y)

    mod = model(body, X)
    assert workloads(mod) == [f"{DENSE},epilogue=bias"]
    np.testing.assert_array_equal(in_emulator(mod, X), [SUM + 1, np.maximum(SUM + 1, 0)])


def test_two_gemms_that_meet_in_a_sum_fuse_it_once():
    mod = model(lambda x, y: dense(x) + dense(y), X, X)
    assert workloads(mod) == [f"{DENSE},epilogue=residual", DENSE]
    np.testing.assert_array_equal(in_emulator(mod, X, 2 * X)[0], 3 * SUM)


def test_a_gemm_that_is_read_through_a_cast_still_gets_its_kernel():
    def body(x, y):
        return op.astype(op.astype(dense(x), "float32") + op.astype(dense(y), "float32"), "float16")

    mod = model(body, X, X)
    assert operators(fused(mod)) == ["call_dps_packed"] * 2
    np.testing.assert_array_equal(in_emulator(mod, X, 2 * X)[0], 3 * SUM)


def test_a_float32_bias_is_not_narrowed_for_a_float16_output():
    # Rounded to float16, this bias would cancel the sum and leave 0.
    x, bias = np.full((1, 16), 64, "float16"), np.full(8, -1024 + 2**-4, "float32")
    mod = model(lambda x: op.astype(op.matmul(x, half(np.ones((16, 8))), "float32") + const(bias), "float16"), x)
    assert workloads(mod) == ["dense:m=1,n=8,k=16,epilogue=bias+bias"]
    assert (in_emulator(mod, x)[0] == 2**-4).all()


def test_a_float32_residual_keeps_the_output_float32():
    residual = (2**-12 - SUM).astype("float32")
    mod = model(lambda x, y: op.astype(dense(x, "float32") + y, "float16"), X, residual)
    assert workloads(mod) == [f"{DENSE},out=float32,epilogue=residual"]
    assert (in_emulator(mod, X, residual)[0] == 2**-12).all()


def test_a_bias_beyond_float16_keeps_the_output_float32():
    mod = model(lambda x: op.astype((dense(x, "float32") + single(2.0**17)) * single(2**-10), "float16"), X)
    assert workloads(mod) == [f"{DENSE},out=float32,epilogue=bias+scale(0.0009765625)"]
    np.testing.assert_array_equal(in_emulator(mod, X)[0], ((SUM + 2**17) / 2**10).astype("float16"))


def _tanh_form(x, c):
    return op.tanh(c(math.sqrt(2 / math.pi)) * (x + c(0.044715) * op.power(x, c(3))))


SPELLINGS = {
    "gelu": [
        lambda x, c: nn.gelu(x),
        lambda x, c: x * (op.erf(x / c(math.sqrt(2))) + c(1)) * c(0.5),
        lambda x, c: (c(0.5) * x) * (c(1) + op.erf(x * c(math.sqrt(0.5)))),
        lambda x, c: x * (c(0.5) + op.erf(x * c(math.sqrt(0.5))) / c(2)),
    ],
    "gelu_tanh": [
        lambda x, c: c(0.5) * x * (c(1) + _tanh_form(x, c)),
        lambda x, c: x * c(0.5) * (op.tanh(x * c(0.7978845608) * (c(1) + c(0.044715) * x * x)) + c(1)),
    ],
    "silu": [lambda x, c: op.sigmoid(x) * x],
}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("name", "spelling"), [(name, each) for name in SPELLINGS for each in SPELLINGS[name]])
def test_an_activation_is_fused_however_it_is_spelt(name, spelling, dtype):
    mod = model(lambda x: spelling(named(dense(x, dtype)), lambda value: const(value, dtype)), X)
    assert [spec.partition("epilogue=")[2] for spec in workloads(mod)] == [name]


def test_a_formula_that_is_nearly_gelu_is_left_alone():
    def body(x):
        y = named(dense(x, "float32"))
        return y * (op.erf(y / single(1.41)) + single(1)) * single(0.5)

    mod = model(body, X)
    assert workloads(mod) == [f"{DENSE},out=float32"]
    np.testing.assert_allclose(in_emulator(mod, X)[0], SUM * (np.vectorize(math.erf)(SUM / 1.41) + 1) / 2, atol=1e-5)


@pytest.mark.parametrize(("axis", "recognised"), [(-1, True), (0, False)])
def test_a_spelt_out_layer_norm_becomes_one_operator_that_does_not_overflow(axis, recognised):
    x, gamma, beta = reals(5, 16) * 300, reals(16), reals(16, seed=1)

    def body(x):
        centred = named(x - op.mean(x, axis, keepdims=True))
        variance = op.mean(op.power(centred, half(2)), axis, keepdims=True)
        return const(beta) + centred / op.sqrt(variance + half(1e-3)) * const(gamma)

    mod = model(body, x)
    assert (operators(fused(mod)) == ["nn.layer_norm"]) == recognised
    if recognised:
        wide = x.astype(float)
        right = (wide - wide.mean(-1, keepdims=True)) / wide.std(-1, keepdims=True) * gamma + beta
        np.testing.assert_allclose(in_emulator(mod, x)[0], right, atol=5e-3)


@st.composite
def matmul_shapes(draw):
    m, n, k = (draw(st.integers(1, 5)) for _ in range(3))
    batch = draw(st.lists(st.integers(1, 3), max_size=3))

    def operand(rows, columns):
        own = [draw(st.sampled_from([1, size])) for size in batch[draw(st.integers(0, len(batch))) :]]
        return (*own, rows, columns) if own or draw(st.integers(0, 3)) else (k,)

    return operand(m, k), operand(k, n)


@pytest.mark.slow
@settings(max_examples=40)
@given(matmul_shapes(), st.booleans(), st.data())
def test_any_batched_broadcast_or_transposed_matmul_is_one_workload(shapes, constant_weight, data):
    orders = [data.draw(st.permutations(range(len(shape)))) for shape in shapes]
    x, w = integers(*shapes[0]), integers(*shapes[1], seed=1)
    stored = [
        np.ascontiguousarray(array.transpose(np.argsort(order))) for array, order in zip((x, w), orders, strict=True)
    ]

    def body(x, w):
        w = const(stored[1]) if constant_weight else w
        return nn.relu(op.matmul(op.permute_dims(x, orders[0]), op.permute_dims(w, orders[1])))

    mod = model(body, *stored)
    assert "matmul" not in operators(fused(mod))
    np.testing.assert_array_equal(in_emulator(mod, *stored)[0], np.maximum(x @ w, 0))


def test_a_weight_that_is_computed_from_constants_is_folded():
    mod = model(lambda x: op.matmul(x, op.concat([const(W[:8]), op.flip(const(W[:7:-1]), 0)], 0)), X)
    assert workloads(mod) == [DENSE]
    assert operators(fused(mod)) == ["call_dps_packed"]
    np.testing.assert_array_equal(in_emulator(mod, X)[0], SUM)


def test_transposes_of_the_last_two_axes_cost_nothing():
    mod = model(
        lambda x, y: op.matmul(op.permute_dims(x, [0, 2, 1]), op.permute_dims(y, [0, 2, 1])),
        integers(2, 16, 5),
        integers(2, 8, 16),
    )
    assert workloads(mod) == ["batch_matmul:b=2,m=5,n=8,k=16,transpose_a=1"]
    assert operators(fused(mod)) == ["call_dps_packed"]


@pytest.mark.parametrize("causal", [None, "TopLeft", "BottomRight"])
def test_attention_becomes_one_workload(causal):
    query, key, value = reals(2, 5, 4, 8), reals(2, 7, 2, 8), reals(2, 7, 2, 8, seed=1)
    bias = reals(2, 4, 5, 7)
    mod = model(lambda *args: nn.attention(*args, causal_mask=causal), query, key, value, bias)
    assert [spec.partition(":")[0] for spec in workloads(mod)] == ["attention"]
    scores = np.einsum("bqhd,bkhd->bhqk", query.astype(float), key.repeat(2, axis=2)) / math.sqrt(8) + bias
    weights = np.exp(scores) * np.tri(5, 7, {None: 7, "TopLeft": 0, "BottomRight": 2}[causal])
    right = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), value.repeat(2, axis=2))
    np.testing.assert_allclose(in_emulator(mod, query, key, value, bias)[0], right, atol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "subscripts", ["bqhd,bkhd->bhqk", "ij,jk->ki", "abc,cbd->da", "...ij,jk", "...qd,...kd->...qk", "i,i"]
)
def test_a_two_operand_einsum_is_a_gemm(subscripts):
    terms = subscripts.replace("...", "yz").partition("->")[0].split(",")
    arrays = [integers(*(2 + ord(letter) % 4 for letter in term)) for term in terms]
    mod = model(lambda x, y: op.einsum((x, y), subscripts), *arrays)
    assert len(workloads(mod)) == 1
    np.testing.assert_array_equal(in_emulator(mod, *arrays)[0], np.einsum(subscripts, *arrays))


def test_an_int8_gemm_takes_its_bias_scale_and_requantization():
    x, w = integers(5, 16, dtype="int8", limit=127), integers(16, 8, dtype="int8", limit=127)
    bias, scale = np.arange(8, dtype="int32") * 999, (2.0 ** -np.arange(4, 12)).astype("float32")

    def body(x):
        real = op.astype(op.matmul(x, const(w), "int32") + const(bias), "float32") * const(scale)
        return op.astype(op.clip(op.round(real) + single(-3), -3, 127), "int8")

    mod = model(body, x)
    assert workloads(mod) == [f"{DENSE},dtype=int8,epilogue=bias+requantize(-3)+clip(-3:127)"]
    right = (np.rint((x.astype(int) @ w + bias) * scale) - 3).clip(-3, 127)
    np.testing.assert_array_equal(in_emulator(mod, x)[0], right)


def test_dynamic_axes_give_a_few_kernels_by_size():
    mod = model(lambda x: nn.relu(dense(x) + half(np.arange(8))), (("batch", "length", 16), "float16"))
    assert workloads(mod) == [f"dense:m={m},n=8,k=16,epilogue=bias+relu,dynamic=m" for m in (1, 16, 256, 4096)]
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"batch": 2, "length": 32})
    assert workloads(mod) == [f"dense:m={m},n=8,k=16,epilogue=bias+relu,dynamic=m" for m in (1, 16, 32, 64)]
    x = integers(2, 3, 16)
    np.testing.assert_array_equal(in_emulator(mod, x)[0], np.maximum(x @ W + np.arange(8), 0))
