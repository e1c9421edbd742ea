"""Sharing storage between a function's intermediate tensors."""

from collections.abc import Callable, Mapping

import tvm
import tvm_ffi
from tvm import relax

from tcsched._compiler.compilation import Compilation
from tcsched._compiler.graph.attributes import UPPER_BOUNDS
from tcsched._compiler.graph.exprs import op_name, simplified
from tcsched._compiler.graph.loops import loops_of, state_places
from tcsched._compiler.graph.rewrite import relax_functions
from tcsched._compiler.graph.subgraphs import bindings_in, is_subgraph
from tcsched._cuda.gpus.memory import most_memory_bytes
from tcsched._tvm.aliases import Expr


def plan_memory(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """TVM plans for the greatest size of each bounded axis. If that could fill the GPU, a call takes what it needs."""
    planned = _planned(mod)
    bounds = {
        name: function.attrs[UPPER_BOUNDS]
        for name, function in mod.functions_items()
        if isinstance(function, relax.Function) and UPPER_BOUNDS in function.attrs
        if _fixed_bytes(planned[name]) > most_memory_bytes(compilation.gpu) // 2
    }
    if not bounds:
        return planned
    unbounded = mod.clone()
    for name in bounds:
        unbounded[name] = mod[name].without_attr(UPPER_BOUNDS)
    planned = _planned(unbounded)
    for name, own in bounds.items():
        planned[name] = planned[name].with_attr(UPPER_BOUNDS, own)
    return planned


def _planned(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM lets a tensor use storage that only an earlier branch allocates. Each such branch gets its own."""
    mod = _planned_around_loops(mod)
    allocations: dict[Expr, Expr] = {}

    def mended(sequence: relax.SeqExpr, outer: Mapping[Expr, Expr]) -> relax.SeqExpr:
        storages, bindings = dict(outer), []
        for binding in bindings_in(sequence):
            var, value = binding.var, binding.value
            if op_name(value) == "memory.alloc_storage":
                allocations[var], storages[var] = value, var
            elif op_name(value) == "memory.alloc_tensor" and (storage := value.args[0]) in allocations:
                if storage not in storages:
                    storages[storage] = relax.Var(storage.name, storage.ty)
                    bindings.append(relax.VarBinding(storages[storage], allocations[storage]))
                args = [storages[storage], *value.args[1:]]
                binding = relax.VarBinding(var, relax.Call(value.op, args, value.attrs, value.ty_args, ret_ty=value.ty))
            elif isinstance(value, relax.If):
                sides = (mended(each, storages) for each in (value.true_branch, value.false_branch))
                binding = relax.VarBinding(var, relax.If(value.cond, *sides))
            bindings.append(binding)
        return relax.SeqExpr([relax.BindingBlock(bindings)], sequence.body)

    for name, function in relax_functions(mod).items():
        if not is_subgraph(function) and any(isinstance(each.value, relax.If) for each in bindings_in(function.body)):
            body = mended(function.body, {})
            mod[name] = relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
            mod[name] = relax.BlockBuilder(mod).normalize(mod[name])
    return mod


def _planned_around_loops(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM reuses no storage that a function has been given, since its result may lie there.

    A loop's results lie only in its own storage, or in its first state. So it is shown as two calls meanwhile: one of
    the function on that state, and one of a kernel on all its arguments.
    """
    if not (loops := loops_of(mod)):
        return relax.transform.StaticPlanBlockMemory()(mod)
    names = {name.name_hint: name for name in loops}

    def split(binding: relax.Binding) -> list[relax.Binding]:
        if not isinstance(call := binding.value, relax.Call) or call.op not in loops:
            return [binding]
        on_state = relax.Call(call.op, list(call.args)[state_places(loops[call.op])], ret_ty=call.ty)
        as_kernel = relax.Call(relax.ExternFunc(call.op.name_hint), call.args, ty_args=[call.ty], ret_ty=call.ty)
        return [relax.VarBinding(relax.Var("unused", call.ty), on_state), relax.VarBinding(binding.var, as_kernel)]

    def joined(binding: relax.Binding) -> list[relax.Binding]:
        if not isinstance(call := binding.value, relax.Call):
            return [binding]
        if (name := names.get(getattr(call.op, "global_symbol", ""))) is not None:
            return [relax.VarBinding(binding.var, relax.Call(name, call.args, ret_ty=call.ty))]
        return [] if call.op in loops else [binding]

    def with_bindings(mod: tvm.IRModule, change: Callable[[relax.Binding], list[relax.Binding]]) -> tvm.IRModule:
        def changed(block: relax.BindingBlock) -> relax.BindingBlock:
            return relax.BindingBlock([new for binding in block.bindings for new in change(binding)])

        mod = mod.clone()
        for name, function in relax_functions(mod).items():
            mod[name] = tvm_ffi.structural_map(function, (relax.BindingBlock, changed), order="post")
        return mod

    return with_bindings(relax.transform.StaticPlanBlockMemory()(with_bindings(mod, split)), joined)


def _fixed_bytes(function: relax.Function) -> int:
    sizes = []

    def look(expr: relax.Expr) -> None:
        if op_name(expr) == "memory.alloc_storage":
            sizes.append(simplified(expr.args[0].values[0]))

    relax.analysis.post_order_visit(function, look)
    # A negative size has overflowed.
    return sum(size if size >= 0 else 2**63 for size in sizes if isinstance(size, int))
