"""Finding attention however it is spelt. The references are float64 NumPy, written apart from the graphs."""

import numpy as np
import pytest

import tcsched
from tcsched._compiler.partition.sites import find_sites
from tcsched._compiler.passes import prepare
from tcsched._cuda.gpus import GPUS
from tcsched._tools.targets import suites_for, workloads_of
from tests.compiler.passes.models import (
    const,
    fused,
    in_emulator,
    model,
    named,
    nn,
    op,
    operators,
    reals,
    workloads,
)

B, H, S, D = 2, 4, 6, 8
SHAPE = f"attention:b={B},heads={H},seq_q={S},seq_kv={S},head_dim={D}"
Q, K, V = (reals(B, H, S, D, seed=seed) for seed in range(3))
TRIANGLE = np.tri(S, dtype=bool)
PADDING = (np.arange(S) < np.array([[4], [6]]))[:, None, None]
HALF_LOWEST = float(np.finfo(np.float16).min)


def attention(q=Q, k=K, v=V, mask=True, scale=D**-0.5):
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) * scale
    scores = np.where(mask, scores, -np.inf) if np.asarray(mask).dtype == bool else scores + mask
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v


def half(value):
    return const(value, "float16")


def transposed(x):
    rank = named(x).ty.ndim
    return op.permute_dims(x, [*range(rank - 2), rank - 1, rank - 2])


def eager(q, k, v, between=lambda scores: scores * half(0.25)):
    probabilities = nn.softmax(op.astype(between(named(op.matmul(q, transposed(k)))), "float32"))
    return op.matmul(op.astype(probabilities, "float16"), v)


def assert_computes(mod, arrays, right):
    np.testing.assert_allclose(in_emulator(mod, *arrays)[0], right, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(
    ("between", "keys", "mask"),
    [
        (lambda s: s / half(4), "", True),
        (lambda s: s * half(0.25) + half(np.zeros((S, S))), "", True),
        (lambda s: op.where(const(TRIANGLE), half(0.25) * s, half(-np.inf)), ",causal=top_left", TRIANGLE),
        (lambda s: op.where(const(~TRIANGLE), half(HALF_LOWEST), s * half(0.25)), ",causal=top_left", TRIANGLE),
        (lambda s: half(np.where(TRIANGLE, 0, HALF_LOWEST)) + s * half(0.25), ",causal=top_left", TRIANGLE),
        (lambda s: op.where(const(TRIANGLE.T), s * half(0.25), half(-np.inf)), ",mask=bool,mask_axes=qk", TRIANGLE.T),
        (lambda s: s * half(0.25) + half(-1.0 * ~TRIANGLE), ",mask=float16,mask_axes=qk", -1.0 * ~TRIANGLE),
        (lambda s: (s - half(Q[0, :, :1, :S])) * half(0.25), ",mask=float32,mask_axes=hk", Q[0, :, :1, :S] / -4),
    ],
)
def test_scales_and_constant_masks(between, keys, mask):
    mod = model(lambda q, k, v: eager(q, k, v, between), Q, K, V)
    assert workloads(mod) == [f"{SHAPE},scale=0.25{keys},empty_rows=nan"]
    assert_computes(mod, [Q, K, V], attention(mask=mask, scale=0.25))


@pytest.mark.parametrize("is_added", [False, True])
def test_a_triangle_of_the_lowest_float16_stays_a_mask_where_a_score_can_outweigh_it(is_added):
    """The first query's only key has a score of −80,000, so the query attends to its future."""

    def body(q, k, v):
        scores = op.matmul(q, transposed(k), out_dtype="float32")
        if is_added:
            scores = scores + op.astype(half(np.where(TRIANGLE, 0, HALF_LOWEST)), "float32")
        else:
            scores = op.astype(op.where(const(TRIANGLE), op.astype(scores, "float16"), half(HALF_LOWEST)), "float32")
        return op.matmul(op.astype(nn.softmax(scores), "float16"), v)

    q, k = np.zeros_like(Q), np.zeros_like(K)
    q[:, :, 0], k[:, :, 0] = 100, -100
    mod, right = model(body, q, k, V), attention(q, k, mask=TRIANGLE)
    right[:, :, 0] = V[:, :, 1:].astype(np.float64).mean(2)
    assert "causal" not in workloads(mod)[0]
    assert_computes(mod, [q, k, V], right)


def test_a_causal_mask_and_a_padding_mask_stay_apart():
    def body(q, k, v, padding):
        both = op.broadcast_to(op.logical_and(const(TRIANGLE), padding), (B, 1, S, S))
        return eager(q, k, v, lambda s: s + op.where(both, half(0), half(-np.inf)))

    mod = model(body, Q, K, V, PADDING)
    assert workloads(mod) == [f"{SHAPE},scale=1.0,causal=top_left,mask=bool,mask_axes=bk,empty_rows=nan"]
    assert_computes(mod, [Q, K, V, PADDING], attention(mask=TRIANGLE & PADDING, scale=1))


@pytest.mark.parametrize(
    ("shift", "least", "keys"),
    [
        (0, 0, "causal=top_left,mask=bool,mask_axes=k"),
        (0, 1, "causal=top_left,mask=bool,mask_axes=qk"),
        (1, 0, "mask=bool"),
    ],
)
def test_masks_made_from_positions(shift, least, keys):
    def body(q, k, v, padding):
        length = q.ty.shape[2]
        positions = named(op.arange(0, length, 1, "int64"))
        rows = named(op.reshape(positions + const(shift), (1, 1, length, 1)))
        causal = op.less_equal(op.reshape(const(0) + positions, (1, 1, 1, length)), rows)
        visible = op.logical_and(op.logical_and(op.greater_equal(rows, const(least)), causal), padding)
        return eager(q, k, v, lambda s: op.where(visible, s, half(-np.inf)))

    mod = model(body, *[((B, H, "s", D), "float16")] * 3, (("s",), "bool"))
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"s": 8})  # so that it needs one small kernel
    assert f"scale=1.0,{keys}," in workloads(mod)[0]
    padding, rows = np.arange(S) != 3, np.arange(S)[:, None] + shift
    assert_computes(
        mod, [Q, K, V, padding], attention(mask=(np.arange(S) <= rows) & (rows >= least) & padding, scale=1)
    )


