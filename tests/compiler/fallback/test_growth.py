"""How the instructions and the workspace of imported sorts, scatters and selections grow with an axis."""

import functools

import numpy as np
import pytest

import tcsched
from tcsched._cuda.gpus import GPUS
from tcsched._runtime.serve.emulated import _process_for
from tcsched.emulator._driver import driver_counts, warp_instructions
from tests.compiler.frontend.support import Net, assert_all_close, run_onnxruntime

pytestmark = pytest.mark.slow

SHORT, LONG = 2_000, 20_000
# At ten times the length. A quadratic operator takes a hundred times the instructions.
LINEAR, SORTING = 11, 18


def places(net, x):
    return net.op("Cast", net.op("Abs", x), to=7)


def slices(net, x):
    return net.op("Concat", *(net.op("Unsqueeze", net.op(each, x), [1]) for each in ("Sign", "Abs")), axis=1)


def top(net, x, count):
    return net.op("TopK", x, count, outputs=2)


CASES = {
    "sort": (SORTING, lambda net, x: top(net, x, net.op("Shape", x))),
    "top 50": (LINEAR, lambda net, x: top(net, x, np.array([50]))),
    "top 1": (LINEAR, lambda net, x: top(net, x, np.array([1]))),
    "scatter": (SORTING, lambda net, x: [net.op("ScatterElements", x, places(net, x), x)]),
    "scatter add": (SORTING, lambda net, x: [net.op("ScatterElements", x, places(net, x), x, reduction="add")]),
    "unique": (SORTING, lambda net, x: net.op("Unique", x, outputs=4)),
    "unique slices": (SORTING, lambda net, x: net.op("Unique", slices(net, x), outputs=4, axis=0)),
    "nonzero": (LINEAR, lambda net, x: [net.op("NonZero", net.op("Relu", x))]),
    "cumsum": (LINEAR, lambda net, x: [net.op("CumSum", x, np.array(0))]),
}


def values(length):
    return np.random.default_rng(length).integers(1 - length // 4, length // 4, length).astype(np.float32)


@pytest.fixture(scope="module")
def cost(tmp_path_factory):
    """The instructions and the bytes of one run, whose results are checked."""
    process = _process_for(GPUS["a100"])

    @functools.cache
    def compiled(case, axis):
        net = Net()
        model = net.model(*CASES[case][1](net, net.input("x", values(8), [axis])))
        return model, tcsched.compile(
            model, "a100", tmp_path_factory.mktemp("growth") / "model.so", shapes={"x": [axis]}
        )

    @functools.cache
    def measured(case, length, axis):
        (model, library), feeds = compiled(case, axis), {"x": values(length)}
        with tcsched.load(library.path, "emulator") as loaded:
            instructions, idle = process.call(warp_instructions), process.call(driver_counts)["bytes_in_use"]
            assert_all_close(list(loaded(feeds).values()), run_onnxruntime(model, feeds), 0)
            found = process.call(warp_instructions) - instructions, process.call(driver_counts)["bytes_in_use"] - idle
        print(case, axis, length, *found, len(library.report["fallback"]))
        return found

    return measured


def assert_growth(case, short, long):
    assert 0 < long[0] <= CASES[case][0] * short[0]
    assert 0 < long[1] <= LINEAR * short[1]
    assert long[1] <= 128 * LONG


@pytest.mark.parametrize("case", CASES)
def test_ten_times_the_length_of_an_axis_with_no_bound(cost, case):
    assert_growth(case, *(cost(case, length, "n") for length in (SHORT, LONG)))


@pytest.mark.parametrize("case", ["sort", "nonzero"])
def test_ten_times_a_fixed_length(cost, case):
    assert_growth(case, *(cost(case, length, length) for length in (SHORT, LONG)))


def test_a_small_k_does_not_sort_a_vocabulary(cost):
    whole, fifty, one = (cost(case, 151_936, 151_936) for case in ("sort", "top 50", "top 1"))
    assert fifty[0] < whole[0] / 3
    assert one[0] < whole[0] / 50
    assert whole[1] < 40 * 151_936
