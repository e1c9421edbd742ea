"""From a seed to a graph: one or two tensor-core operators, with a few steps before, between and after them."""

import contextlib

from tests.compiler.fallback.random_graphs import image_operators, operators
from tests.compiler.fallback.random_graphs.graph import DoesNotFit, require
from tests.compiler.passes.random_graphs import gemms, quantized, steps
from tests.compiler.passes.random_graphs.attention import attention
from tests.compiler.passes.random_graphs.graph import TensorCoreGraph


def _unless_empty(draw):
    """For the fallback family's operators, which expect a tensor with elements."""

    def guarded(g, x):
        require(all(x.sizes) and g.is_small([*x.dims, 3]))
        return draw(g, x)

    return guarded


def _if_quantized(draw):
    def guarded(g, x):
        require(g.precision == "int8")
        return draw(g, x)

    return guarded


# How often each is drawn.
_CORES = {
    gemms.dense: 5,
    gemms.batch_matmul: 3,
    gemms.weight_first: 1,
    gemms.gram: 1,
    gemms.einsum: 1,
    gemms.gated: 2,
    gemms.convolution: 3,
    _if_quantized(quantized.integer_matmul): 3,
    attention: 14,
}
_IMAGE_CORES = {gemms.convolution: 8, gemms.dense: 1}
_VIEWS = {
    _unless_empty(operators.transpose): 3,
    _unless_empty(operators.reshape): 3,
    _unless_empty(operators.sliced): 2,
    _unless_empty(operators.split): 1,
    _unless_empty(operators.concat): 1,
    _unless_empty(operators.repeated): 1,
    _unless_empty(operators.pad): 1,
    steps.dynamic_slice: 5,
    operators.cast: 3,
}
_STEPS = {
    **_VIEWS,
    steps.per_channel: 4,
    steps.by_constant: 3,
    steps.by_run_time_scalar: 5,
    steps.residual: 6,
    steps.activation: 5,
    steps.masked: 1,
    steps.cancelling_constants: 2,
    steps.batch_norm: 2,
    quantized.pair: 1,
    _if_quantized(quantized.pair): 4,
    _if_quantized(quantized.residual): 14,
    _if_quantized(quantized.output): 4,
    _unless_empty(operators.row_norm): 1,
    _unless_empty(operators.reduce): 1,
    _unless_empty(image_operators.pool): 1,
    _unless_empty(image_operators.group_norm): 0.5,
    _unless_empty(image_operators.upsample): 0.5,
}

_GEMMS = ("matmul", "einsum", "attention", "conv")
_ROUNDED_BY_A_CAST = (
    *("permute_dims", "reshape", "strided_slice", "split", "broadcast_to", "repeat", "max_pool"),
    *("add", "relu", "clip", "gelu", "silu", "sigmoid", "tanh", "batch_norm"),
)


def _narrowed_by_a_cast(g):
    """The GEMMs' operands, and the results, biases and residuals that reach them through an epilogue or a view."""
    found = set()
    for node in reversed(g.nodes):
        if node.name.startswith(_GEMMS) or (node in found and node.name.startswith(_ROUNDED_BY_A_CAST)):
            found.update(node.operands)
    return found


def _first_input(g, is_image):
    if is_image:
        sides = g.choice(*[lambda: [g.length(4, 7), g.choice(4, 6)]] * 6, lambda: [g.length(9, 16)], lambda: [3, 2, 4])
        return g.input([g.batch(), g.choice(3, 5, 8, 16, 16, 32), *sides()], g.dtype)
    width = 512 if g.chance(0.04) else g.choice(8, 16, 16, 16, 32, 20)  # a long reduction may be split
    leading = [g.batch()] if g.chance(0.85) else g.choice([], [2, 2])
    return g.input([*leading, g.length(1, 4, 7, 16, 19), width], g.dtype)


def draw_graph(seed, builder):
    g = TensorCoreGraph(seed, builder)
    g.dynamic_share, is_image = g.choice(0, 0.9), g.chance(0.25)
    values = [_first_input(g, is_image)]
    cores = _IMAGE_CORES if is_image else _CORES
    plan = [*[g.choice(_VIEWS, _STEPS)] * g.choice(0, 0, 1), cores, *[_STEPS] * g.choice(0, 1, 1, 2, 2, 3)]
    if g.chance(0.25):
        plan += [cores, *[_STEPS] * g.choice(0, 1, 2)]
    while plan:
        (draw,) = g.random.choices(list(plan[0]), list(plan[0].values()))
        with contextlib.suppress(DoesNotFit):
            result = draw(g, values[-1] if g.chance(0.92) else g.choice(*values))
            values += [result] * ("float" in result.dtype)
            plan.pop(0)
    g.choose_outputs(0.03)
    if g.precision == "cast":
        g.narrowed = _narrowed_by_a_cast(g)
    return g
