"""Fusing an attention keeps what its masks, scales and tests for NaN compute. The references are float64 NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax

import tcsched
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.attention import scaled_dot_product_attention
from tcsched._compiler.transform.attention_scale import scale_scores
from tests.compiler.passes.models import (
    const,
    fused,
    in_emulator,
    model,
    named,
    nn,
    on_cpu,
    op,
    operators,
    reals,
    workloads,
)
from tests.compiler.passes.test_attention import (
    TRIANGLE,
    B,
    D,
    H,
    K,
    Q,
    S,
    V,
    attention,
    heads_of,
    numpy_heads,
    transposed,
)

LOWEST = float(np.finfo(np.float32).min)
# Whole numbers, so that scores are exact. Those of a row differ by more than 10,000.
LARGE_Q, LARGE_K = (np.round(each * 2) * 32 for each in (Q, K))
LEFT_PADDING = (np.arange(S) >= np.array([[2], [0]]))[:, None, None]


def single(value):
    return const(value, "float32")


def attend(q, k, v, between):
    probabilities = nn.softmax(between(named(op.matmul(q, transposed(k), out_dtype="float32"))))
    return op.matmul(op.astype(probabilities, "float16"), v)


def weighted(scores, v):
    with np.errstate(invalid="ignore"):
        weights = np.exp(np.float64(scores) - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v


def run(folder, mod, *arrays, **options):
    compiled = tcsched.compile(mod, "a100", folder / "model.so", **options)
    (found,) = compiled(dict(zip("xyzuv", arrays, strict=False)), device="emulator").values()
    return found, compiled.report


def test_a_plain_softmax_of_scores_that_are_all_minus_infinity_is_nan(tmp_path):
    q, k = Q.copy(), np.abs(K) + np.float16(1)
    q[0, 0, 0, 0] = -np.inf
    found, report = run(tmp_path, model(lambda *operands: attend(*operands, lambda scores: scores), q, k, V), q, k, V)
    assert report["launches"] == 1
    np.testing.assert_array_equal(np.isnan(found), np.isnan(weighted(np.float64(q) @ k.swapaxes(-1, -2), V)))
    assert np.isnan(found).sum() == D


@pytest.mark.parametrize("low", [-1e4, -65504.0])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_finite_causal_mask_hides_no_key_that_outweighs_it(low, is_added):
    def between(scores):
        return scores + single(low * ~TRIANGLE) if is_added else op.where(const(TRIANGLE), scores, single(low))

    q = LARGE_Q * np.float16(8)
    mod = model(lambda *operands: attend(*operands, between), q, LARGE_K, V)
    scores = np.float64(q) @ LARGE_K.swapaxes(-1, -2)
    right = weighted(scores + low * ~TRIANGLE if is_added else np.where(TRIANGLE, scores, low), V)
    assert abs(right - attention(q, LARGE_K, mask=TRIANGLE, scale=1)).max() > 1
    assert [spec.partition(":")[0] for spec in workloads(mod)] == ["attention"]
    np.testing.assert_allclose(in_emulator(mod, q, LARGE_K, V)[0], right, atol=4e-3)


STEPS = st.tuples(
    st.sampled_from(["add", "fill", "add bars", "scale"]),
    st.sampled_from([TRIANGLE, TRIANGLE, LEFT_PADDING, np.arange(S)[:, None] != 3]),
    st.sampled_from([0.0, -1e4, LOWEST, -np.inf]),
)


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(STEPS, min_size=1, max_size=3))
def test_any_row_of_masks_gives_what_the_graph_gives(steps):
    def masked(scores, where, constant, condition):
        for kind, keeps, low in steps:
            if kind == "fill":
                scores = where(condition(keeps), scores, constant(low))
            elif kind == "add bars":
                scores = scores + where(condition(keeps), constant(0), constant(low))
            else:
                scores = scores * constant(0.5) if kind == "scale" else scores + constant(np.where(keeps, 0, low))
        return scores

    def body(q, k, v, padding):
        def condition(keeps):
            return padding if keeps is LEFT_PADDING else const(keeps)

        return attend(q, k, v, lambda scores: masked(scores, op.where, single, condition))

    arrays = [LARGE_Q, LARGE_K, V, LEFT_PADDING]
    mod = model(body, *arrays)
    assert [spec.partition(":")[0] for spec in workloads(mod)] == ["attention"]
    with np.errstate(over="ignore"):
        scores = masked(np.float32(LARGE_Q) @ LARGE_K.swapaxes(-1, -2), np.where, np.float32, np.asarray)
    np.testing.assert_allclose(in_emulator(mod, *arrays)[0], weighted(scores, V), atol=4e-3)


def test_a_fill_and_a_padding_mask_in_one_kernel(tmp_path):
    def body(q, k, v, padding):
        return attend(q, k, v, lambda scores: op.where(const(TRIANGLE), scores, single(-1e4)) + padding)

    padding = np.float32(-1e4 * ~LEFT_PADDING)
    found, report = run(tmp_path, model(body, Q, K, V, padding), Q, K, V, padding)
    assert (report["launches"], report["fallback_launches"]) == (2, 1)
    scores = np.where(TRIANGLE, np.float64(Q) @ K.swapaxes(-1, -2), -1e4) + padding
    np.testing.assert_allclose(found, weighted(scores, V), atol=4e-3)


def test_nan_probabilities_become_zero_where_the_model_says_so(tmp_path):
    def body(q, k, v):
        weights = named(nn.softmax(op.matmul(q, transposed(k))))
        return op.matmul(op.where(op.isnan(weights), const(0, "float16"), weights), v)

    q, k, v, right = Q.copy(), K.copy(), V.copy(), attention(scale=1)
    q[0, 0, 1, 0], k[0, 1, 2, 0], k[1, 0, 3, 0], v[1, 0, 3, 5] = np.inf, np.nan, np.nan, np.nan
    right[0, 0, 1] = right[0, 1] = right[1, 0] = 0
    right[1, 0, :, 5] = np.nan
    found, report = run(tmp_path, model(body, q, k, v), q, k, v)
    assert report["launches"] == 1
    np.testing.assert_allclose(found, right, atol=4e-3)


def test_the_lowest_value_beside_minus_infinity_without_a_fused_kernel(tmp_path):
    def body(q, k, v, mask):
        builder = relax.BlockBuilder.current()
        return scaled_dot_product_attention(builder, q, k, v, mask=mask, causal=True, scale=None).as_call()

    mask = np.float32(np.where(LEFT_PADDING, 0, LOWEST) + np.where(np.arange(S) == 4, -np.inf, 0)[:, None])
    arrays = [*map(np.float32, (Q, K, V)), mask]
    found, report = run(tmp_path, model(body, *arrays), *arrays)
    assert report["launches"] == 3
    scores = np.where(TRIANGLE, np.float32(Q) @ K.swapaxes(-1, -2) * np.float32(D**-0.5) + mask, -np.inf)
    np.testing.assert_allclose(found, np.nan_to_num(weighted(scores, V)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e5, 1e-9])
@pytest.mark.parametrize("cast", [None, "float16"])
def test_a_scale_stays_before_the_cast_that_it_prepares_for(size, cast):
    def body(q, k, v):
        scaled = heads_of(q, H) * single(1 / size)
        if cast:
            return op.matmul(nn.softmax(op.matmul(scaled, transposed(k))), v)
        return attend(op.astype(scaled, "float16"), k, v, lambda scores: scores)

    q = reals(B, S, H * D)
    arrays = [np.float32(q) * np.float32(size), *(each.astype("float32" if cast else "float16") for each in (K, V))]
    mod = load_model(model(body, *arrays), cast=cast)
    assert [spec.partition(":")[0] for spec in workloads(mod)] == ["attention"]
    np.testing.assert_allclose(in_emulator(mod, *arrays)[0], attention(numpy_heads(q), scale=1), atol=4e-3)


def split_columns(projected):
    return [heads_of(op.strided_slice(projected, [2], [at], [at + H * D]), H) for at in range(0, 3 * H * D, H * D)]


def selected_planes(projected):
    """As timm's vision transformers unpack it."""
    planes = named(op.permute_dims(op.reshape(projected, (B, S, 3, H, D)), [2, 0, 3, 1, 4]))
    return [op.squeeze(op.strided_slice(planes, [0], [at], [at + 1]), [0]) for at in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("unpack", [split_columns, selected_planes])
def test_the_scales_of_a_narrowed_attention_join_its_packed_projection(unpack):
    x, weight = reals(B, S, 16), reals(16, 3 * H * D) * np.repeat(np.float16([2**14, 1, 1]), H * D) / np.float16(4)

    def body(x):
        q, k, v = unpack(named(op.matmul(x, single(weight))))
        return op.matmul(nn.softmax(op.matmul(q / single(2**16), transposed(k) * single(0.5))), v)

    q, k, v = map(numpy_heads, np.split(np.float64(x * 2) @ weight, 3, 2))
    assert abs(q).max() > 65504
    mod = load_model(model(body, np.float32(x)), cast="float16")
    assert [name for name in operators(fused(mod)) if name != "reshape"] == ["astype", *["call_dps_packed"] * 2]
    np.testing.assert_allclose(in_emulator(mod, np.float32(x * 2))[0], attention(q, k, v, scale=2**-17), atol=1e-2)


def test_a_moved_scale_reaches_no_other_reader():
    def body(x):
        doubled = named(x + x)
        q, k = (named(op.strided_slice(doubled, [2], [at], [at + H * D])) for at in (0, D))
        keys = named(heads_of(k, H))
        scores = op.matmul(heads_of(q, H) * single(0.25), transposed(keys) * single(0.5))
        return op.matmul(nn.softmax(scores), keys), keys

    x = reals(B, S, H * D + D, dtype="float32")
    q, k = numpy_heads(2 * x[..., : H * D]), numpy_heads(2 * x[..., D:])
    found, keys = on_cpu(scale_scores(model(body, x)), x)
    np.testing.assert_allclose(found, attention(q, k, k, scale=0.125), atol=1e-5)
    np.testing.assert_array_equal(keys, k)
