"""The passes that put the new values of a model's state, and of the inputs that it changes, in their memory.

Rows are written where they belong, once the old value has had its last reader. Any other new value is computed apart.
The call's last launch copies those, unless a check has failed, so a call that fails does not advance the state.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import tvm
from tvm import relax

from tcsched._base.errors import Failed
from tcsched._compiler.codegen.copies import MOST_COPIES, call_copies
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.graph.exprs import RESHAPES, memory_source, op_name
from tcsched._compiler.graph.layers import bindings_of
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._compiler.graph.state import IN_PLACE, WRITE_ROWS, Changes, in_place, scatter_rows
from tcsched._tvm.aliases import Expr


def split_row_writes(mod: tvm.IRModule, _: Compilation) -> tvm.IRModule:
    """Into what the fallback has a kernel for, and where that kernel's output lies."""

    def split(graph: Graph, _var: Expr, call: Expr) -> Expr | None:
        return in_place(call.args[0], graph.emit(scatter_rows(call))) if op_name(call) == WRITE_ROWS else None

    return rewrite(mod, split) if Changes.of(mod).updated else mod


def order_writes(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """Afterwards each `in_place` may overwrite its buffer, and `main` returns its outputs alone."""
    if not (updated := Changes.of(mod).updated):
        return mod
    mod = relax.transform.ToNonDataflow()(mod)
    main = mod["main"]
    body = _Body(main, compilation, mod)
    results = list(body.value(main.body.body).fields)
    outputs, new_values = results[: -len(updated)], results[-len(updated) :]
    updates = {main.params[at]: value for at, value in zip(updated, new_values, strict=True)}
    body.write_rows(outputs, updates)
    outputs = body.commit(outputs, updates)
    result = outputs[0] if len(outputs) == 1 else relax.Tuple(outputs)
    sequence = relax.BlockBuilder(mod).normalize(relax.SeqExpr([relax.BindingBlock(body.bindings)], result))
    mod["main"] = relax.Function(main.params, sequence, None, main.is_pure, main.attrs)
    return mod


def write_in_place(mod: tvm.IRModule) -> tvm.IRModule:
    """Once each output has an allocation of its own, its buffer takes the place of that."""
    if not Changes.of(mod).updated:
        return mod
    main = mod["main"]
    bindings = bindings_of(main)
    values = {binding.var: binding.value for binding in bindings}

    def allocation(expr: Expr) -> Expr:
        value = values[expr] if isinstance(expr, relax.Var) else expr
        if isinstance(value, relax.TupleGetItem):
            return allocation(values[allocation(value.tuple_value)].fields[value.index])
        return allocation(value) if isinstance(value, relax.Var) else expr

    replaced: dict[Expr, Expr] = {}
    for var, value in values.items():
        if op_name(value) == IN_PLACE:
            buffer, stored = value.args
            if allocation(stored) in replaced:
                raise Failed("one output of a kernel is written into two buffers. That is a fault in tcsched.")
            replaced |= {allocation(stored): buffer, var: stored}
    bindings = [relax.VarBinding(each.var, replaced[each.var]) if each.var in replaced else each for each in bindings]
    sequence = relax.BlockBuilder(mod).normalize(relax.SeqExpr([relax.BindingBlock(bindings)], main.body.body))
    mod = mod.clone()
    mod["main"] = relax.Function(main.params, sequence, main.ret_ty, main.is_pure, main.attrs)
    return mod


class _Body:
    """A function's bindings, in the order in which they run.

    A version is a parameter or the result of an `in_place`. Its memory may be overwritten by the next version.
    """

    def __init__(self, function: relax.Function, compilation: Compilation, mod: tvm.IRModule) -> None:
        self.bindings = bindings_of(function)
        self._params, self._builder = set(function.params), relax.BlockBuilder(mod)
        self._values = {binding.var: binding.value for binding in self.bindings}
        self._call_copies = functools.partial(call_copies, mod, compilation)
        self._operands = {var: relax.analysis.free_vars(value) for var, value in self._values.items()}
        self._held: dict[Expr, set[Expr]] = {param: {param} for param in function.params}
        self._readers: dict[Expr, list[Expr]] = defaultdict(list)
        for var, value in self._values.items():
            held = self._versions_in(value)
            is_kernel = op_name(value).startswith("call_")
            self._held[var] = {var} if op_name(value) == IN_PLACE else set() if is_kernel else held
            # A write reads the version before it when its kernel runs.
            reader = self._kernel_of(var) if op_name(value) == IN_PLACE else var
            for version in () if _is_view(value) else held:
                self._readers[version].append(reader)

    def value(self, expr: Expr) -> Expr:
        while isinstance(expr, relax.Var) and expr in self._values:
            expr = self._values[expr]
        return expr

    def write_rows(self, outputs: Sequence[Expr], updates: dict[Expr, Expr]) -> None:
        """A write goes to a copy if the old value is needed after it, or if it is not on the way to the new one."""
        writes = [var for var, value in self._values.items() if op_name(value) == IN_PLACE]
        for write in writes:
            buffer = self._values[write].args[0]
            self._run_before(self._kernel_of(write), [buffer, *self._readers[self._source(buffer)]])
        returned = self._versions_in(relax.Tuple([*outputs, *updates.values()]))
        kept = {
            each for param, new in updates.items() if (chain := self._chain(new))[-1].same_as(param) for each in chain
        }
        places = {binding.var: at for at, binding in enumerate(self.bindings)}
        for write in writes:
            (buffer, stored), kernel = self._values[write].args, self._kernel_of(write)
            version = self._source(buffer)
            late = [reader for reader in self._readers[version] if places[reader] >= places[kernel]]
            is_scratch = version not in self._params and op_name(self._values.get(version)) != IN_PLACE
            if len(late) != 1 or version in returned or write not in kept or is_scratch:
                (copy,) = self._copies([buffer], self._place_of(kernel))
                self._values[write] = self._builder.normalize(in_place(copy, stored))
                self.bindings[self._place_of(write)] = relax.VarBinding(write, self._values[write])

    def commit(self, outputs: Sequence[Expr], updates: dict[Expr, Expr]) -> list[Expr]:
        """Copy each new value that is not in its parameter's memory yet. Gives the outputs."""
        pending = {param: new for param, new in updates.items() if not self._chain(new)[-1].same_as(param)}

        def saved(value: Expr) -> Expr:
            """What lies in a parameter's memory must be out of it before that is overwritten."""
            if not any(self._chain(version)[-1] in pending for version in self._versions_in(value)):
                return value
            if isinstance(whole := self.value(value), relax.Tuple):
                return relax.Tuple(list(map(saved, whole.fields)))
            return self._copies([value], len(self.bindings))[0]

        outputs, pairs = list(map(saved, outputs)), [(param, saved(new)) for param, new in pending.items()]
        for first in range(0, len(pairs), MOST_COPIES):
            params, sources = zip(*pairs[first : first + MOST_COPIES], strict=True)
            for param, copy in zip(params, self._copies(sources, len(self.bindings), unless_failed=True), strict=True):
                self._bind(in_place(param, copy), len(self.bindings))
        return outputs

    def _versions_in(self, value: Expr) -> set[Expr]:
        return set().union(*(self._held.get(var, ()) for var in relax.analysis.free_vars(value)))

    def _source(self, expr: Expr) -> Expr:
        """The variable that gives `expr` its memory: a parameter, a write, or a kernel's result."""
        return memory_source(expr, self._values)

    def _chain(self, expr: Expr) -> list[Expr]:
        """The writes that lead to `expr`, from the last, and then what the first of them writes into."""
        chain = [self._source(expr)]
        while op_name(self._values.get(chain[-1])) == IN_PLACE:
            chain.append(self._source(self._values[chain[-1]].args[0]))
        return chain

    def _kernel_of(self, write: Expr) -> Expr:
        stored = self._source(self._values[write].args[1])
        value = self._values[stored]
        return self._source(value.tuple_value) if isinstance(value, relax.TupleGetItem) else stored

    def _place_of(self, var: Expr) -> int:
        return next(at for at, binding in enumerate(self.bindings) if binding.var.same_as(var))

    def _run_before(self, kernel: Expr, wanted: Sequence[Expr]) -> None:
        """Move those of `wanted` that do not depend on the kernel ahead of it, with all that they depend on."""
        at = self._place_of(kernel)
        later, dependents, operands = self.bindings[at + 1 :], {kernel}, {}
        casts: list[Expr] = []
        if not (moved := set(wanted).intersection(binding.var for binding in later)):
            return
        for binding in later:
            operands[binding.var] = [*self._operands[binding.var], *casts]  # a cast may define sizes
            casts += [binding.var] * isinstance(binding, relax.MatchCast)
            if not dependents.isdisjoint(operands[binding.var]):
                dependents.add(binding.var)
        moved -= dependents
        for binding in reversed(later):
            moved.update(operands[binding.var] if binding.var in moved else ())
        ahead, behind = ([each for each in later if (each.var in moved) == side] for side in (True, False))
        self.bindings[at:] = [*ahead, self.bindings[at], *behind]

    def _copies(self, tensors: Sequence[Expr], at: int, *, unless_failed: bool = False) -> list[Expr]:
        """A copy of each, made by one launch at this place among the bindings."""
        result = self._bind(self._call_copies(tensors, unless_failed), at)
        if len(tensors) == 1:
            return [result]
        return [self._bind(relax.TupleGetItem(result, number), at + 1 + number) for number in range(len(tensors))]

    def _bind(self, value: Expr, at: int) -> Expr:
        value = self._builder.normalize(value)
        var = relax.Var("state", value.ty)
        self._values[var] = value
        self.bindings.insert(at, relax.VarBinding(var, value))
        return var


def _is_view(value: Expr) -> bool:
    return isinstance(value, relax.Var | relax.Tuple | relax.TupleGetItem) or op_name(value) in RESHAPES
