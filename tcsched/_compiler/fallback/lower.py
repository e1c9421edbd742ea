"""Replacing a dataflow block's operators by calls to fused kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import tvm
from tvm import relax

from tcsched._compiler.fallback.fusion import Planner, PlanStep, choose_members
from tcsched._compiler.fallback.ir.from_tir import size_as_tir
from tcsched._compiler.fallback.ir.indices import Index
from tcsched._compiler.fallback.ir.tensors import Gemm, Tensor, size_of
from tcsched._compiler.fallback.ir.values import itemsize
from tcsched._compiler.fallback.kernels import Fusion, write_kernel
from tcsched._compiler.fallback.last_block import with_last_blocks
from tcsched._compiler.fallback.program import Sizes, TensorProgram, without_reshapes
from tcsched._compiler.fallback.report import FallbackLaunch
from tcsched._compiler.graph.exprs import same_shape, shape_of, simplified
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.relax_nodes import dataflow_block

# Gives the call of a fused kernel, from its inputs, variables typed like its outputs, and what a report says of it.
CallMaker: TypeAlias = Callable[[Fusion, list[Expr], list[Expr], FallbackLaunch], Expr]


def lower_block(
    block: relax.DataflowBlock, mod: tvm.IRModule, sizes: Sizes, nominal: Callable[[Dim], int], make_call: CallMaker
) -> relax.DataflowBlock:
    return _Lowering(TensorProgram(block, mod, sizes), nominal, make_call).block()


def _variables_in(value: Expr) -> list[Expr]:
    return [var for var in relax.analysis.free_vars(value) if not tvm.ir.is_prim_expr(var)]


class _Lowering:
    def __init__(self, program: TensorProgram, nominal: Callable[[Dim], int], make_call: CallMaker) -> None:
        self._program, self._nominal, self._make_call = program, nominal, make_call
        self._builder = relax.BlockBuilder()
        self._values = {binding.var: binding.value for binding in program.bindings}
        self._storage: dict[Tensor, Expr] = {tensor: expr for expr, tensor in program.inputs.items()}
        self._types: dict[Tensor, relax.TensorType] = {}  # of each tensor that is wanted by others
        self._bound: set[Expr] = set()
        self._outputs = [var for var in program.computed if not isinstance(var, relax.DataflowVar)]

    def block(self) -> relax.DataflowBlock:
        steps = self._plan()

        def emit() -> None:
            for step in steps:
                if step.groups:
                    self._launch(step)
                else:
                    binding = self._program.bindings[step.binding]
                    self._bind(_variables_in(binding.value))
                    self._builder.emit_normalized(binding)
            self._bind(self._outputs)

        return dataflow_block(self._builder, emit)

    def _parts(self, var: Expr) -> list[tuple[Tensor, relax.TensorType]] | None:
        """The tensors that a variable is made from, or None if it merely gathers other variables."""
        if isinstance(self._values[var], relax.Tuple | relax.Var):
            return None
        result = self._program.computed[var]
        parts = zip(result, var.ty.fields, strict=True) if isinstance(result, list) else [(result, var.ty)]
        return [(without_reshapes(tensor), kind) for tensor, kind in parts]

    def _want(self, variables: Iterable[Expr]) -> list[Tensor]:
        """Note that these must be in memory, and give the tensors that hold them."""
        tensors = []
        for var in variables:
            if var not in self._program.computed:
                continue
            if (parts := self._parts(var)) is None:
                tensors += self._want(_variables_in(self._values[var]))
            for tensor, kind in parts or ():
                self._types.setdefault(tensor, kind)
                tensors.append(tensor)
        return tensors

    def _plan(self) -> list[PlanStep]:
        program = self._program
        others = {
            position: self._want([*_variables_in(binding.value), *program.parts_read_before(position)])
            for position, binding in enumerate(program.bindings)
            if binding.var not in program.computed
        }
        self._want(self._outputs)
        live = set(self._types)
        for tensor in reversed(program.tensors):
            live.update(tensor.sources if tensor in live else ())
        tensors = [each for each in program.tensors if each in live]
        members, by_origin = choose_members(tensors, self._types), defaultdict(list)
        for tensor in filter(members.__contains__, tensors):
            by_origin[tensor.origin].append(tensor)
        barriers = {position for position in others if isinstance(program.bindings[position], relax.MatchCast)}
        planner = Planner(members)
        for position, binding in enumerate(program.bindings):
            if position in others:
                defined = [program.inputs[binding.var]] if binding.var in program.inputs else []
                planner.add_binding(position, others[position], defined, position in barriers)
            for tensor in by_origin[position]:
                planner.add_member(tensor)
        return with_last_blocks(planner.finish(self._types, barriers), barriers)

    def _bind(self, variables: Iterable[Expr]) -> None:
        """Give computed variables their values. A reshape is a view."""
        for var in variables:
            if var not in self._program.computed or var in self._bound:
                continue
            self._bound.add(var)
            if (parts := self._parts(var)) is None:
                self._bind(_variables_in(value := self._values[var]))
            else:
                fields = [self._viewed(self._storage[tensor], kind) for tensor, kind in parts]
                value = relax.Tuple(fields) if isinstance(var.ty, tvm.ir.TupleType) else fields[0]
            self._builder.emit_normalized(relax.VarBinding(var, self._builder.normalize(value)))

    @staticmethod
    def _viewed(storage: Expr, kind: relax.TensorType) -> Expr:
        return storage if same_shape(shape_of(storage), kind.shape.values) else relax.op.reshape(storage, kind.shape)

    def _dim(self, size: Index) -> Dim:
        variables = self._program.sizes.variables
        return simplified(size_as_tir(size, variables)) if size.static is None else size.constant

    def _launch(self, step: PlanStep) -> None:
        fusion = write_kernel(step.groups, step.last_block)
        inputs, outputs = list(fusion.inputs.values()), list(fusion.outputs.values())
        types = [
            self._types[each] if each in self._types else relax.TensorType(list(map(self._dim, each.shape)), each.dtype)
            for each in outputs
        ]
        groups = [*step.groups, step.last_block.group] if step.last_block else step.groups
        launch = self._describe(fusion, [each for group in groups for each in group.members])
        results = [relax.Var("result", each) for each in types]
        result = self._builder.emit(self._make_call(fusion, [self._storage[each] for each in inputs], results, launch))
        for number, tensor in enumerate(outputs):
            self._storage[tensor] = result if len(types) == 1 else self._builder.emit(result[number])

    def _describe(self, fusion: Fusion, members: Sequence[Tensor]) -> FallbackLaunch:
        inputs = list(fusion.inputs.values())
        inside: dict[Tensor, Any] = dict.fromkeys(members)
        pending = list(members)
        while pending:
            sources = [each for each in pending.pop().sources if each not in inside and each not in inputs]
            inside.update(dict.fromkeys(sources))
            pending += sources
        # An operator may end in a reshape, which is only a view of what an earlier kernel stored.
        views = {
            each for each in inside if (base := without_reshapes(each)) not in inside and base.origin == each.origin
        }
        origins = sorted({each.origin for each in inside.keys() - views}.intersection(self._program.operators))

        def count(size: Index) -> int:
            return self._nominal(self._dim(size))

        # A slice or a gather reads no more of its source than it has elements.
        read = {
            source: min(count(source.size), sum(_elements_read(count, each, source) for each in inside))
            for source in inputs
        }
        stored = {each: min(count(each.size), count(size_of(each.computed_shape))) for each in fusion.outputs.values()}
        moved = {**read, **stored}
        return FallbackLaunch(
            fusion.name,
            fusion.schedule,
            tuple(self._program.operators[origin] for origin in origins),
            tuple(self._program.bindings[origin].var.name for origin in origins),
            sum(elements * itemsize(each.dtype) for each, elements in moved.items()),
            sum(count(size_of(each.domain)) * _operations(each) for each in inside),
            tuple(self._program.bindings[origin].var for origin in origins),
        )


def _elements_read(count: Callable[[Index], int], reader: Tensor, source: Tensor) -> int:
    reads = sum(each is source for each, _ in reader.probe.reads)
    return reads and reads * count(size_of(reader.domain))


def _operations(tensor: Tensor) -> int:
    return 2 if isinstance(tensor, Gemm) else tensor.probe.operations + (len(tensor.domain) > len(tensor.shape))
