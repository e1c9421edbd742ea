"""Sliding windows, soft caps and broadcast padding masks, as graphs write them."""

import numpy as np
import pytest

from tests.compiler.passes.models import const, model, named, nn, op, reals, workloads
from tests.compiler.passes.test_attention import HALF_LOWEST, assert_computes, eager, half
from tests.kernels.attention.support import attend, band

B, H, S, D, W = 1, 2, 9, 8, 3
FLOAT_LOWEST = float(np.finfo(np.float32).min)
AHEAD = np.arange(S) - np.arange(S)[:, None]
slow = pytest.mark.slow


def operands(queries=S, keys=S):
    return [reals(B, H, length, D, seed=seed) for seed, length in enumerate((queries, keys, keys))]


def keys_of(mod):
    """Those of the first workload that say what happens to its scores."""
    pairs = workloads(mod)[0].partition(":")[2].split(",")
    return ",".join(pair for pair in pairs if pair.startswith(("causal", "window", "soft_cap", "mask")))


def hiding(visible):
    return lambda scores: op.where(visible, scores, half(-np.inf))


def dynamic(body, *others):
    mod = model(body, *[((B, H, "s", D), "float16")] * 3, *others)
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"s": 12})  # so that it needs one small kernel
    return mod


def positions(q):
    """Of the queries and of the keys."""
    run = named(op.arange(0, q.ty.shape[2], 1, "int64"))
    return named(op.expand_dims(run, 1)), run


@pytest.mark.parametrize(
    ("visible", "keys"),
    [
        (band(S, S, "top_left", W), f"causal=top_left,window={W}"),
        (band(4, S, "bottom_right", W), f"causal=bottom_right,window={W}"),
        pytest.param(band(1, S, "bottom_right", W), f"causal=bottom_right,window={W}", marks=slow),
        pytest.param(band(S, S, "", W), f"window={W}", marks=slow),
        pytest.param(band(S, 4, "top_left", W), f"causal=top_left,window={W}", marks=slow),  # its last rows are empty
        pytest.param((AHEAD > -W) & (AHEAD < 2), "mask=bool,mask_axes=qk", marks=slow),
        pytest.param(band(S, S, "top_left", W) | (np.arange(S) == 0), "mask=bool,mask_axes=qk", marks=slow),
    ],
)
def test_a_constant_band_is_a_window(visible, keys):
    arrays = operands(*visible.shape)
    mod = model(lambda q, k, v: eager(q, k, v, hiding(const(visible))), *arrays)
    assert keys_of(mod) == keys
    assert_computes(mod, arrays, attend(*arrays, visible, scale=1, empty=np.nan)[0])


@pytest.mark.parametrize(
    ("mask", "visible", "keys"),
    [
        (
            lambda i, j: op.logical_and(op.greater(j, i - const(W)), op.less_equal(j, i)),
            band(S, S, "top_left", W),
            f"causal=top_left,window={W}",
        ),
        pytest.param(
            lambda i, j: op.logical_not(op.logical_or(op.greater_equal(i - j, const(W)), op.less(i, j))),
            band(S, S, "top_left", W),
            f"causal=top_left,window={W}",
            marks=slow,
        ),
        pytest.param(lambda i, j: op.less_equal(op.abs(i - j), const(2)), band(S, S, "", 3), "window=3", marks=slow),
        pytest.param(lambda i, j: op.less(i - j, const(W)), AHEAD > -W, "mask=bool,mask_axes=qk", marks=slow),
        pytest.param(
            lambda i, j: op.logical_and(op.less(i + j, const(S)), op.less_equal(j, i)),
            (AHEAD <= 0) & (np.arange(S) + np.arange(S)[:, None] < S),
            "causal=top_left,mask=bool,mask_axes=qk",
            marks=slow,
        ),
    ],
)
def test_a_band_of_positions_is_a_window(mask, visible, keys):
    mod = dynamic(lambda q, k, v: eager(q, k, v, hiding(named(mask(*positions(q))))))
    assert keys_of(mod) == keys
    assert_computes(mod, operands(), attend(*operands(), visible, scale=1)[0])


