"""Taking matmuls out of a loop: those that every step would repeat, and those of one row of a tensor by a weight.

The second kind becomes one large matmul of the whole tensor, of whose result each step takes a row.
"""

import functools
from dataclasses import dataclass

import tvm
from tvm import relax

from tcsched._compiler.frontend.ops.conditions import host_number
from tcsched._compiler.frontend.ops.loop_body import LoopBody
from tcsched._compiler.frontend.ops.tensors import reshaped, transposed
from tcsched._compiler.frontend.values import current_builder, emit, same_extent
from tcsched._compiler.graph.checks import CHECK_INDEX, CHECK_NONZERO
from tcsched._compiler.graph.exprs import GEMMS, RESHAPES, dims_of, op_name, rebuilt, same_shape, shape_of
from tcsched._compiler.graph.layers import begin_layer, layer_begun_by
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.walks import substituted

_ELEMENTWISE = ("astype", "add", "subtract", "multiply", "divide", "negative", "nn.relu", "sigmoid", "tanh")
_MOST_ROWS_A_STEP = 4


@dataclass(frozen=True)
class _Row:
    """A value of the step is `whole[position]`."""

    whole: Expr
    position: Expr


def hoist_matmuls(layer: str, body: LoopBody, params: list[Expr], limit: Dim | None) -> None:
    """They are emitted where the loop will be. It carries `params`, and takes up to `limit` steps."""
    hoister, builder, own_layer = _Hoister(body, params, limit), current_builder(), layer
    for at, binding in enumerate(body.bindings):
        own_layer = begun.name if (begun := layer_begun_by(binding)) else own_layer
        if op_name(binding.value) in GEMMS and hoister.can_replace(binding.var):
            begin_layer(builder, own_layer)  # by which `--keep` and the report know it
            body.bindings[at] = relax.VarBinding(binding.var, builder.normalize(hoister.replacement(binding.var)))
            begin_layer(builder, layer)


class _Hoister:
    def __init__(self, body: LoopBody, params: list[Expr], limit: Dim | None) -> None:
        self._body, self._limit = body, limit
        self._values = {binding.var: binding.value for binding in body.bindings}
        self._varying = set(params)
        self._rows: set[Expr] = set()
        for binding in body.bindings:
            if isinstance(binding, relax.MatchCast) or not self._is_invariant(binding.value):
                self._varying.add(binding.var)
                if isinstance(binding, relax.VarBinding) and self._is_a_row(binding.var, binding.value):
                    self._rows.add(binding.var)
        self._outside, self._row = functools.cache(self._emit_outside), functools.cache(self._emit_row)

    def can_replace(self, var: Expr) -> bool:
        return var not in self._varying or var in self._rows

    def replacement(self, var: Expr) -> Expr:
        if var not in self._varying:
            return self._outside(var)
        return relax.op.take(self._row(var).whole, self._row(var).position, 0, mode="clip")

    def _is_invariant(self, value: Expr) -> bool:
        """A check stays, since a loop may take no step."""
        if isinstance(value, relax.Call) and op_name(value) in ("", CHECK_INDEX, CHECK_NONZERO, "tensor_to_shape"):
            return False
        read = relax.analysis.free_vars(value)
        sizes = [*relax.analysis.free_symbolic_vars(value), *filter(tvm.ir.is_prim_expr, read)]
        return self._varying.isdisjoint(read) and all(map(self._body.is_invariant, sizes))

    def _is_a_row(self, var: Expr, call: Expr) -> bool:
        name, shape = op_name(call), shape_of(var)
        if shape is None or not all(map(self._body.is_invariant, shape)):
            return False
        if name == "take":
            return call.args[0] not in self._varying and self._goes_along(call)
        if name == "matmul":
            weight = call.args[1]
            return call.args[0] in self._rows and weight not in self._varying and weight.ty.ndim == 2
        if name in RESHAPES:
            return call.args[0] in self._rows
        varying = [each for each in call.args if each in self._varying] if name in _ELEMENTWISE else []
        return len(varying) == 1 and varying[0] in self._rows and same_shape(dims_of(varying[0]), shape)

    def _goes_along(self, take: Expr) -> bool:
        """Whether the steps may read much of the axis. They read few rows of a table, and data chooses those."""
        x, position = take.args
        if take.attrs.axis is None or take.attrs.mode != "clip":
            return False
        if not tvm.ir.is_prim_expr(position):
            check: Expr = self._values.get(position)
            if position.ty.ndim or host_number(check.args[0] if op_name(check) == CHECK_INDEX else position) is None:
                return False
        extent = dims_of(x)[int(take.attrs.axis)]
        if self._limit is None or same_extent(extent, self._limit):
            return True
        return not self._body.relations.proves_not_negative(extent // _MOST_ROWS_A_STEP - self._limit)

    def _emit_outside(self, expr: Expr) -> Expr:
        if expr not in self._values:
            return expr
        value = self._values[expr]
        return emit(substituted(value, {each: self._outside(each) for each in relax.analysis.free_vars(value)}))

    def _emit_row(self, var: Expr) -> _Row:
        call = self._values[var]
        if op_name(call) == "take":
            x = self._outside(call.args[0])
            axis = int(call.attrs.axis) % x.ty.ndim
            return _Row(transposed(x, [axis, *(other for other in range(x.ty.ndim) if other != axis)]), call.args[1])
        row = self._row(next(each for each in call.args if each in self._rows))
        if op_name(call) in RESHAPES:
            return _Row(reshaped(row.whole, [dims_of(row.whole)[0], *dims_of(var)]), row.position)
        args = [row.whole if each in self._rows else self._outside(each) for each in call.args]
        return _Row(emit(rebuilt(call, args)), row.position)
