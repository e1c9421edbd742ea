"""Calls that differ only in their batch or length share a few kernels."""

import numpy as np
import pytest

import tcsched
from tcsched._tools.operators import dispatch, kernels
from tests.search.log.records import config, record, write
from tests.tools.operators.support import conv_nchw, integers, matmul


@pytest.fixture
def built(monkeypatch):
    """The kernels that calls ask for, whether or not the cache on disk has them."""
    found, build = [], kernels.build_kernel
    monkeypatch.setattr(kernels, "build_kernel", lambda *args: found.append(build(*args)) or found[-1])
    for clear in (dispatch.PLANS.clear, kernels._layer.cache_clear, kernels._sizes_compiled_in.cache_clear):
        clear()
    return found


def test_dense_serves_every_length_with_a_few_kernels_and_a_bounded_number_of_plans(built, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_PLANS", 10)
    w = integers(16, 32)
    for rows in (*range(1, 40), 300, 7):
        x = integers(rows, 32)
        np.testing.assert_array_equal(tcsched.dense(x, w, device="emulator"), matmul(x, w))
    assert len(built) <= 2 and len(dispatch.PLANS) == 10


def test_a_tuned_record_of_the_exact_shape_is_used_after_other_lengths(built, tmp_path):
    log, w = write(tmp_path / "log", record(config(128), workload="dense:m=24,n=16,k=32")), integers(16, 32)
    for rows in (23, 24, 25):
        tcsched.dense(integers(rows, 32), w, log=log, device="emulator")
    assert [(each.workload.m, each.origin) for each in built] == [(23, "estimated"), (24, "measured")]
    assert built[1].config == config(128)


def test_a_registered_implementation_sees_each_calls_own_shape(built):
    with tcsched.strategy.register("dense", "for_24", config=config(128), condition=lambda each, _: each.m == 24):
        for rows in (23, 24, 25):
            tcsched.dense(integers(rows, 32), integers(16, 32), device="emulator")
    assert [each.config == config(128) for each in built] == [False, True]


@pytest.mark.parametrize("is_a_view", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_decoding_with_a_growing_cache_takes_a_few_kernels(built, is_a_view):
    generator = np.random.default_rng(0)
    query, keys, values = (generator.standard_normal((2, 2, n, 16)).astype("float16") for n in (1, 80, 80))
    for length in range(2, 80, 3):
        caches = [np.where(np.arange(80)[:, None] < length, each, np.nan) for each in (keys, values)]
        k, v = (each[:, :, :length] if is_a_view else each[:, :, :length].copy() for each in caches)
        weights = np.exp(matmul(query, k) / 4)
        wanted = weights / weights.sum(-1, keepdims=True) @ v
        np.testing.assert_allclose(tcsched.attention(query, k, v, device="emulator"), wanted, atol=3e-3)
    assert len(built) <= 3


def test_a_spec_whose_length_no_shape_gives_is_refused():
    with pytest.raises(tcsched.TcschedError, match="no tensor's shape gives seq_kv"):
        tcsched.build("attention:b=1,heads=2,seq_q=1,seq_kv=8,head_dim=16,pitch=0x256x256,dynamic=seq_kv")


@pytest.mark.slow
def test_batch_matmul_stops_compiling_when_its_columns_and_its_sum_keep_changing(built):
    for length in range(1, 50):
        x, w = integers(2, length, length), integers(2, length, length, seed=1)
        np.testing.assert_array_equal(tcsched.batch_matmul(x, w, device="emulator"), matmul(x, w))
    assert len(built) <= 4 + 3


@pytest.mark.slow
def test_conv2d_stops_compiling_for_new_batches_and_images(built):
    w = integers(8, 8, 3, 3)
    for batch, side in [*((batch, 4) for batch in range(1, 9)), *((2, side) for side in range(1, 14))]:
        x = integers(batch, 8, side, side + 1)
        np.testing.assert_array_equal(tcsched.conv2d(x, w, pad=1, layout="NCHW", device="emulator"), conv_nchw(x, w))
    assert len(built) <= 4 + 3
