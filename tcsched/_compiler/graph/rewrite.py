"""Reading and rewriting Relax dataflow blocks, one binding at a time.

A rewrite gives a variable a new value of the same type. Variables keep their identity, so nothing has to be remapped.

`relax.dpl` matches a pattern of fixed shape, and shows its callback the match alone. The rules here follow chains of
any length, and ask how often a value is read. `relax.analysis.udchain` cannot say: it counts `y + y` as one use of `y`.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.graph.blocks import blocks_of
from tcsched._compiler.graph.deferred import DeferredArray, Weight, is_deferred, recipe_of
from tcsched._compiler.graph.exprs import dtype_of, is_large, is_numpy_dtype, op_name, rebuilt
from tcsched._compiler.graph.layers import label_of
from tcsched._tvm.aliases import Expr, Pass
from tcsched._tvm.relax_nodes import dataflow_block

Rule: TypeAlias = Callable[["Graph", Expr, Expr], Expr | None]


def _keep(*_: object) -> None:
    return None


class Graph:
    """One dataflow block. Values are the rewritten ones so far; users are those of the block as it was given."""

    def __init__(self, block: relax.DataflowBlock) -> None:
        self.builder = relax.BlockBuilder()
        self.bindings = list(block.bindings)
        self._label = ""  # a new variable belongs to the layer of the binding that is being rewritten
        self._bound: Callable[[Expr], Expr | None] = self.builder.lookup_binding
        self._given = {binding.var: binding.value for binding in self.bindings if isinstance(binding, relax.VarBinding)}

    @functools.cached_property
    def _users(self) -> dict[Expr, list[Expr]]:
        users = defaultdict(list)
        for binding in self.bindings:
            for used in variables_in(binding.value):
                users[used].append(binding.var)
        return users

    def users(self, var: Expr) -> list[Expr]:
        """The variables of this block whose values read `var`, once for each time that they do."""
        return self._users.get(var, [])

    @functools.cached_property
    def places(self) -> dict[Expr, int]:
        """The number of each variable's binding."""
        return {binding.var: place for place, binding in enumerate(self.bindings)}

    def sole_user(self, var: Expr) -> Expr | None:
        users = self.users(var)
        return users[0] if len(users) == 1 and isinstance(var, relax.DataflowVar) else None

    def given(self, var: Expr) -> Expr | None:
        """The value that a variable had before this rewrite. Unlike `value`, it works for later bindings too."""
        return self._given.get(var)

    def as_given(self) -> "Graph":
        """The block before this rewrite, to be read only. Its `value` and `call` see later bindings too."""
        graph = copy.copy(self)
        graph._bound = self._given.get
        return graph

    def value(self, expr: Expr) -> Expr:
        """What an expression stands for, through any variables that merely name it."""
        while isinstance(expr, relax.Var) and expr not in self._cast_variables:
            bound = self._bound(expr)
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

    def operand(self, expr: Expr, *names: str) -> Expr | None:
        """The first argument of that call. Both methods give None for None, so a pattern is a chain of them."""
        return None if (call := self.call(expr, *names)) is None else call.args[0]

    def before(self, expr: Expr, *names: str) -> Expr:
        """The earliest tensor from which these operators alone lead to `expr`."""
        while (operand := self.operand(expr, *names)) is not None:
            expr = operand
        return expr

    def arguments(self, value: Expr) -> list[Expr]:
        """Of a call to an operator, with a tuple's fields in its place. Any other value has none."""
        args = value.args if op_name(value) else ()
        return [part for arg in args for part in getattr(self.value(arg), "fields", [arg])]

    def constant(self, expr: Expr) -> np.ndarray | None:
        """A read-only view of the constant that `expr` is, if it is one and NumPy has its dtype.

        A large one may be behind a transpose, which is folded only once its last layout is known.
        """
        value = self.value(expr)
        if op_name(value) == "permute_dims" and is_large(self.value(value.args[0])):
            array = self.constant(value.args[0])
            return None if array is None else array.transpose(value.attrs.axes and list(value.attrs.axes))
        if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm):
            return np.array(value.value)
        if not isinstance(value, tvm.ir.GenericConst) or not is_numpy_dtype(dtype_of(value)):
            return None
        return np.from_dlpack(value.value) if value.value.device == tvm.cpu() else value.value.numpy()

    def weight(self, expr: Expr) -> Weight:
        """What `constant` gives, or for a weight that is stored apart a DeferredArray, whose values are unknown."""
        if is_deferred(value := self.value(expr)) and is_numpy_dtype(dtype_of(value)):
            return DeferredArray(recipe_of(value))
        return self.constant(expr)

    def scalar(self, expr: Expr) -> float | None:
        """The one value of a constant that holds no other."""
        array = self.constant(expr)
        if array is None or not array.size:
            return None
        is_uniform = all((array[block] == array.flat[0]).all() for block in blocks_of(array.shape))
        return float(array.flat[0]) if is_uniform else None

    def emit(self, expr: Expr) -> Expr:
        """Bind `expr` before the binding that is being rewritten, so that it has a type."""
        return expr if isinstance(expr, relax.Var | tvm.ir.Constant) else self.builder.emit(expr, self._label)

    def typed(self, call: Expr) -> Expr:
        """A call on typed arguments, given its own type. Nothing is bound, not even an argument that is a call."""
        leaves = [relax.Var("argument", arg.ty) if isinstance(arg, relax.Call) else arg for arg in call.args]
        kind = self.builder.normalize(rebuilt(call, leaves)).ty
        return relax.Call(call.op, call.args, call.attrs, call.ty_args, ret_ty=kind)

    def _rewritten(self, rule: Rule, cast_rule: Rule = _keep) -> relax.DataflowBlock:
        return dataflow_block(self.builder, lambda: self._emit_bindings(rule, cast_rule))

    def _emit_bindings(self, rule: Rule, cast_rule: Rule) -> None:
        for binding in self.bindings:
            self._label = "" if label_of(binding.var) is None else binding.var.name
            offer = rule if isinstance(binding, relax.VarBinding) else cast_rule
            if (replacement := offer(self, binding.var, binding.value)) is not None:
                self._cast_variables.discard(binding.var)
                binding = relax.VarBinding(binding.var, self.builder.normalize(replacement))
            self.builder.emit_normalized(binding)


