"""Reading a PrimFunc that is a row of `te.compute` stages, so that it can be fused and scheduled like any operator."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tcsched._compiler.fallback.ir.checks import Check, after, checked, is_outside
from tcsched._compiler.fallback.ir.from_tir import (
    CHECKED,
    CONDITION,
    Evaluator,
    Scalar,
    Scope,
    Untranslatable,
    dtype_of,
    evaluator,
    typed,
)
from tcsched._compiler.fallback.ir.indices import ZERO, Index, less, subscript
from tcsched._compiler.fallback.ir.reductions import reduce
from tcsched._compiler.fallback.ir.tensors import Elementwise, Indices, Loop, Read, Tensor, Window, mapped, size_of
from tcsched._compiler.fallback.ir.values import HALVES, TRUE, Value, all_of, apply, cast, widened
from tcsched._compiler.graph.checks import BAD_INDEX
from tcsched._tvm.aliases import Buffer, PrimExpr, PrimFunc, Stmt
from tcsched._tvm.walks import nodes_in

_COMBINERS = {"Add": "add", "Mul": "multiply", "Max": "maximum", "Min": "minimum"}
_READ, _AXES, _ACCUMULATORS = "read", "axes", "accumulators"  # keys of a scope, beside TVM's variables and buffers
_LARGEST_WINDOW = 256


@dataclass(frozen=True)
class _Stage:
    """One block and its loops."""

    buffers: list[Buffer]
    subscripts: list[PrimExpr | None]  # the variable of each axis of the buffers, if it has one
    taps: list[tuple[PrimExpr, Evaluator]]  # the variable and the extent of each reduction axis
    extents: list[Evaluator]
    unit_axes: list[PrimExpr]
    initial: list[Evaluator]
    lets: list[tuple[PrimExpr, Evaluator]]
    updates: list[Evaluator]
    combiner: str | None = None  # if so, `updates` holds only what is combined with the accumulator


class Definition:
    """A PrimFunc, read once for all its calls. Both steps raise `Untranslatable`."""

    def __init__(self, function: PrimFunc) -> None:
        body = function.body
        if isinstance(body, s_tir.SBlockRealize) and not body.block.iter_vars and not body.block.match_buffers:
            body = body.block.body
        self._params = list(function.params)
        tensors = (each for each in self._params if hasattr(each.ty, "shape"))
        given = {each for each in tensors if "int" in str(getattr(each.ty, "dtype", ""))}
        self._stages = [_read_stage(nest, given) for nest in _statements(body)]

    def __call__(self, args: Sequence[Tensor | Scalar], results: Sequence[Indices], variable: str) -> list[Tensor]:
        """The results, which have these shapes, and are bound to a variable of this name."""
        _require(len(args) + len(results) == len(self._params), "parameters")
        scope: dict[Any, Any] = dict(zip(self._params, args, strict=False))
        shapes = [arg.shape if isinstance(arg, Tensor) else () for arg in args] + list(results)
        for param, shape in zip(self._params, shapes, strict=True):
            for dim, extent in zip(getattr(param.ty, "shape", ()), shape, strict=False):
                if isinstance(dim, tvm.ir.Var):
                    scope.setdefault(dim, extent)
        given = dict(zip(self._params[len(args) :], results, strict=True))
        for stage in self._stages:
            _require(scope.keys().isdisjoint(stage.buffers), "a buffer that is written twice")
            shape = given.get(stage.buffers[0]) or tuple(_size(extent, scope) for extent in stage.extents)
            tensors = _tensors(stage, shape, dict(scope), variable)
            for tensor in tensors:
                _ = tensor.probe  # finds any variable or buffer that is not defined
            scope.update(zip(stage.buffers, tensors, strict=True))
        _require(all(param in scope for param in given), "a result that is not written")
        return [scope[param] for param in given]


def _statements(body: Stmt) -> list[Stmt]:
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def _size(extent: Evaluator, scope: Scope) -> Index:
    if not isinstance(size := extent(scope), Index):
        raise Untranslatable("a size")
    return size


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Untranslatable(what)


def _is(expr: PrimExpr, number: int) -> bool:
    return isinstance(expr, tirx.IntImm) and expr.value == number


def _read_stage(nest: Stmt, given: set[Any]) -> _Stage:
    """`given` has the buffers and variables that come from tensors of integers, and gains the stage's that do."""
    loops = {}
    while isinstance(nest, tirx.For) and _is(nest.min, 0) and nest.step is None:
        loops[nest.loop_var], nest = nest.extent, nest.body
    _require(isinstance(nest, s_tir.SBlockRealize) and _is(nest.predicate, 1), "a statement that is not a block")
    block = nest.block
    _require(not block.alloc_buffers and not block.match_buffers, "a block with buffers of its own")
    spatial, taps, unit_axes = {}, [], []
    for axis, bound in zip(block.iter_vars, nest.iter_values, strict=True):
        extent = None if _is(bound, 0) else loops.pop(bound, None)
        _require(extent is not None or _is(bound, 0), "an axis that is not a loop")
        if extent is None or _is(extent, 1):
            unit_axes.append(axis.var)
        elif axis.iter_type == tirx.IterVar.CommReduce:
            taps.append((axis.var, evaluator(extent)))
        else:
            spatial[axis.var] = extent
    _require(all(_is(extent, 1) for extent in loops.values()), "a loop that is not an axis")

    statements = _statements(block.body)
    lets = [each for each in statements if isinstance(each, tirx.Bind)]
    stores = statements[len(lets) :]
    initial = [] if block.init is None else _statements(block.init)
    _require(all(isinstance(each, tirx.BufferStore) for each in stores + initial) and stores, "a statement")
    buffers, written = [store.buffer for store in stores], list(stores[0].indices)
    _require(len(initial) == len(stores) if initial else len(stores) == 1 and not taps, "a block of several stores")
    _require(all(start.buffer.same_as(buffer) for start, buffer in zip(initial, buffers, strict=False)), "an init")
    for store in stores + initial:
        _require(tvm_ffi.structural_equal(store.indices, stores[0].indices), "stores to several places")
        _require(tvm_ffi.structural_equal(store.buffer.ty.shape, buffers[0].ty.shape), "buffers of several shapes")
    subscripts = _subscripts(written, list(buffers[0].ty.shape), spatial, unit_axes)
    # Where there are several accumulators, a store must not read one that an earlier store has updated.
    _require(len(stores) == 1 or all(isinstance(each.value, tvm.ir.Var) for each in stores), "dependent stores")

    for target, each in (*((each.var, each) for each in lets), *((each.buffer, each) for each in stores)):
        (given.add if _reads_any(each.value, given) else given.discard)(target)

    def read(expr: PrimExpr) -> Evaluator:
        return evaluator(expr, functools.partial(_load, buffers if initial else [], written, given))

    combiner, updates = None, [store.value for store in stores]
    update = updates[0]
    is_binary = initial and len(stores) == 1 and not lets and type(update).__name__ in _COMBINERS
    if is_binary and isinstance(update.a, tvm.ir.TensorLoad) and update.a.source.same_as(buffers[0]):
        _require(tvm_ffi.structural_equal(update.a.indices, stores[0].indices), "a recurrence")
        combiner, updates = _COMBINERS[type(update).__name__], [update.b]
    return _Stage(
        buffers,
        subscripts,
        taps,
        [evaluator(dim) for dim in buffers[0].ty.shape],
        unit_axes,
        [read(_start(each.value)) for each in initial],
        [(each.var, read(each.value)) for each in lets],
        list(map(read, updates)),
        combiner,
    )


