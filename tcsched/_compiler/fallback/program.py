"""A dataflow block's bindings as tensors."""

import re
from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tcsched._compiler.fallback.ir.from_tir import Untranslatable, evaluator
from tcsched._compiler.fallback.ir.indices import Index, size_variable
from tcsched._compiler.fallback.ir.prim_funcs import Definition
from tcsched._compiler.fallback.ir.tensors import Elementwise, Indices, Tensor, mapped, size_of
from tcsched._compiler.fallback.ir.values import DTYPES, Value, constant
from tcsched._compiler.fallback.operators import DEFINITIONS
from tcsched._compiler.fallback.operators.call import OperatorCall
from tcsched._compiler.graph.exprs import dtype_of, is_constant, is_float, is_numpy_dtype, op_name
from tcsched._compiler.graph.state import IN_PLACE
from tcsched._tvm.aliases import Expr, PrimExpr

_UNBOUNDED = 2**40


class Sizes(dict[Any, Index]):
    """Each of the model's dynamic axes, made when it is first looked up."""

    def __init__(self, upper_bounds: Mapping[str, int]) -> None:
        self._upper_bounds = upper_bounds
        self.variables: dict[Value, PrimExpr] = {}
        self._scaled: dict[tvm_ffi.StructuralKey, PrimExpr] = {}

    def get(self, var: Any, _: Any = None) -> Any:
        if var not in self:
            self[var] = size_variable(self._upper_bounds.get(var.name, _UNBOUNDED))
            self.variables.update(dict.fromkeys(self[var].factors(), var))
        return self[var]

    def shape(self, expr_or_type: Any) -> Indices:
        kind = expr_or_type if isinstance(expr_or_type, relax.TensorType) else expr_or_type.ty
        if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
            raise Untranslatable("an unknown shape")
        dims = [evaluator(self._in_integers(dim))(self) for dim in kind.shape.values]
        if str(kind.dtype) not in DTYPES or not all(isinstance(dim, Index) for dim in dims):
            raise Untranslatable("a dtype or a size")
        return tuple(dim.within(0, dim.high) for dim in dims)  # type: ignore[union-attr]

    def _in_integers(self, dim: PrimExpr) -> PrimExpr:
        """A part that is worked out in floats, as for an image scaled by 1.7, is an axis that the host computes."""

        def as_axis(cast: PrimExpr) -> PrimExpr:
            if is_float(str(cast.ty.dtype)) or not is_float(str(cast.value.ty.dtype)):
                return cast
            axis = self._scaled.setdefault(tvm_ffi.StructuralKey(cast), tvm.tirx.Var("scaled", cast.ty.dtype))
            self.variables.update(dict.fromkeys(self.get(axis).factors(), cast))
            return axis

        is_plain = isinstance(dim, tvm.tirx.IntImm | tvm.ir.Var)
        return dim if is_plain else tvm_ffi.structural_map(dim, (tvm.tirx.Cast, as_axis), order="pre")


def without_reshapes(tensor: Tensor) -> Tensor:
    while isinstance(tensor, Elementwise) and tensor.is_reshape:
        (tensor,) = tensor.sources
    return tensor


