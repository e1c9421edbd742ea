"""Which calls are captured and replayed, and what they copy. Functions named `child_...` run on a mock driver."""

import random
from unittest import mock

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused, TcschedWarning
from tcsched._runtime.gpu import open_device
from tcsched._runtime.serve.graphs import Graph, GraphCache
from tcsched.emulator._driver import driver_counts
from tests.compiler.passes.models import integers, model, op
from tests.runtime.on_mock import mock_gpu_fixture, new_stream, status_of
from tests.runtime.serve.test_on_a_gpu import uploaded

on_gpu = mock_gpu_fixture("a100", checks=False)
counting = mock_gpu_fixture("a100", execute=False, defer=False)

LARGE = 2**16  # elements
# A call's captures, graph launches and copies.
BYPASSED, IN_PLACE = (0, 0, 1), (0, 1, 0)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A kernel that reads an element which it has already overwritten gets a wrong value."""
    mod = model(lambda x, y: op.flip(x, 0) + y, (("n",), "float32"), (("n",), "float32"))
    return tcsched.compile(mod, "a100", tmp_path_factory.mktemp("graphs") / "model.so").path


def tensors(count, length=LARGE):
    return list(uploaded({seed: integers(length, dtype="float32", seed=seed) for seed in range(count)}).values())


def checked_call(loaded, x, y, out=None):
    wanted, before = x.numpy()[::-1] + y.numpy(), driver_counts()
    found = loaded({"x": x, "y": y}, None if out is None else {"output": out})["output"]
    made = driver_counts() - before
    np.testing.assert_array_equal(found.numpy(), wanted)
    return made["graph_instantiations"], made["graph_launches"], made["copies"]


def child_alternates_shapes(path):
    with tcsched.load(path) as loaded:
        return [checked_call(loaded, *tensors(2, length)) for length in (9, 5, 9, 5, 9, 5, 900, 5, 5)]


def test_a_shape_is_captured_when_it_recurs_and_again_once_the_buffers_have_moved(on_gpu, path):
    first, second, later = BYPASSED, (1, 1, 3), (0, 1, 3)
    assert on_gpu(child_alternates_shapes, path) == [first, first, second, second, later, later, first, second, later]


def child_calls_on_large_tensors(path, calls, cuda_graph=True):
    """A call is three letters, for the two inputs and the output."""
    letters = sorted(set("".join(calls)))
    named = dict(zip(letters, tensors(len(letters)), strict=True))
    with tcsched.load(path, cuda_graph=cuda_graph) as loaded:
        return [checked_call(loaded, *map(named.get, call)) for call in calls]


@pytest.mark.parametrize(
    ("calls", "counts"),
    [
        pytest.param("abc abc abc", [(1, 1, 0), IN_PLACE], id="fixed tensors"),
        pytest.param(
            "abc cba abc cba abc cba", [(1, 1, 2), (1, 1, 0), (1, 1, 0), IN_PLACE, IN_PLACE], id="two by turns"
        ),
        pytest.param("abc adc aec afc", [(1, 1, 1), (0, 1, 1), (0, 1, 1)], id="an input that moves"),
        pytest.param("abc abd abe", [(1, 1, 1), (0, 1, 1)], id="an output that moves"),
        pytest.param("aac aac aac", [(1, 1, 0), IN_PLACE], id="one tensor for both inputs"),
        pytest.param("aba aba aba", [(1, 1, 1), (0, 1, 1)], id="an output over an input"),
    ],
)
def test_a_large_tensor_is_copied_only_if_its_address_does_not_recur(on_gpu, path, calls, counts):
    assert on_gpu(child_calls_on_large_tensors, path, calls.split()) == [BYPASSED, *counts]


def test_a_large_output_of_a_known_shape_is_written_in_place_without_a_graph_too(on_gpu, path):
    assert on_gpu(child_calls_on_large_tensors, path, ["abc", "abd", "aba"], False) == [BYPASSED, (0, 0, 0), BYPASSED]


def child_fills_the_cache(path):
    x, y, out, other = tensors(4)
    with tcsched.load(path) as loaded, mock.patch("tcsched._runtime.serve.graphs._MOST_GRAPHS", 1):
        for _ in range(2):
            checked_call(loaded, x, y, out)
            x, y, out = other, out, y
        return [checked_call(loaded, x, y, out) for _ in range(2)]


def test_a_full_cache_serves_addresses_that_it_has_no_room_for_through_copies(on_gpu, path):
    assert on_gpu(child_fills_the_cache, path) == [(0, 1, 3)] * 2


def child_calls_at_many_shapes(path, calls_each):
    import tvm

    memory, start = tvm.runtime.empty((3, 4096), "float32", tvm.cuda()), driver_counts()
    with mock.patch("tcsched._runtime.serve.gpu._REMEMBERED_SHAPES", 200), tcsched.load(path) as loaded:
        for length in range(1, 1001):
            x, y, out = (memory._create_view((length,), None, 4 * 4096 * at) for at in range(3))
            for _ in range(calls_each):
                loaded({"x": x, "y": y}, {"output": out})
        return driver_counts() - start, loaded._session._record_of.cache_info().currsize


@pytest.mark.slow
@pytest.mark.parametrize("calls_each", [1, 2])
def test_a_thousand_shapes_leave_memory_bounded_and_only_those_that_recur_are_captured(counting, path, calls_each):
    counts, records = counting(child_calls_at_many_shapes, path, calls_each)
    assert records == 200
    assert counts["bytes_in_use"] <= 1.5 * 3 * 4000 and counts["allocations"] < 120
    assert counts["graphs_in_use"] <= 128
    assert bool(counts["graph_instantiations"]) == (calls_each > 1)


def captures_and_replays(keys):
    cache, captures, replays = GraphCache(mock.Mock()), 0, 0
    for key in keys:
        if cache.get(key):
            replays += 1
        elif cache.admits(key):
            cache.add(key, Graph(key, [], [], [], []))
            captures += 1
        assert len(cache) <= 128
    return captures, replays


def test_the_graphs_of_long_loops_are_limited_by_their_launches():
    cache = GraphCache(mock.Mock())
    assert not any(cache.admits("too long", 2**16 + 1) for _ in range(20))
    for length in range(3):
        assert cache.admits(length, 20_000)
        cache.add(length, Graph(length, [], [], [], [], 20_000))
    assert [cache.admits("long", 40_000) for _ in range(8)] == [False] * 7 + [True]
    cache.add("long", Graph("long", [], [], [], [], 40_000))
    assert [key for key in (0, 1, 2, "long") if cache.get(key)] == [2, "long"]


@pytest.mark.parametrize("shapes", [129, 200, 1000])
def test_a_cycle_that_is_longer_than_the_cache_keeps_its_graphs(shapes):
    assert captures_and_replays([*range(shapes)] * 20) == (128, 128 * 19)


@pytest.mark.parametrize("shapes", [150, 200, 400, 1000])
def test_shapes_in_random_order_seldom_evict_a_graph(shapes):
    captures, replays = captures_and_replays(random.Random(shapes).choices(range(shapes), k=10_000))
    assert captures < 400 and replays > 0.9 * 10_000 * 128 / shapes


def test_the_cache_follows_a_change_of_shapes():
    assert captures_and_replays([*range(128), *[*range(128, 200)] * 20]) == (200, 72 * 12)


def child_calls_inside_a_capture(path):
    import tvm
    import tvm_ffi

    cuda, stream, (x, y, out) = open_device().cuda, new_stream(), tensors(3, 8)
    with tcsched.load(path) as loaded, open_device().current():
        for _ in range(3):  # a new shape, one that is due for a capture, and one that has a graph
            cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
            with tvm_ffi.use_raw_stream(tvm.cuda(), stream), pytest.raises(Refused, match="is being captured"):
                loaded({"x": x, "y": y}, {"output": out})
            assert status_of(cuda.cuStreamEndCapture(stream)) == "SUCCESS"
            counts = checked_call(loaded, x, y, out)
    return counts


def test_a_call_inside_the_callers_capture_is_refused_and_leaves_both_whole(on_gpu, path):
    assert on_gpu(child_calls_inside_a_capture, path) == (0, 1, 3)


def child_loses_a_capture(path):
    device = open_device()
    capture = device.capture

    def disturbed(stream, enqueue):
        return capture(stream, lambda: (device.cuda.cuCtxSynchronize(), enqueue()))

    with tcsched.load(path) as loaded:
        for length in (9, 9, 5):
            checked_call(loaded, *tensors(2, length))
        with mock.patch.object(device, "capture", disturbed), pytest.warns(TcschedWarning, match="no more CUDA graphs"):
            lost = checked_call(loaded, *tensors(2, 5))
        return [lost, *(checked_call(loaded, *tensors(2, length)) for length in (5, 9))]


def test_a_call_whose_capture_fails_still_runs_and_earlier_graphs_stay(on_gpu, path):
    assert on_gpu(child_loses_a_capture, path) == [BYPASSED, BYPASSED, (0, 1, 3)]
