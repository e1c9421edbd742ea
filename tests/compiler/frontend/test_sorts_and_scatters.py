"""Imported sorts, top-k, scatters, searches and Unique, at lengths that take several passes."""

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import CheckFailed
from tests.compiler.frontend.onnx_support import check, compiled
from tests.compiler.frontend.support import Net


def draw(*shape, seed=0, limit=20, dtype="float32"):
    """Few distinct values, so that there are many ties."""
    return np.random.default_rng([seed, *shape]).integers(-limit, limit, shape).astype(dtype)


def with_specials(x):
    flat = x.reshape(-1)
    flat[3::17], flat[5::29], flat[7::31], flat[1::13] = np.nan, np.inf, -np.inf, -0.0
    return x


@pytest.fixture
def pytorch():
    return pytest.importorskip("tests.compiler.frontend.torch_support")


def test_a_k_outside_the_axis_is_an_error_and_the_model_stays_usable(tmp_path):
    net = Net()
    x, k = net.input("x", draw(5)), net.input("k", np.array([5]))
    run = compiled(net.model(*net.op("TopK", x, k, outputs=2)), tmp_path)
    for count in (6, -1, 2**50):
        with pytest.raises(CheckFailed, match="k that is negative or above the length of its axis"):
            run({**net.feeds, "k": np.array([count])})
    np.testing.assert_array_equal(run(net.feeds)[0], np.sort(draw(5))[::-1])


@pytest.mark.slow
def test_onnx_top_k_keeps_ties_in_order_for_a_k_that_is_fixed_or_an_input(tmp_path):
    net = Net()
    x, k = net.input("x", draw(2, 300)), net.input("k", np.array([40]))
    outputs = [
        *net.op("TopK", x, k, outputs=2),
        *net.op("TopK", x, np.array([5]), outputs=2, largest=0),
        *net.op("TopK", x, np.array([1]), outputs=2),
    ]
    check(tmp_path, net, *outputs, others=[{**net.feeds, "k": np.array([each])} for each in (1, 300)], tolerance=0)


@pytest.mark.slow
def test_onnx_unique_of_elements_and_of_slices(tmp_path):
    def feeds(length, width):
        return {"x": draw(length, limit=60, dtype="int64") * (2**55 + 1), "y": draw(width, length, limit=1)}

    net = Net()
    x, y = (net.input(*pair, shape) for pair, shape in zip(feeds(700, 4).items(), (["n"], ["w", "n"]), strict=True))
    outputs = [
        *net.op("Unique", x, outputs=4),
        *net.op("Unique", x, outputs=4, sorted=0),
        *net.op("Unique", y, outputs=4, axis=1),
    ]
    shapes = {"x": "n", "y": "wxn"}
    check(tmp_path, net, *outputs, others=[feeds(1, 2), feeds(33, 1), feeds(150, 9)], shapes=shapes, tolerance=0)


@pytest.mark.slow
def test_onnx_scatters_apply_each_reduction_in_order(tmp_path):
    net, random = Net(), np.random.default_rng(0)
    x = net.input("x", draw(7, 3, 2))
    # Sums of these depend on their order.
    updates = net.input("updates", (random.normal(size=(200, 3, 2)) * 10.0 ** draw(200, 3, 2, limit=3)).astype("f"))
    factors = net.input("factors", 2 ** draw(200, 3, 2, limit=2) * np.float32(1.5))
    each, rows = net.input("each", draw(200, 3, 2, limit=7, dtype="int32")), draw(200, 1, limit=7, dtype="int64")
    rows = net.input("rows", rows)
    outputs = [
        net.op(operator, x, indices, factors if reduction == "mul" else updates, reduction=reduction)
        for operator, indices in (("ScatterElements", each), ("ScatterND", rows))
        for reduction in ("none", "add", "mul", "max", "min")
    ]
    wanted = []
    for places in (net.feeds["each"], np.broadcast_to(net.feeds["rows"][..., None], (200, 3, 2))):
        for function in (lambda _, new: new, np.add, np.multiply, np.maximum, np.minimum):
            wanted.append(result := net.feeds["x"].copy())
            for at, new in np.ndenumerate(net.feeds["factors" if function is np.multiply else "updates"]):
                place = (places[at], *at[1:])
                result[place] = function(result[place], new)
    library = tcsched.compile(net.model(*outputs), "a100", tmp_path / "model.so")
    np.testing.assert_equal(list(library(net.feeds, device="emulator").values()), wanted)


def test_a_scatter_at_constant_indices_is_one_launch(tmp_path):
    net = Net()
    x, updates = net.input("x", draw(20, 30, 2)), net.input("updates", draw(300, 2, seed=1))
    places = np.stack([draw(300, limit=20, dtype="int64"), draw(300, limit=30, seed=2, dtype="int64")], 1)
    library = tcsched.compile(net.model(net.op("ScatterND", x, places, updates)), "a100", tmp_path / "model.so")
    wanted = net.feeds["x"].copy()
    for place, row in zip(places, net.feeds["updates"], strict=True):
        wanted[tuple(place)] = row
    np.testing.assert_equal(list(library(net.feeds, device="emulator").values()), [wanted])
    assert len(library.report["fallback"]) == 1