class TensorProgram:
    def __init__(self, block: relax.DataflowBlock, mod: tvm.IRModule, sizes: Sizes) -> None:
        self.bindings, self.sizes, self._mod = list(block.bindings), sizes, mod
        self.computed: dict[Expr, Any] = {}  # a tensor, or a list of them, for each variable that we can compute
        self.inputs: dict[Expr, Tensor] = {}  # for each other variable or constant that those read
        self.tensors: list[Tensor] = []  # that are computed, in order
        self.operators: dict[int, str] = {}
        self._definitions: dict[Expr, Definition] = {}
        self._shared: dict[object, Any] = {}
        self._in_block = {binding.var for binding in self.bindings}
        self._foreign: set[Tensor] = set()
        self._returned = self._returned_variables()
        for position, binding in enumerate(self.bindings):
            if isinstance(binding, relax.VarBinding):
                try:
                    self._define(position, binding.var, binding.value)
                except Untranslatable:
                    continue  # The binding stays. If it needs a kernel, that gets the plain schedule and is reported.

    def parts_read_before(self, position: int) -> list[Expr]:
        """If this binding overwrites a buffer, what was taken from that earlier. Inlined, it would be read too late."""
        if op_name(write := self.bindings[position].value) != IN_PLACE or write.args[0] not in self.inputs:
            return []
        buffer, earlier = self.inputs[write.args[0]], (each.var for each in self.bindings[:position])
        results = {
            var: without_reshapes(self.computed[var]) for var in earlier if isinstance(self.computed.get(var), Tensor)
        }
        return [var for var, each in results.items() if buffer in each.sources and each.size.high < buffer.size.high]

    def _returned_variables(self) -> set[Expr]:
        returned = {var for var in self._in_block if not isinstance(var, relax.DataflowVar)}
        for binding in reversed(self.bindings):
            if binding.var in returned and isinstance(binding.value, relax.Tuple):
                returned.update(binding.value.fields)
        return returned

    def _define(self, position: int, var: Expr, value: Expr) -> None:
        if isinstance(value, relax.TupleGetItem) and value.tuple_value in self.computed:
            if not isinstance(result := self.computed[value.tuple_value][value.index], Tensor):
                return
        elif isinstance(value, relax.Tuple) or (isinstance(value, relax.Var) and value in self.computed):
            self.computed[var] = self._argument(value)
            return
        elif (name := op_name(value)) in DEFINITIONS or name == "call_tir":
            is_tuple = isinstance(var.ty, tvm.ir.TupleType)
            types = list(var.ty.fields) if is_tuple else [var.ty]
            results = self._results(var, value, list(map(self.sizes.shape, types)), [str(each.dtype) for each in types])
            result = results if is_tuple else results[0]
            shown = re.sub(r"^tir_|\d+$", "", value.args[0].name_hint) if name == "call_tir" else name
            self.operators[position] = shown
        else:
            return
        if isinstance(result, Tensor) and var in self._returned and without_reshapes(result) in self._foreign:
            result = mapped(result.dtype, lambda each: each, result)  # the caller must not get a view of its input
        for tensor in result if isinstance(result, list) else [result]:
            self._adopt(tensor, position)
        self.computed[var] = result

    def _results(self, var: Expr, call: Expr, shapes: list[Indices], dtypes: list[str]) -> list[Tensor]:
        if (name := op_name(call)) != "call_tir":
            args = list(map(self._argument, call.args))
            results = DEFINITIONS[name](OperatorCall(args, call.attrs, shapes, dtypes, self._shared, var.name))
            return results if isinstance(results, list) else [results]
        if call.args[0] not in self._definitions:
            function = self._mod[call.args[0]]
            if not isinstance(function, tvm.tirx.PrimFunc) or function.attrs.get("tirx.is_host_func"):
                raise Untranslatable("a function for the host")
            self._definitions[call.args[0]] = Definition(function)
        return self._definitions[call.args[0]](self._argument(call.args[1]), shapes, var.name)

    def _argument(self, expr: Expr) -> Any:
        if isinstance(expr, relax.Tuple):
            return list(map(self._argument, expr.fields))
        if isinstance(expr.ty, relax.ShapeType):
            return None
        if isinstance(expr, tvm.ir.StringImm):
            return str(expr.value)
        if tvm.ir.is_prim_expr(expr):
            return evaluator(expr)(self.sizes)
        if expr in self.computed:
            return self.computed[expr]
        if expr not in self.inputs:
            shape, dtype = self.sizes.shape(expr), dtype_of(expr)
            if is_constant(expr) and is_numpy_dtype(dtype) and size_of(shape) == 1:
                number = constant(expr.value.numpy().item(), dtype)
                return Elementwise(shape, dtype, lambda *_: number)
            self.inputs[expr] = Tensor(shape, dtype)
            if expr not in self._in_block:
                self._foreign.add(self.inputs[expr])
        return self.inputs[expr]

    def _adopt(self, tensor: Tensor, position: int) -> None:
        if type(tensor) is not Tensor and tensor.origin < 0:
            for source in tensor.sources:
                self._adopt(source, position)
            tensor.origin = position
            self.tensors.append(tensor)