def test_what_sm_75_declines_is_no_target_to_tune_or_pack():
    found = workloads_of(model(eager, Q, K, V), GPUS["t4"])
    assert [workload.op for workload, _ in found] == ["batch_matmul"] * 2
    assert set(suites_for(GPUS["a100"])) - set(suites_for(GPUS["t4"])) == {
        "attention",
        "bert-base",
        "bert-base-batch32",
    }


def test_a_row_that_a_finite_fill_hides_whole_gets_the_mean_of_the_values():
    hidden = np.arange(S)[:, None] == np.array([2] * S)
    mod = model(lambda q, k, v, m: eager(q, k, v, lambda s: op.where(m, half(-1e4), s)), Q, K, V, hidden)
    right = attention(scale=1)
    right[:, :, 2] = V.astype(np.float64).mean(2)
    assert workloads(mod)[0].startswith("attention")
    assert_computes(mod, [Q, K, V, hidden], right)


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_row_with_no_keys_is_what_the_model_makes_of_it(zeroes):
    visible = TRIANGLE & (np.arange(S) > 0)

    def body(q, k, v, mask):
        weights = named(nn.softmax(op.where(mask, op.matmul(q, transposed(k)), half(-np.inf))))
        return op.matmul(op.where(op.isnan(weights), half(0), weights) if zeroes else weights, v)

    mod, right = model(body, Q, K, V, visible), attention(mask=visible, scale=1)
    assert ("empty_rows=nan" in workloads(mod)[0]) != zeroes
    assert_computes(mod, [Q, K, V, visible], np.nan_to_num(right) if zeroes else right)


def heads_of(x, heads, batch=B, length=S):
    return op.permute_dims(op.reshape(x, (batch, length, heads, D)), [0, 2, 1, 3])


def numpy_heads(x):
    return x.reshape(*x.shape[:2], -1, D).swapaxes(1, 2)


