"""Gathers, scatters, scans and sorts, against NumPy."""

import numpy as np
import pytest
import torch
from tvm import relax

from tests.compiler.fallback.support import assert_all_equal, compiled, run, schedules
from tests.compiler.passes.models import const, named, op, reals

RANDOM = np.random.default_rng(0)


def whole(low, high, *shape, dtype="float32"):
    return RANDOM.integers(low, high, shape).astype(dtype)


def test_a_negative_index_counts_from_the_end(tmp_path):
    x, at = reals(5, 16), np.array([0, -1, -5, 4, 2, -2, 1, -4])
    spread = np.repeat(at[:, None], 16, 1)

    def body(x, at, spread):
        return relax.Tuple(
            [op.take(x, at, 0), op.gather_elements(x, spread, 0), op.gather_nd(x, op.reshape(at, (8, 1)))]
        )

    assert_all_equal(run(compiled(tmp_path, body, x, at, spread), x, at, spread), [x[at]] * 3)


@pytest.mark.parametrize("count", [7, 300])
def test_scatters_apply_repeated_indices_in_order(tmp_path, count):
    x, updates, at = whole(-9, 9, 3, 20), whole(-9, 9, 2, count), whole(-20, 20, 2, count, dtype="int64")

    def body(x, updates, at):
        line = named(op.strided_slice(at, [0], [0], [1]))
        return relax.Tuple(
            [
                *(op.scatter_elements(x, at, updates, 1, kind) for kind in ("update", "add", "max")),
                op.scatter_nd(
                    op.permute_dims(op.strided_slice(x, [0], [0], [2])), op.permute_dims(line), op.permute_dims(updates)
                ),
                op.index_put(x, [const([[2], [-3]], "int64"), at], updates, accumulate=True),
            ]
        )

    wanted = [x.copy(), x.copy(), x.copy(), x[:2].T.copy(), x.copy()]
    for (row, number), column in np.ndenumerate(at):
        wanted[0][row, column] = updates[row, number]
        wanted[1][row, column] += updates[row, number]
        wanted[2][row, column] = max(wanted[2][row, column], updates[row, number])
        if row == 0:
            wanted[3][column] = updates[:, number]
        wanted[4][(2, 0)[row], column] += updates[row, number]
    library = compiled(tmp_path, body, x, updates, at)
    assert "plain" not in schedules(library)
    assert_all_equal(run(library, x, updates, at), wanted)


def test_sorts_are_stable_and_put_nan_last(tmp_path):
    def body(x, y):
        top = named(op.topk(x, 5, -1, "both", True, "int64"))
        return relax.Tuple([op.argsort(x, -1), op.sort(y, 0), op.argsort(y, 0, True), top[0], top[1]])

    library = compiled(tmp_path, body, ((2, "n"), "float32"), ((70, 3), "float16"), bounds={"n": (1, 1500)})
    y = whole(-9, 9, 70, 3, dtype="float16")
    for length in (9, 1301):
        x = whole(-99, 99, 2, length)
        x[0, 3], x[1, 7], x[1, 2] = np.nan, np.inf, -np.inf
        falling = np.argsort(np.nan_to_num(-x, nan=-np.inf), -1, kind="stable")[:, :5]
        wanted = [np.argsort(x, -1, kind="stable"), np.sort(y, 0), np.argsort(-y, 0, kind="stable")]
        assert_all_equal(run(library, x, y), [*wanted, np.take_along_axis(x, falling, -1), falling])


def test_long_scans_and_searches(tmp_path):
    x, steps = whole(-3, 4, 2, 2500), np.array([-2, 0, 0, 1, 3], np.float32)

    def body(x, steps):
        scans = [op.cumsum(x, 1), op.cumsum(x, None, "int64", exclusive=True), op.cumprod(x, 0)]
        return relax.Tuple([*scans, op.bucketize(x, steps), op.bucketize(x, steps, right=True)])

    scans = [x.cumsum(1), x.cumsum() - x.ravel(), x.cumprod(0)]
    searches = [np.searchsorted(steps, x, side) for side in ("left", "right")]
    assert_all_equal(run(compiled(tmp_path, body, x, steps), x, steps), scans + searches)


def test_medians_and_a_pixel_shuffle(tmp_path):
    x = reals(8, 3, 6, dtype="float32")
    x[1, 1, 4] = np.nan

    def body(x):
        along, clean = named(op.median(x, 2)), op.strided_slice(x, [0], [2], [8])
        return relax.Tuple([along[0], along[1], op.median(clean), op.nn.pixel_shuffle(x, 2)])

    given = torch.from_numpy(x)
    wanted = [*given.median(2), given[2:].median(), torch.pixel_shuffle(given, 2)]
    assert_all_equal(run(compiled(tmp_path, body, x), x), wanted)


def test_a_sample_is_where_the_running_total_passes_the_uniform_number(tmp_path):
    chances = np.array([[0, 0.25, 0, 0.5, 0.125], [1, 0, 0, 0, 0]], np.float32)
    uniform, rows = np.array([[0, 0.25, 0.8, 0.9, 0.9]], np.float32).T, np.array([[0, 0, 0, 0, 1]]).T
    arrays = [np.ascontiguousarray(each) for each in (chances, uniform, rows)]
    (found,) = run(compiled(tmp_path, op.multinomial_from_uniform, *arrays), *arrays)
    assert found.ravel().tolist() == [1, 3, 4, 4, 0]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.full)])
def test_three_last_elements_are_not_loaded_as_four(tmp_path, dtype):
    def body(x, y, z):
        pooled = op.nn.max_pool1d(op.reshape(z, (1, 1, 31)), 3, 4)
        return relax.Tuple([op.matmul(x, y), op.negative(y), pooled, op.negative(z)])

    x, y, z = (whole(-4, 4, *shape, dtype=dtype) for shape in ((9, 15), (15, 1), (31,)))
    pooled = np.append(z, -9).reshape(1, 1, 8, 4)[..., :3].max(-1)
    assert_all_equal(run(compiled(tmp_path, body, x, y, z), x, y, z), [x @ y, -y, pooled, -z])