def capped(scores):
    return op.tanh(scores * half(0.25) / half(2)) * half(2)


@pytest.mark.parametrize(
    ("before", "dtype", "fill", "keys", "is_window"),
    [
        (lambda s: op.astype(s, "float32"), "float32", FLOAT_LOWEST, S, True),
        (lambda s: op.astype(s, "float32"), "float32", FLOAT_LOWEST, 4, False),  # a row has no key in the band
        (lambda s: op.astype(s, "float32"), "float32", -1e9, S, True),  # the scores were float16
        (lambda s: op.astype(s, "float32"), "float32", -1e5, S, False),
        (lambda s: s, "float16", HALF_LOWEST, S, False),
        (capped, "float16", -1e4, S, True),
        (capped, "float16", -20, S, False),
    ],
)
def test_a_finite_fill_is_a_window_only_if_no_score_can_outweigh_it(before, dtype, fill, keys, is_window):
    addend = const(np.where(band(S, keys, "top_left", W), 0, fill), dtype)
    found = keys_of(model(lambda q, k, v: eager(q, k, v, lambda s: before(s) + addend), *operands(S, keys)))
    assert ("window" in found, "mask" in found) == (is_window, not is_window)


def test_a_capped_attention_with_a_finite_band_of_positions():
    def body(q, k, v):
        i, j = positions(q)
        visible = op.logical_and(op.greater(j, i - const(W)), op.less_equal(j, i))
        return eager(q, k, v, lambda s: capped(s) + op.where(visible, half(0), half(HALF_LOWEST)))

    mod = dynamic(body)
    assert keys_of(mod) == f"causal=top_left,window={W},soft_cap=2"
    assert_computes(mod, operands(), attend(*operands(), causal="top_left", window=W, soft_cap=2, scale=0.25)[0])


def test_a_finite_band_of_no_width_stays_a_mask():
    """Every score gets the fill, so a query attends to its future too."""

    def body(q, k, v):
        (i, _), (_, j) = positions(q), positions(k)
        visible = op.logical_and(op.greater(j, i), op.less_equal(j, i))
        return eager(q, k, v, lambda s: capped(s) + op.where(visible, half(0), half(-256)))

    assert keys_of(model(body, *operands(4, S))).startswith("soft_cap=2,mask=float16")


@slow
def test_a_factor_of_either_sign_after_tanh_is_a_cap():
    mod = model(lambda q, k, v: eager(q, k, v, lambda s: op.tanh(s) * half(-3)), *operands())
    assert keys_of(mod) == "soft_cap=3"
    assert_computes(mod, operands(), attend(*operands(), soft_cap=3, scale=-3)[0])


@pytest.mark.parametrize(("corner", "causal"), [("TopLeft", "top_left"), ("BottomRight", "bottom_right")])
def test_the_window_of_relaxs_operator(corner, causal):
    arrays = operands(4, S)
    by_token = [np.ascontiguousarray(each.swapaxes(1, 2)) for each in arrays]
    mod = model(lambda q, k, v: nn.attention(q, k, v, causal_mask=corner, window_size=W), *by_token)
    assert keys_of(mod) == f"causal={causal},window={W}"
    assert_computes(mod, by_token, attend(*arrays, causal=causal, window=W)[0].swapaxes(1, 2))


def test_a_padding_mask_that_is_broadcast_and_then_inverted_stays_one_row():
    def body(q, k, v, tokens):
        length = q.ty.shape[2]
        hidden = named(half(1) - op.astype(op.broadcast_to(tokens, (B, 1, length, length)), "float16"))
        return eager(q, k, v, lambda s: s + op.where(op.astype(hidden, "bool"), half(HALF_LOWEST), hidden))

    mod, tokens = dynamic(body, (("s",), "int64")), np.int64(np.arange(S) < 5)
    assert keys_of(mod) == "mask=float16,mask_axes=k"
    assert_computes(mod, [*operands(), tokens], attend(*operands(), tokens > 0, scale=1)[0])
