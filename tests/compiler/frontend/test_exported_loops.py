"""Loops in the forms that TorchScript and TensorFlow's converter write, against onnxruntime."""

import numpy as np
import pytest

from tests.compiler.frontend.loop_support import Library
from tests.compiler.frontend.onnx_support import legacy_export
from tests.compiler.frontend.support import normal
from tests.compiler.frontend.test_onnx_loops import loop, parsed

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
LENGTH = "shape = Shape(x) n = Gather(shape, zero) "


def int32(number):
    return np.array(number, np.int32)


@pytest.mark.parametrize("length", [pytest.param("n", marks=pytest.mark.slow), pytest.param(7, marks=pytest.mark.full)])
def test_a_condition_on_two_counters_is_counted_by_the_host(tmp_path, length):
    body = """k2 = Add(k, unit) t2 = Add(t, unit) row = Gather(x, t) own = MatMul(row, w) sum = Add(own, v)
        next = Tanh(sum) seen = Identity(next) few = Less(k2, most) within = Less(t2, length)"""
    carried, results = "int32 k, int32 t, float[3] v", "int32 k2, int32 t2, float[3] next, float[3] seen"
    nodes = LENGTH + "length = Cast <to = 6> (n) a = Less(start, most) b = Less(start, length) starts = And(a, b) "
    nodes += loop("steps, time, y, all", "forever, starts, start, start, h", carried, results, body, "And(few, within)")
    signature = f"(float[{length}, 3] x, float[3] h) => (int32 steps, float[3] y, float[?, 3] all)"
    library = Library(parsed(signature, nodes, unit=int32(1), start=int32(0), most=int32(5), w=normal(3, 3)), tmp_path)
    for rows in (1, 4, 5, 7) if length == "n" else (length,):
        launches = library.launches(x=normal(rows, 3), h=normal(3))
        assert library.listed_launches(n=rows) == sum(launches.values())
        assert max(launches.values()) == min(rows, 5)


@pytest.mark.slow
def test_integers_that_wrap_around_are_no_counters(tmp_path):
    body = "sum = Add(a, golden) is_negative = Less(sum, none) product = Mul(b, factor) next = Add(product, one)"
    results = "int32 sum, int64 next, bool is_negative"
    nodes = LENGTH + loop("p, q, signs", "n, , none, two", "int32 a, int64 b", results, body)
    numbers = {"golden": int32(1640531527), "none": int32(0), "factor": np.array(6364136223846793005)}
    library = Library(parsed("(float[n] x) => (int32 p, int64 q, bool[?] signs)", nodes, **numbers), tmp_path, 0)
    library.launches(x=normal(6))


@pytest.mark.slow
def test_an_int32_that_wraps_around_by_small_steps_is_no_counter(tmp_path):
    body = "sum = Add(a, unit) is_negative = Less(sum, none)"
    nodes = LENGTH + loop("p, signs", "n, , high", "int32 a", "int32 sum, bool is_negative", body)
    numbers = {"high": int32(2**31 - 3), "unit": int32(1), "none": int32(0)}
    library = Library(parsed("(float[n] x) => (int32 p, bool[?] signs)", nodes, **numbers), tmp_path, 0)
    library.launches(x=normal(6))


def chunks(x):
    parts = []
    for start in range(0, x.size(0), 4):
        parts.append(x[start : start + 4].softmax(0))
    return torch.cat(parts)


def chosen_rows(x):
    rows, sums = [], []
    for at in range(x.size(0)):
        sums.append(x[at].sum())
        if x[at, 0] > 0:
            rows.append(x[at] * 2)
    rows.append(x[0])
    return torch.stack(rows, 1), torch.stack(sums), torch.tensor(len(rows))


def running_mean(x):
    means = [x[0]]
    for at in range(1, x.size(0)):
        means.append((means[-1] + means[at // 2] + x[at]) / 2)
    return torch.stack(means)


def all_pairs(x):
    products = []
    for one in range(x.size(0)):
        for other in range(one + 1):
            products.append(x[one] * x[other])
    return torch.stack(products)


def some_columns(x):
    columns, total = x.unbind(1), x[:, 0]
    for at in range(len(columns)):
        if total.sum() < 0.5:
            total = total + columns[at].abs()
    return total


def backwards(x):
    state = x[0] * 0
    for at in range(x.size(0) - 1, -1, -1):
        state = torch.tanh(state + x[at])
    return state


def scripted(function, folder):
    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    model = legacy_export(torch.jit.script(Module()), {"x": normal(4, 3)}, dynamic_axes={"x": {0: "n"}})
    return Library(model, folder)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(chosen_rows, marks=pytest.mark.slow),
        *(pytest.param(each, marks=pytest.mark.full) for each in (chunks, running_mean, all_pairs, some_columns)),
    ],
)
def test_a_list_that_a_step_does_more_than_append_to(tmp_path, function):
    library = scripted(function, tmp_path)
    for x in (normal(9, 3), normal(1, 3), -abs(normal(4, 3))):
        library.launches(x=x)


@pytest.mark.full
def test_a_falling_range_is_counted_by_the_host(tmp_path):
    library = scripted(backwards, tmp_path)
    for length in (1, 5, 5, 5):
        library.launches(x=normal(length, 3))
    assert library.graphs() == 1
