"""Reading and rewriting Relax dataflow blocks, one binding at a time.

A rewrite gives a variable a new value of the same type. Variables keep their identity, so nothing has to be remapped.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tvm
from tvm import relax

Expr: TypeAlias = Any
Dim: TypeAlias = Any  # an int, or a TVM expression in the model's dynamic axes
Rule: TypeAlias = Callable[["Graph", Expr, Expr], Expr | None]

CONVOLUTIONS = tuple(f"nn.conv{rank}d{suffix}" for suffix in ("", "_transpose") for rank in (1, 2, 3))
PRODUCTS = ("matmul", *CONVOLUTIONS)


class Graph:
    """One dataflow block. Values are the rewritten ones so far; users are those of the block as it was given."""

    def __init__(self, block: relax.DataflowBlock) -> None:
        self.builder = relax.BlockBuilder()
        self.bindings = list(block.bindings)
        self._given = {binding.var: binding.value for binding in self.bindings if isinstance(binding, relax.VarBinding)}

    @functools.cached_property
    def _users(self) -> dict[Expr, list[Expr]]:
        users = defaultdict(list)
        for binding in self.bindings:
            for used in _variables_in(binding.value):
                users[used].append(binding.var)
        return users

    def users(self, var: Expr) -> list[Expr]:
        """The variables of this block whose values read `var`, once for each time that they do."""
        return self._users.get(var, [])

    def sole_user(self, var: Expr) -> Expr | None:
        users = self.users(var)
        return users[0] if len(users) == 1 and isinstance(var, relax.DataflowVar) else None

    def given(self, var: Expr) -> Expr | None:
        """The value that a variable had before this rewrite. Unlike `value`, it serves for later bindings too."""
        return self._given.get(var)

    def value(self, expr: Expr) -> Expr:
        """What an expression stands for, through any variables that merely name it."""
        while isinstance(expr, relax.Var) and expr not in self._cast_variables:
            bound = self.builder.lookup_binding(expr)
            if bound is None:
                break
            expr = bound
        return expr

    @functools.cached_property
    def _cast_variables(self) -> set[Expr]:
        return {binding.var for binding in self.bindings if isinstance(binding, relax.MatchCast)}

    def call(self, expr: Expr, *names: str) -> Expr | None:
        """The call that gives `expr`, if it is to one of these operators."""
        value = self.value(expr)
        return value if op_name(value) in names else None

    def constant(self, expr: Expr) -> np.ndarray | None:
        """A read-only view of the constant that `expr` is, if it is one and NumPy has its dtype."""
        value = self.value(expr)
        if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm):
            return np.array(value.value)
        if not isinstance(value, tvm.ir.GenericConst) or not is_numpy_dtype(dtype_of(value)):
            return None
        return np.from_dlpack(value.value) if value.value.device == tvm.cpu() else value.value.numpy()

    def scalar(self, expr: Expr) -> float | None:
        """The one value of a constant that holds no other."""
        array = self.constant(expr)
        return float(array.flat[0]) if array is not None and array.size and (array == array.flat[0]).all() else None

    def emit(self, expr: Expr) -> Expr:
        """Bind `expr` before the binding that is being rewritten, so that it has a type."""
        return expr if isinstance(expr, relax.Var | tvm.ir.Constant) else self.builder.emit(expr)

    def typed(self, call: Expr) -> Expr:
        """A call on typed arguments, given its own type but not bound."""
        return self.builder.normalize(call)

    def _rewritten(self, rule: Rule) -> relax.DataflowBlock:
        self.builder._begin_dataflow_block()
        for binding in self.bindings:
            replacement = rule(self, binding.var, binding.value) if isinstance(binding, relax.VarBinding) else None
            if replacement is not None:
                binding = relax.VarBinding(binding.var, self.builder.normalize(replacement))
            self.builder.emit_normalized(binding)
        return self.builder._end_block()


def rewrite(mod: tvm.IRModule, rule: Rule) -> tvm.IRModule:
    """Offer each binding in turn to `rule(graph, var, value)`, which gives a new value or None."""
    return tidy(_block_pass(lambda block: Graph(block)._rewritten(rule))(mod))


def inspect(mod: tvm.IRModule, look: Callable[[Graph, Expr, Expr], None]) -> None:
    """Show each binding to `look`, leaving the module and its variables as they are."""

    def visit(block: relax.DataflowBlock) -> relax.DataflowBlock:
        Graph(block)._rewritten(look)
        return block

    _block_pass(visit)(mod)


def dtypes_in(mod: tvm.IRModule) -> set[str]:
    functions = [function for function in mod.functions.values() if isinstance(function, relax.Function)]
    return {dtype_of(var) for function in functions for var in relax.analysis.all_vars(function)}


def tidy(mod: tvm.IRModule) -> tvm.IRModule:
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(mod))


def _block_pass(transform: Callable[[relax.DataflowBlock], relax.DataflowBlock]) -> Any:
    return relax.transform.dataflowblock_pass(
        lambda block, _mod, _context: transform(block), opt_level=0, name="tcsched"
    )


def _variables_in(value: Expr) -> list[Expr]:
    if isinstance(value, relax.Var):
        return [value]
    if isinstance(value, relax.Call):
        return [var for arg in (value.op, *value.args) for var in _variables_in(arg)]
    if isinstance(value, relax.Tuple):
        return [var for field in value.fields for var in _variables_in(field)]
    if isinstance(value, relax.TupleGetItem):
        return _variables_in(value.tuple_value)
    return list(relax.analysis.free_vars(value)) if isinstance(value, relax.Function | relax.If) else []


def op_name(value: Expr) -> str:
    """`nn.relu` for a call to `relax.nn.relu`; empty for anything but a call to an operator."""
    is_op = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    return value.op.name.removeprefix("relax.") if is_op else ""


def rebuilt(call: Expr, args: Sequence[Expr], **changes: Any) -> Expr:
    """The same operator on other arguments, with some attributes changed."""
    attrs = call.attrs
    if changes:
        info = type(attrs).__tvm_ffi_type_info__
        fields = {field.name: getattr(attrs, field.name) for field in info.fields}
        attrs = tvm.ir.make_node(info.type_key, **{**fields, **changes})
    return relax.Call(call.op, list(args), attrs, call.ty_args)


def is_tensor(expr: Expr) -> bool:
    return isinstance(expr.ty, relax.TensorType)


def dtype_of(expr: Expr) -> str:
    return str(expr.ty.dtype or "") if is_tensor(expr) else ""


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_numpy_dtype(dtype: str) -> bool:
    return dtype in ("bool", "float16", "float32", "float64") or dtype.removeprefix("u") in (
        f"int{bits}" for bits in (8, 16, 32, 64)
    )


def shape_of(expr: Expr) -> tuple[Dim, ...] | None:
    if not is_tensor(expr) or not isinstance(expr.ty.shape, relax.ShapeExpr):
        return None
    return tuple(map(simplified, expr.ty.shape.values))


def dims_of(value: Expr) -> list[Dim]:
    """The shape of a tensor that must have one."""
    shape = shape_of(value)
    if shape is None:
        raise ValueError("an input's shape depends on the model's data")
    return list(shape)


def simplified(dim: Dim) -> Dim:
    if not isinstance(dim, int | tvm.tirx.IntImm | relax.Var):
        dim = tvm.sym.Analyzer().simplify(dim)
    return dim.value if isinstance(dim, tvm.tirx.IntImm) else dim


def size_of(dims: Sequence[Dim]) -> Dim:
    return simplified(math.prod(dims))


def is_static(dims: Sequence[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def is_one(dim: Dim) -> bool:
    return isinstance(dim, int) and dim == 1


def same_shape(first: Sequence[Dim] | None, second: Sequence[Dim] | None) -> bool:
    if first is None or second is None or len(first) != len(second):
        return False
    differences = [simplified(one - other) for one, other in zip(first, second, strict=True)]
    return is_static(differences) and not any(differences)


def as_constant(array: np.ndarray, dtype: str | None = None) -> Expr:
    return relax.const(tvm.runtime.tensor(np.asarray(array, dtype, order="C")))


def cast(expr: Expr, dtype: str) -> Expr:
    """`expr`, which must have a type already, as `dtype`."""
    return expr if dtype_of(expr) == dtype else relax.op.astype(expr, dtype)