@pytest.mark.slow
def test_an_expanded_index_is_sorted_once(tmp_path):
    def bytes_before_the_last_launch(width):
        net = Net()
        x, updates = net.input("x", draw(20, width)), net.input("updates", draw(200, width))
        rows = net.op("Expand", net.input("rows", draw(200, 1, dtype="int64")), np.array([200, width]))
        model = net.model(net.op("ScatterElements", x, rows, updates, reduction="add"))
        launches = tcsched.compile(model, "a100", tmp_path / f"{width}.so").report["fallback"]
        return sum(each["least_bytes"] for each in launches[:-1])

    assert 0 < bytes_before_the_last_launch(16) == bytes_before_the_last_launch(1)


@pytest.mark.slow
def test_pytorch_sorts_with_nan_ties_booleans_and_large_integers(tmp_path, pytorch):
    def function(x, flags, large):
        return (
            *x.sort(dim=1, stable=True, descending=True),
            *x.half().T.sort(dim=0, stable=True),
            *flags.sort(stable=True),
            *large.sort(stable=True, descending=True),
            x.topk(7)[0],
            x.topk(1)[0],
            x.topk(1, largest=False)[0],
            x.kthvalue(4)[0],
            x.median(1)[0],
            large.median(),
            (large % 9).mode()[0],
            *x.cummax(1),
            *large.cummin(0),
        )

    x = with_specials(draw(3, 600))
    x[1], x[2] = np.nan, draw(600)
    pytorch.check(tmp_path, function, x, draw(2, 700) > 5, draw(150, dtype="int64") + 2**62, tolerance=0)


@pytest.mark.slow
def test_pytorch_scatters_and_selections_on_axes_with_no_bound(tmp_path, pytorch):
    def function(x, at, rows):
        kept = at[at > 2]
        return (
            x.index_add(0, at, rows),
            x.T.index_copy(1, at, rows.T),
            x.scatter_reduce(0, at[:, None].expand_as(rows), rows, "mean", include_self=False),
            rows.masked_scatter(rows > 0, -rows),
            kept.sort()[0],
            rows.nonzero(),
        )

    def inputs(count):
        return draw(9, 4), draw(count, dtype="int64") % 9, draw(count, 4)

    count = pytorch.torch.export.Dim("count")
    others = [inputs(2), (draw(9, 4), np.zeros(40, np.int64), draw(40, 4))]
    pytorch.check(tmp_path, function, *inputs(600), dynamic=[None, {0: count}, {0: count}], others=others)


def test_pytorch_searches_by_bisection(tmp_path, pytorch):
    torch = pytorch.torch

    def function(ordered, x, shuffled, order):
        return (
            torch.searchsorted(ordered, x),
            torch.searchsorted(shuffled, x.int(), side="right", sorter=order, out_int32=True),
            torch.bucketize(x, ordered[0].long(), right=True),
        )

    shuffled = draw(2, 300, seed=1)
    x = np.where(draw(2, 9) < -15, 99, draw(2, 9) / 2).astype("float32")
    pytorch.check(
        tmp_path,
        function,
        np.sort(with_specials(draw(2, 300)).clip(-9, 9))[:, :270].copy(),
        x,
        shuffled,
        shuffled.argsort(),
    )


@pytest.mark.slow
def test_layers_that_write_at_the_same_positions_share_one_sort(tmp_path, pytorch):
    def launches(layers):
        def function(at, new, *caches):
            return [cache.index_copy(1, at, new) for cache in caches]

        arrays = [np.arange(200)[::-1] + 9, draw(2, 200, 4), *(draw(2, 256, 4, seed=each) for each in range(layers))]
        return len(
            tcsched.compile(pytorch.exported(function, *arrays), "a100", tmp_path / f"{layers}.so").report["fallback"]
        )

    assert launches(3) <= launches(1) + 2


@pytest.mark.slow
def test_empty_selections_and_narrow_dtypes(tmp_path):
    net = Net()
    x, flags = net.input("x", draw(200, dtype="int8")), net.input("flags", draw(200, seed=1) > 17)
    halves = net.input("halves", np.where(draw(2, 200) > 15, np.nan, draw(2, 200)).astype("float16"))
    kept, wide = net.op("Compress", x, flags), net.op("Cast", x, to=7)
    outputs = [
        *net.op("Unique", kept, outputs=4),
        *net.op("Unique", flags, outputs=4),
        *net.op("Unique", halves, outputs=4)[::3],
        *net.op("TopK", x, np.array([0]), outputs=2),
        *net.op("TopK", x, np.array([1]), outputs=2, largest=0),
        net.op("ScatterElements", flags, wide, net.op("Not", flags), reduction="max"),
    ]
    library = tcsched.compile(net.model(*outputs), "a100", tmp_path / "model.so")
    x, halves = net.feeds["x"], net.feeds["halves"]
    for flags in (net.feeds["flags"], np.zeros(200, bool)):
        np.logical_or.at(scattered := flags.copy(), x, ~flags)
        wanted = [
            *np.unique(x[flags], True, True, True),
            *np.unique(flags, True, True, True),
            *np.unique(halves, return_counts=True),
            *(x[:0], x[:0], x.min(keepdims=True), x.argmin(keepdims=True), scattered),
        ]
        np.testing.assert_equal(list(library({**net.feeds, "flags": flags}, device="emulator").values()), wanted)
