"""The memory of a loop's steps. They share it, so a loop of any length allocates only a few times.

A function that runs in a loop gets one more parameter, its pool. That is a list with a slot for each of its storages,
and a pool for each function that it calls. A storage is allocated when a step first needs it, or needs more of it.

| The storage of | Is |
|---|---|
| a tensor that the next step reads | two slots, which the steps use in turn |
| a row of a stack | the stack's slot, at the row's offset |
| anything else | one slot |
"""

import functools
from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import relax, tirx

from tcsched._base.errors import Failed
from tcsched._compiler.codegen.copies import call_copies
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.graph.exprs import dims_of, dtype_of, op_name, simplified
from tcsched._compiler.graph.loops import STOPS_EARLY, NewState, is_loop, loops_of, row_pitch, step_of
from tcsched._compiler.graph.rewrite import relax_functions
from tcsched._compiler.graph.subgraphs import bindings_in, nested_bindings, subgraph_callee
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.vm import LIST, LIST_GET, LIST_SET
from tcsched._tvm.vm_calls import call_builtin, call_function, untyped_function


def with_pools(mod: tvm.IRModule, compilation: Compilation) -> dict[Expr, relax.Function]:
    """The functions that change or are new. They are not normalized.

    By now each allocation is a storage and a tensor in it.
    """
    pools = _Pools(mod, compilation)
    return {name: pools.rewritten(name) for name in relax_functions(mod)} | pools.helpers


class _Pools:
    def __init__(self, mod: tvm.IRModule, compilation: Compilation) -> None:
        self._mod, self._compilation = mod, compilation
        loops = loops_of(mod)
        calls = (each.value for loop in loops.values() for each in nested_bindings(mod, loop.body))
        pooled = [*loops, *(call.op for call in calls if subgraph_callee(mod, call) is not None)]
        self._slots: dict[Expr, list[Expr | None]] = {name: [] for name in pooled}  # a callee, or None for a storage
        self.helpers: dict[Expr, relax.Function] = {}
        self.rewritten = functools.cache(self._rewritten)
        self._reserve_function = functools.cache(self._add_reserve_function)

    def _rewritten(self, name: Expr) -> relax.Function:
        function, pool = self._mod[name], relax.Var("pool", relax.AnyType())

        def slot(*contents: Expr | None) -> int:
            self._slots[name] += contents
            return len(self._slots[name]) - len(contents)

        def pooled(call: Expr) -> Expr:
            if name in self._slots and op_name(call) == "memory.alloc_storage":
                return self._reserve(pool, slot(None), call.args[0].values[0])
            if call.op not in self._slots:
                return call
            if name in self._slots:
                own = call_builtin(LIST_GET, pool, relax.prim_value(slot(call.op)))
            else:
                own = self._new_pool(call.op)
            return relax.Call(call.op, [*call.args, own], ret_ty=call.ty)

        body = self._with_state_placed(function, pool, slot) if is_loop(function) else function.body
        body = tvm_ffi.structural_map(body, (relax.Call, pooled), order="post")
        params = [*function.params, *[pool] * (name in self._slots)]
        return relax.Function(params, body, function.ret_ty, function.is_pure, function.attrs)

    def _new_pool(self, name: Expr) -> Expr:
        self.rewritten(name)  # which lists its slots
        unallocated = relax.Tuple([relax.ShapeExpr([-1]), relax.prim_value(0)])
        return call_builtin(
            LIST, *(unallocated if each is None else self._new_pool(each) for each in self._slots[name])
        )

    def _with_state_placed(self, loop: relax.Function, pool: Expr, slot: Callable[..., int]) -> relax.SeqExpr:
        state, step = NewState(loop), step_of(loop)
        tensors = [call for call in state.bound.values() if op_name(call) == "memory.alloc_tensor"]
        placed: dict[Expr, Expr] = {state.variable: relax.Tuple(state.values)}

        def storage_of(tensor: Expr) -> Expr:
            storage = state.bound[tensor].args[0]
            if sum(call.args[0].same_as(storage) for call in tensors) != 1:
                raise Failed("the state of a loop shares its storage. That is a fault in tcsched.")
            return storage

        for storage in map(storage_of, state.carried):
            placed[storage] = self._reserve(pool, slot(None, None) + step % 2, state.bound[storage].args[0].values[0])
        for value in state.values:
            if (append := state.append(value)) is None:
                continue
            row = state.source(append.args[1])
            storage, shape, dtype = storage_of(row), dims_of(row), dtype_of(row)
            pitch_bytes = row_pitch(shape, dtype) * tvm.DataType(dtype).itemsize
            placed[storage] = self._reserve(pool, slot(None), append.args[2] * pitch_bytes, STOPS_EARLY in loop.attrs)
            at_offset = _tensor_in(storage, step * pitch_bytes, row.ty)
            placed[row] = call_builtin("vm.builtin.ensure_zero_offset", at_offset, result=row.ty)
            placed[state.source(value)] = _tensor_in(storage, 0, append.ty_args[0])
        bindings = (
            relax.VarBinding(each.var, placed[each.var]) if each.var in placed else each
            for each in bindings_in(loop.body)
        )
        return relax.SeqExpr([relax.BindingBlock(list(bindings))], loop.body.body)

    def _reserve(self, pool: Expr, slot: Dim, nbytes: Dim, keeps_contents: bool = False) -> Expr:
        request = relax.ShapeExpr([slot, simplified(nbytes)])
        return call_function(self._reserve_function(keeps_contents), pool, request)

    def _add_reserve_function(self, keeps_contents: bool) -> Expr:
        """It gives a slot's storage. One that is too small is replaced by one of at least twice its size."""
        slot, nbytes, held = (tirx.Var(name, "int64") for name in ("slot", "nbytes", "held"))
        pool, request = relax.Var("pool", relax.AnyType()), relax.Var("request", relax.ShapeType([slot, nbytes]))
        entry = relax.Var("entry", relax.TupleType([relax.ShapeType([held]), relax.AnyType()]))
        size, storage = relax.ShapeExpr([tirx.max(nbytes, 2 * held)]), relax.Var("storage", relax.AnyType())
        effects = [call_builtin(LIST_SET, pool, slot, relax.Tuple([size, storage]))]
        if keeps_contents:
            kind = relax.TensorType([held], "uint8")
            launch = call_copies(self._mod, self._compilation, [relax.Var("bytes", kind)], unless_failed=False).args[0]
            copy = call_builtin(launch.global_symbol, _tensor_in(entry[1], 0, kind), held, _tensor_in(storage, 0, kind))
            effects.append(relax.If(held > 0, copy, relax.op.null_value()))
        allocation = relax.VarBinding(storage, relax.op.memory.alloc_storage(size, 0, "global", "uint8"))
        bindings = [allocation, *(relax.VarBinding(relax.Var("done", relax.AnyType()), each) for each in effects)]
        grown = relax.SeqExpr([relax.BindingBlock(bindings)], storage)
        lookup = relax.MatchCast(entry, call_builtin(LIST_GET, pool, slot), entry.ty)
        body = relax.SeqExpr([relax.BindingBlock([lookup])], relax.If(nbytes > held, grown, entry[1]))
        name, function = untyped_function(
            "tcsched_reserve" + "_and_copy" * keeps_contents, [pool, request], lambda _: body
        )
        self.helpers[name] = function
        return name


def _tensor_in(storage: Expr, offset: Dim, kind: relax.TensorType) -> Expr:
    return relax.op.memory.alloc_tensor(storage, relax.prim_value(simplified(offset)), kind.shape, str(kind.dtype))
