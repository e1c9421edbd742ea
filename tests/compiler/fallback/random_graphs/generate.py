"""From seeds to a Relax module."""

import contextlib

from tvm import relax

from tests.compiler.fallback.random_graphs import image_operators, operators
from tests.compiler.fallback.random_graphs.graph import DoesNotFit, RandomGraph

# How often each is drawn. Those on images fit few operands.
_WEIGHTS = {
    operators.unary: 8,
    operators.binary: 8,
    operators.cast: 2,
    operators.where: 4,
    operators.transpose: 5,
    operators.reshape: 3,
    operators.sliced: 2,
    operators.split: 2,
    operators.concat: 2,
    operators.pad: 2,
    operators.take: 2,
    operators.by_element: 2,
    operators.repeated: 2,
    operators.reduce: 7,
    operators.arg_extreme: 2,
    operators.softmax: 4,
    operators.cumsum: 1,
    operators.own_function: 1,
    operators.sort: 1,
    operators.row_norm: 4,
    operators.matmul: 7,
    image_operators.pool: 5,
    image_operators.global_pool: 1,
    image_operators.convolution: 12,
    image_operators.group_norm: 4,
    image_operators.upsample: 3,
}


def draw_graph(seed, builder):
    g = RandomGraph(seed, builder)
    values = [g.input(g.dynamic(g.shape()), g.choice("float32", "float16"))]
    steps = g.choice(1, 1, 2, 2, 3, 3, 4, 4, 5, 7)
    while steps:
        (draw,) = g.random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        with contextlib.suppress(DoesNotFit):
            result = draw(g, values[-1] if g.chance(0.8) else g.choice(*values))
            values += [result] * ("float" in result.dtype)
            steps -= 1
    g.choose_outputs(0.12)
    return g


def generate(seeds, outputs=None, draw=draw_graph):
    """A module that holds each seed's graph, side by side, and those graphs. `outputs` picks others, by node number."""
    builder = relax.BlockBuilder()
    with builder.function("main"):
        with builder.dataflow():
            graphs = [draw(seed, builder) for seed in seeds]
            for g in graphs if outputs else ():
                g.outputs = [g.nodes[number] for number in outputs]
            result = builder.emit_output(relax.Tuple([node.expr for g in graphs for node in g.outputs]))
        builder.emit_func_output(result, [node.expr for g in graphs for node in g.inputs])
    mod = relax.transform.DeadCodeElimination()(builder.get())
    upper_bounds = {name: bound for g in graphs for name, bound in g.upper_bounds.items()}
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", upper_bounds)
    return mod, graphs