def rewrite(mod: tvm.IRModule, rule: Rule) -> tvm.IRModule:
    """Offer each binding in turn to `rule(graph, var, value)`, which gives a new value or None."""
    return tidy(rewrite_bindings(mod, rule))


def rewrite_bindings(mod: tvm.IRModule, rule: Rule, cast_rule: Rule = _keep) -> tvm.IRModule:
    """`rewrite`, leaving in what is no longer used. `cast_rule` is offered each match_cast, and must keep its check."""
    return _block_pass(lambda block: Graph(block)._rewritten(rule, cast_rule))(mod)


def with_blocks(mod: tvm.IRModule, change: Callable[[relax.DataflowBlock], relax.DataflowBlock]) -> tvm.IRModule:
    """For a change that is not to one binding at a time."""
    return _block_pass(change)(mod)


def each_binding(rule: Rule) -> Pass:
    """`rewrite` by this rule, as a pass."""
    return functools.partial(rewrite, rule=rule)


def inspect(mod: tvm.IRModule, look: Callable[[Graph, Expr, Expr], None]) -> None:
    """Show each binding to `look`, leaving the module and its variables as they are."""

    def visit(block: relax.DataflowBlock) -> relax.DataflowBlock:
        Graph(block)._rewritten(look)
        return block

    _block_pass(visit)(mod)


def relax_functions(mod: tvm.IRModule) -> dict[Expr, relax.Function]:
    return {name: each for name, each in mod.functions_items() if isinstance(each, relax.Function)}


def public_functions(mod: tvm.IRModule) -> dict[str, relax.Function]:
    """Those that a caller can name, in the order of their names."""
    functions = {name.name_hint: each for name, each in relax_functions(mod).items()}
    return {name: each for name, each in sorted(functions.items()) if name == "main" or "global_symbol" in each.attrs}


def expressions_in(mod: tvm.IRModule) -> list[Expr]:
    """Of every Relax function, each after its operands."""
    return [each for function in relax_functions(mod).values() for each in expressions_of(function)]


def expressions_of(function: relax.Function) -> list[Expr]:
    found: list[Expr] = []
    relax.analysis.post_order_visit(function, found.append)
    return found


def dtypes_in(mod: tvm.IRModule) -> set[str]:
    return {dtype_of(var) for function in relax_functions(mod).values() for var in relax.analysis.all_vars(function)}


def as_dataflow(mod: tvm.IRModule) -> tvm.IRModule:
    return tidy(relax.transform.ConvertToDataflow(min_size=1)(mod))


def tidy(mod: tvm.IRModule) -> tvm.IRModule:
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(mod))


def eliminate_common_subexprs(mod: tvm.IRModule) -> tvm.IRModule:
    """It skips a function that creates objects. `nn.KVCache` calls that pure, so two caches would become one."""
    kept = {name: each for name, each in relax_functions(mod).items() if _creates_object(each)}
    mod = relax.transform.EliminateCommonSubexpr()(mod)
    for name, function in kept.items():
        mod[name] = function
    return mod


def _creates_object(function: relax.Function) -> bool:
    def is_object(value: Expr) -> bool:
        return isinstance(value.ty, relax.AnyType)

    calls = (each for each in expressions_of(function) if op_name(each) == "call_pure_packed")
    return any(is_object(call) and not any(map(is_object, call.args[1:])) for call in calls)


def _block_pass(transform: Callable[[relax.DataflowBlock], relax.DataflowBlock]) -> Pass:
    return relax.transform.dataflowblock_pass(lambda block, *_: transform(block), opt_level=0, name="tcsched")


def variables_in(value: Expr) -> list[Expr]:
    if isinstance(value, relax.Var):
        return [value]
    if isinstance(value, relax.Call):
        return [var for arg in (value.op, *value.args) for var in variables_in(arg)]
    if isinstance(value, relax.Tuple):
        return [var for field in value.fields for var in variables_in(field)]
    if isinstance(value, relax.TupleGetItem):
        return variables_in(value.tuple_value)
    return list(relax.analysis.free_vars(value)) if isinstance(value, relax.Function | relax.If) else []
