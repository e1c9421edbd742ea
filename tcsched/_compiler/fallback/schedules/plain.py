"""The schedule for a PrimFunc that no other can read. It fuses nothing and reorders nothing, and TVM compiles it.

Each loop nest is a launch. Its outer loops become threads if a block declares them to be spatial, and anything else
runs in one thread.
"""

import math
import re

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tcsched._base.errors import Refused
from tcsched._tvm.aliases import PrimExpr, PrimFunc, Stmt
from tcsched._tvm.floats import opaque, opaque_on_host, with_floats_as_written
from tcsched._tvm.walks import nodes_in, substituted

_THREADS = 128


def plain(function: PrimFunc, name: str) -> PrimFunc:
    if function.attrs.get("tirx.is_host_func"):
        return function
    if any(each.startswith("tvm.contrib.sort.") for each in _packed_calls(function.body)):
        raise Refused(f"TVM's {name} sorts on the CPU, and cannot be part of a GPU model. Run it after the model.")
    hide = opaque_on_host if _packed_calls(function.body) else opaque
    function = with_floats_as_written(_with_safe_names(function), hide)
    if function.attrs.get("tirx.is_scheduled") or launches_in(function):
        return function
    body = function.body
    if isinstance(body, s_tir.SBlockRealize) and not body.block.iter_vars:
        body = s_tir.SBlockRealize([], True, _launched_root(body.block))
    else:
        body = _launched(body)
    return function.with_body(body).with_attr("tirx.is_scheduled", True)


def launches_in(function: PrimFunc) -> int:
    """How many statements bind threads, not counting those inside another."""

    def count(statement: Stmt) -> int:
        if isinstance(statement, tirx.For) and statement.thread_binding is not None:
            return 1
        if isinstance(statement, tirx.AttrStmt) and statement.attr_key == "thread_extent":
            return 1
        parts = [getattr(statement, name, None) for name in ("block", "body", "then_case", "else_case")]
        return sum(count(part) for part in (*parts, *getattr(statement, "seq", ())) if part is not None)

    return count(function.body)


def with_safe_symbol(function: PrimFunc, number: int) -> PrimFunc:
    """Kernels are named after their function's symbol. `number` keeps two apart that differ only in punctuation."""
    symbol = str(function.attrs["global_symbol"])
    is_safe = re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", symbol)
    return function if is_safe else function.with_attr("global_symbol", _identifier(f"plain{number}", symbol))


def _identifier(prefix: str, name: str) -> str:
    """The prefix keeps it clear of CUDA's keywords and macros."""
    return "_".join([prefix, *re.findall("[A-Za-z0-9]+", name)])[:48]


def _with_safe_names(function: PrimFunc) -> PrimFunc:
    """Tensors and axes are named after the model's, and TVM would write those names into CUDA as they are."""
    renamed: dict[tvm.ir.Var, tvm.ir.Var] = {}

    def rename(var: tvm.ir.Var) -> tvm.ir.Var:
        return renamed.setdefault(var, tvm.ir.Var(_identifier("v", var.name), var.ty))

    return tvm_ffi.structural_map(function, (tvm.ir.Var, rename))


def _launched_root(root: s_tir.SBlock) -> s_tir.SBlock:
    """A buffer between launches becomes a view of a new one, which TVM then keeps whole.

    It would otherwise shrink it to what is accessed, and with dynamic extents that size has threads' indices in it.
    """
    allocated, views = [], list(root.match_buffers)
    for each in root.alloc_buffers:
        is_global = each.scope() == "global"
        allocated.append(tirx.decl_buffer(each.shape, each.dtype, f"{each.name}_whole") if is_global else each)
        if is_global:
            whole = tirx.BufferRegion(allocated[-1], [tvm.ir.Range(extent) for extent in each.shape])
            views.append(s_tir.MatchBufferRegion(each, whole))
    return s_tir.SBlock([], root.reads, root.writes, root.name_hint, _launched(root.body), None, allocated, views)


def _launched(body: Stmt) -> Stmt:
    if not isinstance(body, tirx.SeqStmt):
        return _in_threads(body)
    # Other statements may define what later ones use, and then all must be in one launch.
    if all(isinstance(each, tirx.For | s_tir.SBlockRealize) for each in body.seq):
        return tirx.SeqStmt(list(map(_in_threads, body.seq)))
    return _in_threads(body)