def _start(initial: PrimExpr) -> PrimExpr:
    """TVM starts a maximum at the least finite number, which is wrong for a row of −inf."""
    if isinstance(initial, tirx.FloatImm) and abs(initial.value) == tirx.max_value(dtype_of(initial)).value:
        return tirx.FloatImm(dtype_of(initial), initial.value * float("inf"))
    return initial


def _subscripts(written: list[PrimExpr], shape: list[PrimExpr], spatial: dict[Any, Any], unit: list[Any]) -> list[Any]:
    """Each element must be written exactly once."""
    subscripts = []
    for each, dim in zip(written, shape, strict=True):
        if (extent := spatial.pop(each, None)) is None:
            _require(_is(dim, 1) and (_is(each, 0) or any(map(each.same_as, unit))), "a store to part of a buffer")
        else:
            _require(tvm.sym.Analyzer().can_prove_equal(extent, dim), "a store to part of a buffer")
        subscripts.append(None if extent is None else each)
    _require(not spatial, "an element that is written several times")
    return subscripts


def _load(
    accumulators: list[Buffer], written: list[PrimExpr], given: set[Any], load: PrimExpr, conditional: bool
) -> Evaluator:
    buffer = load.source
    for number, accumulator in enumerate(accumulators):
        if buffer.same_as(accumulator):
            _require(tvm_ffi.structural_equal(list(load.indices), written), "a recurrence")
            return lambda scope: _defined(scope, _ACCUMULATORS)[number]
    read_load = functools.partial(_load, accumulators, written, given)
    subscripts = [evaluator(each, read_load, conditional) for each in load.indices]
    # TVM's own definitions read out of bounds at positions that they work out, and then discard what they read.
    are_checked = [bool(given) and _reads_any(each, given) and not _is_clamped(each) for each in load.indices]

    def evaluate(scope: Scope) -> Value:
        tensor, at, guard, checks = _defined(scope, buffer), [], TRUE, []
        for each, is_checked, extent in zip(subscripts, are_checked, tensor.shape, strict=True):
            position = each(scope)
            if isinstance(position, Value):
                if is_checked:
                    # An importer's gather from an empty axis has its own check, which knows its branch.
                    fails = all_of(scope[CONDITION](), less(0, extent), is_outside(position, extent * -1, extent))
                    checks.append(scope[CHECKED](position, fails, BAD_INDEX))
                position, guard = subscript(position, extent), all_of(guard, less(0, extent))
            elif conditional and (position, extent) not in scope[_AXES]:  # an axis is in bounds if its element is
                guard = all_of(guard, less(-1, position), less(position, extent))
            at.append(position)
        return after(scope[_READ](tensor, at, guard), *checks)

    return evaluate


