"""Channels-last copies of the TIR functions that the importers write for resizes, pools and pads.

Transposing a buffer together with every access to it keeps any function's meaning, so none has to be understood.
"""

import tvm
from tvm import relax, s_tir, tirx

from tcsched._compiler.graph.exprs import is_tensor, same_shape, shape_of
from tcsched._compiler.graph.layouts import channels_first, inverse, permuted
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr, PrimFunc


class ChannelsLastFunctions:
    def __init__(self, mod: tvm.IRModule) -> None:
        self._given = mod
        self._builder = relax.BlockBuilder(mod)
        self._made: dict[tvm.ir.GlobalVar, PrimFunc] = {}

    def added_to(self, mod: tvm.IRModule) -> tvm.IRModule:
        for name, function in self._made.items():
            mod[name] = function
        return mod

    def past_call(self, graph: Graph, call: Expr) -> Expr | None:
        """`call` is a call_tir. Only one that keeps an image's batch and channels is worth changing."""
        shape, args = shape_of(call), list(call.args[1].fields)
        if shape is None or len(shape) < 3 or not all(shape_of(arg) is not None for arg in args if is_tensor(arg)):
            return None
        is_image = [is_tensor(arg) and arg.ty.ndim == len(shape) for arg in args]
        shapes = [shape_of(arg) or () for arg, flag in zip(args, is_image, strict=True) if flag]
        if not any(same_shape(other[:2], shape[:2]) for other in shapes):
            return None
        order = inverse(channels_first(len(shape)))
        function = _transposed(self._given[call.args[0]], order)
        if function is None:
            return None
        name = self._builder.add_func(function, f"{call.args[0].name_hint}_channels_last")
        self._made[name] = function
        args = [permuted(graph, arg, order) if flag else arg for arg, flag in zip(args, is_image, strict=True)]
        result = relax.TensorType([shape[axis] for axis in order], call.ty.dtype)
        moved = relax.Call(call.op, [name, relax.Tuple(args), *call.args[2:]], call.attrs, [result])
        return relax.op.permute_dims(moved, inverse(order))


def _transposed(function: PrimFunc, order: list[int]) -> PrimFunc | None:
    """With every buffer of this rank transposed, and the loops that write it. None unless `te.compute` made it."""
    if not isinstance(function.body, s_tir.SBlockRealize) or function.attrs.get("tirx.is_scheduled"):
        return None
    schedule, rank = s_tir.Schedule(function), len(order)
    blocks = schedule.get_child_blocks(schedule.get_sblock("root"))
    nodes = [schedule.get(block) for block in blocks]
    if not nodes or not all(node.iter_vars and not node.match_buffers for node in nodes):
        return None
    # Each buffer is named by one of its accesses, since a change makes a new one of it.
    accesses = {
        region.source: (block, (kind, index))
        for block, node in zip(blocks, nodes, strict=True)
        for kind, regions in (("write", node.writes), ("read", node.reads))
        for index, region in enumerate(regions)
    }
    if any(len(getattr(param.ty, "shape", ())) == rank and param not in accesses for param in function.params):
        return None

    def reordered(count: int) -> tirx.IndexMap:
        return tirx.IndexMap.from_func(lambda *axes: [*(axes[axis] for axis in order), *axes[rank:]], ndim=count)

    for buffer, (block, access) in accesses.items():
        if len(buffer.shape) == rank:
            schedule.transform_layout(block, access, reordered(rank), assume_injective_transform=True)
    for block, node in zip(blocks, nodes, strict=True):
        if len(node.writes[0].region) == rank <= len(node.iter_vars):
            schedule.transform_block_layout(block, reordered(len(node.iter_vars)))
    return schedule.mod["main"]
