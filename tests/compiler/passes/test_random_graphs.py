"""Random graphs around GEMMs, convolutions and attention are right, and run where they should. Planted faults fail."""

import os
import signal

import numpy as np
import pytest
from tvm import relax

from tcsched import strategy
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_static, op_name
from tcsched._compiler.graph.rewrite import each_binding
from tcsched._kernels.templates.registry import TEMPLATES
from tests.compiler.fallback.random_graphs.check import Outcome, check
from tests.compiler.fallback.random_graphs.command import outcomes
from tests.compiler.passes.random_graphs.family import TENSOR_CORES, TensorCores

op = relax.op
_HINT = "`python -m tests.compiler.passes.random_graphs SEED` shows the part that fails"


def failure_of(seed, family=TENSOR_CORES, **options):
    return check([seed], family=family, **options).failures.get(seed)


def transposed_by_a_reshape(graph, var, call):
    """It is right wherever the length is 1."""
    is_dynamic_slice = op_name(call) == "permute_dims" and "%" in str(dims_of(var))
    return (
        op.reshape(call.args[0], dims_of(var)) if is_dynamic_slice and list(call.attrs.axes) == [0, 2, 1, 3] else None
    )


def residual_not_rounded(graph, var, call):
    quantize = graph.call(call.args[0], "quantize") if op_name(call) == "dequantize" else None
    if quantize is None or [op_name(graph.given(user)) for user in graph.users(var)] != ["add"]:
        return None
    x, scale, zero_point = quantize.args
    limits = np.iinfo(dtype_of(zero_point))
    low, high = (
        (relax.const(end, "float32") - op.astype(zero_point, "float32")) * scale for end in (limits.min, limits.max)
    )
    return op.minimum(op.maximum(x, low), high)


def finite_mask_hides_wholly(graph, var, call):
    for scores, mask in (call.args, list(call.args)[::-1]) if op_name(call) == "add" else ():
        if (array := graph.constant(mask)) is not None and (array == -1e4).any():
            return scores + relax.const(np.where(array == -1e4, -np.inf, array).astype(array.dtype))
    return None


def scaled_after_narrowing(graph, var, call):
    scaling = graph.call(call.args[0], "multiply") if op_name(call) == "astype" else None
    if scaling is None or dtype_of(var) != "float16" or not 0 < (graph.scalar(scaling.args[1]) or 0) < 1e-4:
        return None
    return op.astype(op.astype(op.astype(scaling.args[0], "float16"), "float32") * scaling.args[1], "float16")


def constants_cancelled(graph, var, call):
    shifted = graph.call(call.args[0], "add") if op_name(call) == "subtract" else None
    return shifted.args[0] if shifted is not None and (graph.scalar(call.args[1]) or 0) > 1e5 else None


def operand_left_undefined(graph, var, call):
    """That of a run-time scalar which is taken from a product."""
    if (
        op_name(call) != "subtract"
        or graph.call(call.args[0], "matmul") is None
        or not is_static(dims_of(call.args[1]))
    ):
        return None
    is_scalar = np.prod(dims_of(call.args[1])) == 1 and graph.constant(call.args[1]) is None
    return call.args[0] - relax.Var("undefined", call.args[1].ty) if is_scalar else None


# Each fault, a graph that it spoils, and how.
FAULTS = {
    transposed_by_a_reshape: (35, "elements wrong"),
    residual_not_rounded: (21, "elements wrong"),
    finite_mask_hides_wholly: (411, "elements wrong"),
    scaled_after_narrowing: (246, "elements wrong"),
    constants_cancelled: (77, "elements wrong"),
    operand_left_undefined: (99, "undefined"),
}
_ONE_DENSE = 77


@pytest.mark.parametrize("seed", [*(seed for seed, _ in FAULTS.values()), 1, 2, 11])
def test_a_quick_share(seed):
    assert failure_of(seed) is None, _HINT


@pytest.mark.full
def test_two_thousand_graphs_reach_every_template():
    total = Outcome()
    for _, outcome in outcomes([[seed] for seed in range(2000)], TENSOR_CORES, jobs=len(os.sched_getaffinity(0))):
        total.take_in(outcome)
    assert not total.failures, _HINT
    assert {name.partition(":")[0] for name in total.counts} >= TEMPLATES.keys()
    assert total.counts["undecided"] < 0.03 * total.counts["elements"]
    assert total.counts["loosely bounded"] < 0.1 * total.counts["elements"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_fails(fault):
    seed, symptom = FAULTS[fault]
    assert symptom in failure_of(seed, plant=each_binding(fault))


class Declining(TensorCores):
    def compile(self, *args):
        with strategy.bar("dense", "tcgen05"), strategy.bar("dense", "mma"), strategy.bar("dense", "wmma"):
            return super().compile(*args)


class DecliningInSilence(Declining):
    def compile(self, *args):
        compiled = super().compile(*args)
        compiled.report["ops"].clear()
        return compiled


def test_a_legal_matmul_in_the_fallback_fails():
    assert "1 operators are declined, and 0 may be" in failure_of(_ONE_DENSE, Declining())
    assert "computes 1 matmuls or convolutions, and the report lists 0" in failure_of(_ONE_DENSE, DecliningInSilence())


class Crashing(TensorCores):
    def compile(self, mod, graphs, gpu, path):
        if graphs[0].seed != _ONE_DENSE:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().compile(mod, graphs, gpu, path)


@pytest.mark.slow
def test_a_worker_that_crashes_fails_only_its_own_graph():
    (_, crashed), (_, after) = outcomes([[0], [_ONE_DENSE]], Crashing())
    assert "terminated abruptly" in crashed.failures[0]
    assert not after.failures
    assert after.counts["runs"] == 2