def _reads_any(expr: PrimExpr, variables: set[Any]) -> bool:
    return not variables.isdisjoint(nodes_in(expr, tvm.ir.Var))


def _is_clamped(subscript: PrimExpr) -> bool:
    """Then the function has said itself what an index out of range means."""
    while isinstance(subscript, tirx.Cast):
        subscript = subscript.value
    return isinstance(subscript, tirx.Min | tirx.Max | tirx.FloorMod)


def _defined(scope: Scope, key: Any) -> Any:
    _require(key in scope, "a buffer that is read before it is written")
    return scope[key]


def _tensors(stage: _Stage, shape: Indices, outer: Scope, variable: str) -> list[Tensor]:
    dtypes = [dtype_of(buffer) for buffer in stage.buffers]
    window = tuple(_size(extent, outer) for _, extent in stage.taps)

    def evaluate(
        parts: list[Evaluator], read: Read, at: Indices, tap: Indices = (), accumulators: Sequence[Value] = ()
    ) -> list[Value]:
        scope = {**outer, **dict.fromkeys(stage.unit_axes, ZERO), _READ: read, _AXES: set(zip(at, shape, strict=True))}
        scope[CONDITION] = lambda: TRUE
        scope[CHECKED] = lambda x, fails, failure: checked(read, x, fails, Check(variable, failure))
        scope.update(zip(stage.subscripts, at, strict=True))
        scope.update(zip((var for var, _ in stage.taps), tap, strict=False))
        if accumulators:
            scope[_ACCUMULATORS] = accumulators
        for var, bound in stage.lets if parts is stage.updates else ():
            scope[var] = bound(scope)
        return [typed(part(scope), dtype) for part, dtype in zip(parts, dtypes, strict=True)]

    if not stage.initial:
        return [Elementwise(shape, dtypes[0], lambda read, at: evaluate(stage.updates, read, at)[0])]
    if (combiner := stage.combiner) is None:
        loop = Loop(
            window,
            lambda read, at: evaluate(stage.initial, read, at),
            lambda read, at, tap, accumulators: evaluate(stage.updates, read, at, tap, accumulators),
        )
        return [Window(shape, dtype, loop, number) for number, dtype in enumerate(dtypes)]

    def term(read: Read, point: Indices) -> Value:
        (x,) = evaluate(stage.updates, read, point[: len(shape)], point[len(shape) :])
        is_rounded_product = x.dtype in HALVES and x.op == "cast" and x.args[0].op == "multiply"
        return x.args[0] if is_rounded_product else widened(x)

    start = Elementwise(shape, dtypes[0], lambda read, at: evaluate(stage.initial, read, at)[0])
    total = reduce(combiner, shape + window, len(window), term, serial=size_of(window).high <= _LARGEST_WINDOW)
    return [mapped(dtypes[0], lambda x, first: cast(apply(combiner, x, first), dtypes[0]), total, start)]