@pytest.mark.parametrize("as_bmm", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kv_heads", [H, 2, 1])
def test_a_layer_is_one_gemm_and_one_attention_with_nothing_between(kv_heads, as_bmm):
    x = reals(B, S, 16)
    weights = [reals(16, heads * D, seed=seed) / 4 for seed, heads in enumerate((H, kv_heads, kv_heads))]
    bias = reals(H * D)

    def body(x):
        q, k, v = (op.matmul(x, const(weight)) for weight in weights)
        q = heads_of((q + const(bias)) * half(0.25), H)
        k, v = (op.repeat(heads_of(each, kv_heads), H // kv_heads, 1) for each in (k, v))
        if as_bmm:
            q, k, v = (op.reshape(each, (B * H, S, D)) for each in (q, k, v))
        out = op.reshape(eager(q, k, v, lambda s: s), (B, H, S, D))
        return op.reshape(op.permute_dims(out, [0, 2, 1, 3]), (B, S, H * D))

    mod = model(body, x)
    assert operators(fused(mod)) == ["call_dps_packed"] * 2
    q, k, v = (x.astype(np.float64) @ weight for weight in weights)
    q, k, v = (numpy_heads(each).astype(np.float16) for each in (q + bias, k, v))
    right = attention(q, *(each.repeat(H // kv_heads, 1) for each in (k, v)), scale=0.25)
    assert_computes(mod, [x], right.swapaxes(1, 2).reshape(B, S, -1))


def test_operands_that_no_layout_describes_are_copied_first():
    packed = reals(S, B, H, 3 * D)

    def body(x):
        parts = named(op.split(op.permute_dims(x, [1, 2, 0, 3]), 3, -1))
        return eager(parts[0], parts[1], parts[2])

    mod = model(body, packed)
    assert operators(fused(mod)) == ["permute_dims", "call_dps_packed"]
    assert_computes(mod, [packed], attention(*np.split(packed.transpose(1, 2, 0, 3), 3, -1), scale=0.25))


def test_keys_and_values_that_the_batch_and_heads_share():
    k, v = K[0, 0], V[:1]
    mod = model(eager, Q, k, v)
    assert "broadcast=" in workloads(mod)[0]
    assert_computes(mod, [Q, k, v], attention(Q, k, v, scale=0.25))


def kept_probabilities(q, k, v):
    weights = named(nn.softmax(op.matmul(q, transposed(k))))
    return op.matmul(weights, v), weights


@pytest.mark.parametrize(
    ("body", "gpu", "width", "reason"),
    [
        (eager, "t4", D, "sm_75"),
        (eager, "a100", 264, "up to 256"),
        (lambda q, k, v: eager(q, k, v, lambda s: op.tanh(s + half(np.eye(S)))), "a100", D, "pass through tanh"),
        (
            lambda q, k, v: eager(q, k, v, lambda s: op.where(const(TRIANGLE), s, half(-3 * np.eye(S)))),
            "a100",
            D,
            "through where",
        ),
        (kept_probabilities, "a100", D, "also uses its scores or probabilities"),
        (lambda q, k, v: eager(q, k, v, lambda s: op.astype(s, "float64")), "a100", D, "scores are float64"),
    ],
)
def test_what_is_declined_stays_as_two_matmuls_with_the_reason(body, gpu, width, reason):
    _, (declined, *matmuls) = find_sites(prepare(model(body, *[((B, H, S, width), "float16")] * 3)), GPUS[gpu])
    assert (declined.operator, declined.macs) == ("attention", 0)
    assert reason in declined.declined
    assert [(site.operator, site.declined) for site in matmuls] == [("matmul", None)] * 2


def test_float32_attention_is_narrowed_only_when_asked(tmp_path):
    def body(q, k, v):
        return op.matmul(nn.softmax(op.matmul(q * const(0.25, "float32"), transposed(k))), v)

    arrays = [each.astype(np.float32) for each in (Q, K, V)]
    for cast, share, tolerance in [(None, 0, 1e-5), ("float16", 1, 4e-3)]:
        compiled = tcsched.compile(model(body, *arrays), "a100", tmp_path / f"{cast}.so", cast=cast)
        assert compiled.report["tensor_core_share"] == share
        (found,) = compiled(dict(zip("xyz", arrays, strict=True)), device="emulator").values()
        np.testing.assert_allclose(found, attention(scale=0.25), atol=tolerance)


@pytest.mark.slow
def test_one_library_takes_any_batch_and_lengths(tmp_path):
    def body(q, merged):
        batch, queries, keys = q.ty.shape[0], q.ty.shape[1], merged.ty.shape[1]
        parts = named(op.split(merged, 2, 2))
        k, v = (heads_of(parts[index], H, batch, keys) for index in range(2))
        last_seen = op.expand_dims(op.arange(keys - queries, keys, 1, "int64"), 1)
        visible = op.less_equal(op.arange(0, keys, 1, "int64"), last_seen)
        return eager(heads_of(q, H, batch, queries), k, v, lambda s: op.where(visible, s * half(0.25), half(-np.inf)))

    mod = model(body, (("b", "q", H * D), "float16"), (("b", "k", 2 * H * D), "float16"))
    compiled = tcsched.compile(mod, "a100", tmp_path / "dynamic.so")
    assert all("causal=bottom_right,empty_rows" in op["workload"] for op in compiled.report["ops"])
    for batch, queries, keys in [(1, 1, 1), (3, 5, 77), (1, 70, 70)]:
        q, merged = reals(batch, queries, H * D), reals(batch, keys, 2 * H * D)
        (found,) = compiled({"x": q, "y": merged}, device="emulator").values()
        operands = map(numpy_heads, (q, *np.split(merged, 2, 2)))
        right = attention(*operands, mask=np.tri(queries, keys, keys - queries, bool), scale=0.25)
        np.testing.assert_allclose(found, right, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(("dtype", "share"), [("float16", 1), pytest.param("float32", 0, marks=pytest.mark.slow)])
def test_a_layout_holds_at_every_length_of_a_dynamic_slice(tmp_path, dtype, share):
    def body(x):
        length = x.ty.shape[1]
        last = op.strided_slice(x, [1], [length - length % 8], [length], assume_inbound=True)
        heads = named(op.permute_dims(last, [0, 2, 1, 3]))
        return op.matmul(nn.softmax(op.matmul(heads, transposed(heads))), heads)

    compiled = tcsched.compile(model(body, ((1, "n", 2, D), dtype)), "a100", tmp_path / "model.so")
    assert compiled.report["tensor_core_share"] == share
    for length in (1, 10, 23):
        x = reals(1, length, 2, D, dtype=dtype)
        heads = x[:, length - length % 8 :].swapaxes(1, 2)
        (found,) = compiled({"x": x}, device="emulator").values()
        np.testing.assert_allclose(found, attention(heads, heads, heads, scale=1), atol=4e-3)


def test_columns_that_start_off_a_vector_are_copied_and_not_declined():
    wide = reals(B, S, H * D + 4)

    def body(x, k, v):
        return eager(heads_of(op.strided_slice(x, [2], [4], [H * D + 4]), H), k, v)

    mod = model(body, wide, K, V)
    assert [spec.partition(":")[0] for spec in workloads(mod)] == ["attention"]
    assert_computes(mod, [wide, K, V], attention(numpy_heads(wide[..., 4:]), scale=0.25))


@pytest.mark.slow
def test_a_masked_attention_that_may_have_no_keys_gives_zeros(tmp_path):
    def body(q, k, mask):
        length = k.ty.shape[2]
        keys = named(op.strided_slice(k, [2], [1], [length], assume_inbound=True))
        return eager(q, keys, keys, lambda s: s + mask)

    mod, mask = model(body, Q, ((B, H, "n", D), "float16"), ((S, 1), "float16")), reals(S, 1)
    compiled = tcsched.compile(mod, "a100", tmp_path / "model.so")
    assert "may have no keys" in compiled.report["ops"][0]["reason"]
    (found,) = compiled({"x": Q, "y": K[:, :, :1].copy(), "z": mask}, device="emulator").values()
    np.testing.assert_array_equal(found, np.zeros_like(Q))