def _packed_calls(statement: Stmt) -> list[str]:
    """The names of the host functions that it calls, as a `te.extern` does."""
    calls = nodes_in(statement, tvm.ir.Call)
    return [call.args[0].value for call in calls if getattr(call.op, "name", "") == "tirx.tvm_call_packed"]


def _in_threads(nest: Stmt) -> Stmt:
    if _packed_calls(nest):
        return nest
    parallel = _spatial_loops(nest)
    one = tirx.IntImm("int64", 1)
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
    threads = _THREADS if parallel else 1
    total = math.prod((loop.extent.astype("int64") for loop in parallel), start=one)
    number, positions = block * threads + thread, {}
    for loop in reversed(parallel):
        extent = tirx.max(loop.extent.astype("int64"), one)
        number, positions[loop.loop_var] = number // extent, (number % extent).astype(loop.loop_var.ty.dtype)
    body = substituted(_initialized(parallel[-1].body if parallel else nest), positions)
    body = tirx.IfThenElse(block * threads + thread < total, body, None)
    body = _bound(thread, one * threads, "threadIdx.x", body)
    return _bound(block, tirx.max((total + (threads - 1)) // threads, one), "blockIdx.x", body)


def _initialized(nest: Stmt) -> Stmt:
    """TVM starts a reduction in its first step, so one with no steps, as over an empty region, would store nothing."""
    loops, realize = [], nest
    while isinstance(realize, tirx.For):
        loops.append(realize)
        realize = realize.body
    if not isinstance(realize, s_tir.SBlockRealize):
        return nest
    block = realize.block
    if block.init is None and not loops:  # Where data decide a reduction's extent, its loops are in an outer block.
        parts = block.alloc_buffers, block.match_buffers, block.annotations
        outer = s_tir.SBlock(
            block.iter_vars, block.reads, block.writes, block.name_hint, _initialized(block.body), None, *parts
        )
        return s_tir.SBlockRealize(realize.iter_values, realize.predicate, outer)
    if block.init is None or all(isinstance(loop.extent, tirx.IntImm) and loop.extent.value for loop in loops):
        return nest
    axes = list(zip(block.iter_vars, realize.iter_values, strict=True))
    spatial = {axis.var: bound for axis, bound in axes if axis.iter_type == tirx.IterVar.DataPar}
    counters = {loop.loop_var for loop in loops}
    reduced = set(nodes_in([bound for axis, bound in axes if axis.var not in spatial], tvm.ir.Var))
    if reduced != counters or counters.intersection(nodes_in([realize.predicate, *spatial.values()], tvm.ir.Var)):
        return nest
    return tirx.SeqStmt([tirx.IfThenElse(realize.predicate, substituted(block.init, spatial), None), nest])


def _bound(var: PrimExpr, extent: PrimExpr, tag: str, body: Stmt) -> Stmt:
    axis = tirx.IterVar(None, tirx.Var("axis", "int64"), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(var, tirx.IntImm("int64", 0), extent, tirx.ForKind.THREAD_BINDING, body, axis)


def _spatial_loops(nest: Stmt) -> list[Stmt]:
    """The outer loops that are each a spatial axis of the one block inside, if it reads only its own results."""
    loops = []
    while isinstance(nest, tirx.For):
        loops.append(nest)
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize):
        return []
    block = nest.block
    for read in block.reads:
        if any(read.source.same_as(each.source) and not tvm_ffi.structural_equal(read, each) for each in block.writes):
            return []
    axes = zip(block.iter_vars, nest.iter_values, strict=True)
    spatial = [bound for axis, bound in axes if axis.iter_type == tirx.IterVar.DataPar]
    parallel: list[Stmt] = []
    for loop in loops:
        extent_varies = any(
            var.same_as(outer.loop_var) for var in tirx.analysis.undefined_vars(loop.extent) for outer in parallel
        )
        starts_at_zero = isinstance(loop.min, tirx.IntImm) and loop.min.value == 0 and loop.step is None
        if extent_varies or not starts_at_zero or not any(map(loop.loop_var.same_as, spatial)):
            break
        parallel.append(loop)
    return parallel
