"""Building the function `main` from a converted graph."""

import functools
from collections.abc import Callable, Sequence

import tvm
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.ops.checks import CheckingBuilder
from tcsched._compiler.frontend.relations import Learned
from tcsched._compiler.frontend.values import emitting_into
from tcsched._compiler.graph.checks import HAS_CHECKS
from tcsched._compiler.graph.exprs import op_name, shape_of
from tcsched._compiler.graph.layers import label_layers
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._compiler.graph.shape_checks import keep_shape_checks
from tcsched._tvm.aliases import Expr
from tcsched._tvm.relax_nodes import discard_open_block


def build_main(
    params: Sequence[Expr], emit_body: Callable[[], Sequence[Expr]], builder: CheckingBuilder | None = None
) -> tvm.IRModule:
    """`emit_body` emits into one dataflow block, and gives the outputs."""
    builder = builder or CheckingBuilder()
    with builder.function("main", list(params), {"relax.force_pure": True}), emitting_into(builder):
        try:
            with builder.dataflow():
                outputs = emit_body()
                result = builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
        except (Refused, Learned):
            discard_open_block(builder)
            raise
        for each in builder.assertions:
            builder.emit(relax.op.assert_op(each))
        builder.emit_func_output(result)
    return rewrite(keep_shape_checks(label_layers(builder.get())), _small_power).with_attr(HAS_CHECKS, True)


def _small_power(graph: Graph, _: Expr, call: Expr) -> Expr | None:
    """A square or a cube as multiplications, which is cheaper than `pow`, and of which TVM does not warn."""
    exponent = graph.scalar(call.args[1]) if op_name(call) == "power" and shape_of(call.args[1]) == () else None
    if exponent is None or exponent not in (2, 3):
        return None
    return functools.reduce(relax.op.multiply, [call.args[0]] * int(exponent))
