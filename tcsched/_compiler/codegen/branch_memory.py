"""The pass that lets the branches of all a model's Ifs share the storage for their intermediate tensors.

TVM plans each function alone, so a model with an If around each layer would hold the workspace of every layer.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable

import tvm
import tvm_ffi
from tvm import relax

from tcsched._base.sizes import Size, Symbolic, maximum
from tcsched._compiler.codegen.control_flow import of_input_sizes
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.graph.exprs import op_name, simplified
from tcsched._compiler.graph.shape_checks import sizes_in
from tcsched._compiler.graph.subgraphs import (
    OF_A_CHOICE,
    bindings_in,
    nested_bindings,
    subgraph_callee,
    subgraphs_of,
)
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._tvm.aliases import Expr
from tcsched._tvm.sizes import as_tir


def share_between_branches(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """`main` allocates a few storages, and passes them down to each branch as its last parameters."""
    if not subgraphs_of(mod):
        return mod
    sharing, main = _Sharing(mod, compilation), mod["main"]
    sizes = sharing.wanted_by(main.body)
    if not sharing.saves:
        return mod
    axes = {axis.name: axis for param in main.params for axis in sizes_in(param.ty)}
    variables = {shown: axes[name] for name, shown in compilation.axes.items() if name in axes}
    allocations = (
        relax.op.memory.alloc_storage(relax.ShapeExpr([as_tir(size, variables)]), 0, "global", "uint8")
        for size in sizes
    )
    bindings = [relax.VarBinding(relax.Var("storage", relax.AnyType()), each) for each in allocations]
    body = sharing.given(main.body, [each.var for each in bindings], {})
    body = relax.SeqExpr([relax.BindingBlock(bindings), *body.blocks], body.body)
    sharing.update(mod.get_global_var("main"), [], body)
    return sharing.builder.get()


class _Sharing:
    def __init__(self, mod: tvm.IRModule, compilation: Compilation) -> None:
        self._mod, self._axes, self._ranges = mod, compilation.axes, AxisRanges.of(mod)
        self.builder = relax.BlockBuilder(mod)
        self.saves = False  # whether two Ifs that one call may reach both want storage
        values = (each.value for each in nested_bindings(mod, mod["main"].body))
        self._callers = Counter(value.op for value in values if subgraph_callee(mod, value) is not None)
        self._own: dict[Expr, dict[Expr, Size]] = {}  # of each function: the size of each storage that it gives up
        self._counts: dict[Expr, int] = {}  # of the storages that it takes, for itself and then for its callees

    def wanted_by(self, sequence: relax.SeqExpr) -> list[Size]:
        """The sizes of the storages that its Ifs need. One ends before the next begins."""
        wanted = [sizes for each in bindings_in(sequence) if (sizes := self._wanted(each.value))]
        self.saves |= len(wanted) > 1
        return _largest_of(wanted)

    def _wanted(self, value: Expr) -> list[Size]:
        if isinstance(value, relax.If):
            sides = [self.wanted_by(value.true_branch), self.wanted_by(value.false_branch)]
            if (test := of_input_sizes(value.cond, self._axes)) is None:
                return _largest_of(sides)
            return [Symbolic("select", (test, *pair)) for pair in itertools.zip_longest(*sides, fillvalue=0)]
        callee = subgraph_callee(self._mod, value)
        if callee is None or OF_A_CHOICE not in callee.attrs or self._callers[value.op] > 1:
            return []
        storages = (each for each in bindings_in(callee.body) if op_name(each.value) == "memory.alloc_storage")
        nbytes = {each.var: simplified(each.value.args[0].values[0]) for each in storages}
        largest_first = sorted(nbytes, key=lambda var: -self._ranges.nominal(nbytes[var]))
        own = {var: size for var in largest_first if (size := of_input_sizes(nbytes[var], self._axes)) is not None}
        # At sizes that a branch does not fit, one may be negative.
        sizes = [*(maximum(size, 0) for size in own.values()), *self.wanted_by(callee.body)]
        self._own[value.op], self._counts[value.op] = own, len(sizes)
        return sizes

    def given(self, sequence: relax.SeqExpr, storages: list[Expr], own: dict[Expr, Expr]) -> relax.SeqExpr:
        """With `storages` passed on to its callees, and `own` in place of the storages that it allocated."""

        def passed(call: Expr) -> Expr:
            if not (count := self._counts.get(call.op)):
                return call
            params = [relax.Var("storage", relax.AnyType()) for _ in range(count)]
            taken = dict(zip(self._own[call.op], params, strict=False))
            self.update(call.op, params, self.given(self._mod[call.op].body, params[len(taken) :], taken))
            return relax.Call(call.op, [*call.args, *storages[:count]], call.attrs, call.ty_args, ret_ty=call.ty)

        def rebound(binding: relax.VarBinding) -> relax.VarBinding:
            return relax.VarBinding(binding.var, own[binding.var]) if binding.var in own else binding

        return tvm_ffi.structural_map(sequence, [(relax.Call, passed), (relax.VarBinding, rebound)], order="post")

    def update(self, name: Expr, params: list[Expr], body: relax.SeqExpr) -> None:
        old = self._mod[name]
        function = relax.Function([*old.params, *params], body, old.ret_ty, old.is_pure, old.attrs)
        self.builder.update_func(name, self.builder.normalize(function))


def _largest_of(lists: Iterable[list[Size]]) -> list[Size]:
    return [functools.reduce(maximum, dict.fromkeys(sizes)) for sizes in itertools.zip_longest(*lists, fillvalue=0)]
