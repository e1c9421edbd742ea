"""The softmax's edge cases, whole and with the keys split."""

import functools

import numpy as np
import pytest

import tcsched
from tcsched._runtime.check import check_kernel
from tcsched._runtime.emulated import emulate
from tcsched._workloads.samples import sample_inputs
from tests.kernels.attention.support import assert_close, attend, config, normal

QUERIES, KEYS, WIDTH = 20, 75, 16
SPEC = f"attention:b=1,heads=1,seq_q={QUERIES},seq_kv={KEYS},head_dim={WIDTH}"
each_split = pytest.mark.parametrize("split", [1, 3])


@functools.cache
def kernel_of(keys, split):
    return functools.partial(tcsched.build(SPEC + keys, "a100", config(32, 16, 2, 2, split)), device="emulator")


def operands():
    return [normal(1, 1, length, WIDTH, seed=seed) for seed, length in enumerate((QUERIES, KEYS, KEYS))]


@each_split
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("size", [30, 3001, 4096, 20011, 60000])
def test_the_greatest_of_huge_scores_wins_and_ties_share(size, sign, split):
    q, k, v = operands()
    q[...] = np.linspace(size, size / 2, QUERIES)[:, None]
    k[...] = sign * size * (0.8 - 0.1 * sign)
    k[0, 0, [7, 60]] = sign * size * 0.8
    expected = np.broadcast_to(v[0, 0, [7, 60]].astype(np.float64).mean(axis=0), q.shape)
    assert_close(kernel_of("", split)(q, k, v), expected, abs(v[0, 0, [7, 60]]).mean(axis=0))


@each_split
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_finfo_min_stays_finite_and_minus_infinity_does_not(dtype, split):
    q, k, v = operands()
    q[0, 0, :2] = 0
    mask = np.zeros((1, 1, QUERIES, KEYS), dtype)
    mask[0, 0, :2] = np.finfo(dtype).min
    mask[0, 0, 1, :40] = mask[0, 0, 2] = mask[0, 0, 3, :70] = -np.inf
    mask[0, 0, 4, :70], mask[0, 0, 5, 9] = np.finfo(dtype).min, np.finfo(dtype).max
    output = kernel_of(f",mask={dtype}", split)(q, k, v, mask)
    assert_close(output, *attend(q, k, v, mask))
    np.testing.assert_allclose(output[0, 0, 0], v[0, 0].astype(np.float64).mean(axis=0), atol=2e-4)
    np.testing.assert_array_equal(output[0, 0, [2, 5]], [np.zeros(WIDTH), v[0, 0, 9]])


def test_a_float32_mask_is_not_narrowed():
    q, k, v = operands()
    mask = (1000 + normal(1, 1, QUERIES, KEYS).astype("float32") / 8).astype("float32")
    output = kernel_of(",mask=float32", 1)(q, k, v, mask)
    assert_close(output, *attend(q, k, v, mask))
    with pytest.raises(AssertionError):
        assert_close(output, *attend(q, k, v, mask.astype("float16")))


@each_split
@pytest.mark.parametrize(("name", "value"), [("zero", 0.0), ("nan", np.nan)])
def test_a_row_with_no_keys(name, value, split):
    q, k, v = operands()
    mask = np.ones((1, 1, QUERIES, KEYS), bool)
    mask[0, 0, 3], mask[0, 0, 4, :-1] = False, False
    output = kernel_of(f",mask=bool,empty_rows={name}", split)(q, k, v, mask)
    assert_close(output, *attend(q, k, v, mask, empty=value))
    np.testing.assert_array_equal(output[0, 0, 3:5], [np.full(WIDTH, value), v[0, 0, -1]])


@each_split
@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_what_is_not_finite_spoils_only_the_rows_that_use_it(garbage, split):
    q, k, v = operands()
    mask = np.ones((1, 1, QUERIES, KEYS), bool)
    mask[0, 0, 1:, 33] = False
    expected, magnitude = attend(q, k, v, mask)
    q[0, 0, 0], q[0, 0, 9], k[0, 0, 33] = abs(q[0, 0, 0]), garbage, garbage
    expected[0, 0, [0, 9]] = np.nan
    assert_close(kernel_of(",mask=bool,empty_rows=zero", split)(q, k, v, mask), expected, magnitude)


def test_keys_that_no_causal_query_sees_are_not_read():
    q, k, v = operands()
    expected = attend(q, k, v, causal="top_left")
    k[0, 0, QUERIES:] = v[0, 0, QUERIES:] = np.nan
    assert_close(kernel_of(",causal=top_left", 1)(q, k, v), *expected)


def test_the_next_head_and_the_other_columns_of_a_projection_do_not_leak():
    spec = "attention:b=2,heads=2,seq_q=21,seq_kv=21,head_dim=24,layout=BSHD,pitch=160,offset=0x56x112"
    merged = np.full((2, 21, 160), np.nan, "float16")
    q, k, v = (normal(21, 24, seed=seed) for seed in range(3))
    merged[0, :, :24], merged[0, :, 56:80], merged[0, :, 112:136] = q, k, v
    output = tcsched.build(spec, "a100", config(32, 32, 2, 2, 1))(merged, merged, merged, device="emulator")
    assert_close(output[0, :, 0], *attend(q, k, v))


