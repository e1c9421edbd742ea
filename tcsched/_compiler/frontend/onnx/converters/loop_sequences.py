"""Sequences that a loop carries as one tensor, since a step does more than append a tensor of one shape."""

from collections.abc import Callable

from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters.sequences import Appended, Probe, appended
from tcsched._compiler.frontend.onnx.extents import Stacked, Value, dtype_of_value, shape_of_value
from tcsched._compiler.frontend.onnx.node import Node
from tcsched._compiler.frontend.ops.loop_body import LoopBody
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import axis_names
from tcsched._tvm.aliases import Dim


def as_one_tensor(node: Node, items: tuple[Value, ...], walk: Callable[[Dim, Value], object]) -> Stacked:
    """`walk(number, sequence)` emits a step. Here it only shows the shape of what a step appends."""
    body = LoopBody()
    try:
        with body.resumed():
            walk(body.step, Probe(items))
    except Appended as first:
        if isinstance(items, Probe):  # a loop around this one wants to know
            raise
        shape, dtype = shape_of_value(first.item), dtype_of_value(first.item)
    else:
        raise ValueError("it changes a sequence, and appends nothing to it")
    varying = [axis for axis, extent in enumerate(shape) if not axis_names(extent) <= node.relations.axes.keys()]
    if len(varying) > 1:
        raise ValueError("the tensors that it appends to a sequence may differ along more than one axis")
    empty = [0 if axis in varying else extent for axis, extent in enumerate(shape)] if varying else [0, *shape]
    sequence = Stacked(emit(op.zeros(empty, dtype)), *varying)
    for item in items:
        sequence = appended(node, sequence, item)
    return sequence
