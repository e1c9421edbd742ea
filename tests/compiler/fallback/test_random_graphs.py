"""Random graphs compile, pass the emulator's checks and stay within their bounds. The bounds catch planted faults."""

import functools

import numpy as np
import pytest
from tvm import relax

from tcsched._compiler.graph.exprs import dims_of, dtype_of, op_name, rebuilt
from tcsched._compiler.graph.rewrite import each_binding
from tests.compiler.fallback.random_graphs.check import Outcome, check
from tests.compiler.fallback.random_graphs.generate import generate
from tests.compiler.fallback.support import SCHEDULES

op = relax.op


def check_all(seeds):
    total = Outcome()
    for start in range(0, len(seeds), 10):
        total.take_in(check(seeds[start : start + 10]))
    assert not total.failures, "`python -m tests.compiler.fallback.random_graphs SEED` shows the part that fails"
    return total.counts


@pytest.mark.parametrize("first", [0, 100, 200])
def test_a_quick_share(first):
    counts = check_all(range(first, first + 10))
    assert counts["undecided"] < 0.1 * counts["elements"]


@pytest.mark.full
def test_two_thousand_graphs_reach_every_schedule_fused_and_alone():
    counts = check_all(range(2000))
    kinds = {f"{name}, {kind}" for name in SCHEDULES for kind in ("fused", "alone")}
    assert kinds - counts.keys() == {"plain, fused"}  # which fuses nothing
    assert counts["undecided"] < 0.03 * counts["elements"]


def test_a_seed_gives_the_same_graph_alone_and_beside_others():
    (alone,), (_, beside) = generate([7])[1], generate([3, 7])[1]
    for one, other in zip(alone.expected(0), beside.expected(0), strict=True):
        np.testing.assert_array_equal(one.value, other.value)


def through_float16(call, x, *rest):
    return rebuilt(call, [op.astype(op.astype(x, "float16"), "float32"), *rest])


def without_the_first_term(call, x):
    axis = int(call.attrs.axis[0])
    return rebuilt(call, [op.strided_slice(x, [axis], [1], [dims_of(x)[axis]], assume_inbound=True)])


def in_one_pass(call, x):
    mean = functools.partial(op.mean, axis=list(call.attrs.axis), keepdims=call.attrs.keepdims)
    return mean(x * x) - mean(x) * mean(x)


def past_nan(call, x):
    return rebuilt(call, [op.where(op.isnan(x), relax.const(-np.inf, dtype_of(x)), x)])


def from_the_lowest_float(call, x):
    return op.maximum(rebuilt(call, [x]), relax.const(np.finfo(dtype_of(x)).min, dtype_of(x)))


# The operator, what it becomes, and a graph that has it.
FAULTS = {
    "operands narrowed": ("matmul", through_float16, 29),
    "softmax in float16": ("nn.softmax", through_float16, 42),
    "a dropped term": ("sum", without_the_first_term, 33),
    "a variance that cancels": ("variance", in_one_pass, 21542),
    "twice the epsilon": ("nn.layer_norm", lambda call, *args: rebuilt(call, args, epsilon=2e-5), 53),
    "the other gelu": ("nn.gelu", lambda _, x: op.nn.gelu_tanh(x), 116),
    "a maximum that drops NaN": ("max", past_nan, 55),
    "a maximum that is never -inf": ("max", from_the_lowest_float, 512),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails(name):
    operator, faulty, seed = FAULTS[name]
    plant = each_binding(lambda _graph, _var, call: faulty(call, *call.args) if op_name(call) == operator else None)
    assert "elements wrong" in check([seed], plant=plant).failures[seed]