def test_a_causal_kernel_skips_masked_tiles():
    kernel = tcsched.build(
        "attention:b=1,heads=1,seq_q=256,seq_kv=256,head_dim=16,causal=1", "a100", config(32, 32, 2, 2, 1)
    )
    (run,) = emulate(kernel, sample_inputs(kernel.workload, exact=True)).runs
    assert run.counters.macs == (8 * 9 // 2) * 32 * 32 * 2 * 16


@pytest.mark.parametrize(("causal", "tiles"), [("top_left", 1 + 2 + 6 * 3), ("", 2 * 3 + 2 * 4 + 4 * 5)])
def test_a_window_skips_the_tiles_outside_it(causal, tiles):
    spec = f"attention:b=1,heads=1,seq_q=256,seq_kv=256,head_dim=16,causal={causal or 0},window=64"
    kernel = tcsched.build(spec, "a100", config(32, 32, 2, 2, 1))
    inputs = sample_inputs(kernel.workload, exact=False)
    emulation = emulate(kernel, inputs)
    assert_close(emulation.output, *attend(*inputs, causal=causal, window=64))
    assert emulation.runs[0].counters.macs == tiles * 32 * 32 * 2 * 16


@pytest.mark.parametrize("cap", [50, 1e6])
def test_a_soft_cap_is_accurate_for_small_and_for_huge_scores(cap):
    q, k, v = operands()
    q[0, 0, 0], q[0, 0, 1] = 0, 4 * q[0, 0, 1]
    q[0, 0, 2, 0] = np.inf  # the cap makes its scores finite
    assert_close(kernel_of(f",soft_cap={cap}", 1)(q, k, v), *attend(q, k, v, soft_cap=cap))


@pytest.mark.parametrize(
    "width", [pytest.param(w, marks=[pytest.mark.full] * (w not in (32, 80))) for w in range(8, 257, 8)]
)
def test_no_head_size_has_bank_conflicts(width):
    kernel = tcsched.build(
        f"attention:b=1,heads=1,seq_q=32,seq_kv=64,head_dim={width}", "a100", config(32, 32, 2, 2, 1)
    )
    (run,) = emulate(kernel, sample_inputs(kernel.workload, exact=True)).runs
    assert run.counters.shared_wavefronts > 0 == run.counters.bank_conflicts


@pytest.mark.parametrize(
    "keys",
    [
        "b=40,heads=64,seq_q=8192,seq_kv=512,head_dim=128,mask=bool",  # offsets beyond 2³¹
        "b=2,heads=32,kv_heads=8,seq_q=1,seq_kv=30000,head_dim=64,causal=bottom_right,dynamic=seq_kv",
    ],
)
@pytest.mark.full
def test_a_large_workload_is_checked_by_sample(keys):
    check = check_kernel(tcsched.build(f"attention:{keys}"), macs=2**22)
    assert (check.failure, check.sampled) == (None, True)


@pytest.mark.full
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("keys", ["causal=1", "mask=float32", "mask=bool,mask_axes=bqk,dynamic=b+seq_q+seq_kv"])
def test_the_default_config_does_not_spill(keys, width):
    kernel = tcsched.build(f"attention:b=8,heads=12,seq_q=1500,seq_kv=1500,head_dim={width},{keys}", "h100")
    assert (kernel.resources.stack_bytes, kernel.resources.spill_bytes) == (0, 0)


@pytest.mark.parametrize(("axes", "keys", "split"), [("bhqk", KEYS, 1), ("k", 64, 3)])
def test_a_fill_replaces_the_score(axes, keys, split):
    spec = f"attention:b=1,heads=1,seq_q={QUERIES},seq_kv={keys},head_dim={WIDTH},mask=float32,mask_axes={axes}"
    kernel = tcsched.build(f"{spec},masked_fill=1", "a100", config(32, 16, 2, 2, split))
    assert check_kernel(kernel).failure is None
    q, k, v, mask, filled = sample_inputs(kernel.workload, exact=False)
    filled[..., 5] = True
    expected = attend(q, k, v, mask, filled)
    k[0, 0, 5] = np.nan
    assert_close(kernel(q, k, v, mask, filled, device="emulator"), *expected)


@each_split
def test_nan_rows_become_zero_unless_a_value_is_nan(split):
    q, k, v = operands()
    mask = np.zeros((1, 1, QUERIES, KEYS), "float32")
    expected, magnitude = attend(q, k, v)
    mask[0, 0, 1, 3], mask[0, 0, 2, 70], mask[0, 0, 3, 3], mask[0, 0, 4, 70] = np.nan, np.nan, np.inf, np.inf
    mask[0, 0, 5], v[0, 0, 40, 7] = -np.inf, np.nan
    expected[0, 0, 1:6] = 0
    expected[..., 7] = np.nan
    assert_close(kernel_of(",mask=float32,nan_rows=zero", split)(q, k, v, mask), expected, magnitude)
