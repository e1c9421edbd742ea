"""Merging the GEMMs that share an input, such as Q, K and V, or gate and up, into one with their weights side by side.

Each keeps its variable, as a slice of the merged result. Attention and the fallback read a slice in place.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.epilogue.chains import chain_after
from tcsched._compiler.graph.deferred import DeferredArray, Weight
from tcsched._compiler.graph.exprs import (
    GEMMS,
    RESHAPES,
    as_constant,
    as_weight,
    cast,
    dims_of,
    dtype_of,
    is_one,
    op_name,
    shape_of,
)
from tcsched._compiler.graph.packed import PackedWeight, packed_weight
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._tvm.aliases import Expr

_ACCUMULATORS = {"float16": "float32", "int8": "int32"}
_COLUMN_MULTIPLE = 8  # so that every slice starts on a 16-byte boundary
_IDENTITIES = {"add": -0.0, "multiply": 1.0, "divide": 1.0}
_ROUNDING = ("round", "clip")  # these have no identity


@dataclass(frozen=True)
class _Kind:
    """A step with a constant for each column, perhaps times a run-time scalar; or one of _ROUNDING."""

    operator: str
    dtype: str
    scalar: Expr | None = None
    bounds: tuple[float | None, ...] = ()

    @property
    def is_needed_by_all(self) -> bool:
        return self.scalar is not None or self.operator in _ROUNDING


@dataclass(eq=False)
class _Member:
    weights: list[Weight]  # each has a row for each column of the result
    packed: PackedWeight | None  # the weight that they are the tensors of, unless they are one plain matrix
    result: Expr
    steps: list[tuple[_Kind, Weight]] = field(default_factory=list)

    @property
    def width(self) -> int:
        return self.weights[0].shape[0]


@dataclass(eq=False)
class _Group:
    input: Expr
    members: list[_Member]
    merged: Expr | None = None


def merge_gemms(mod: tvm.IRModule) -> tvm.IRModule:
    groups = functools.cache(_groups_by_result)
    joined: dict[Hashable, Expr] = {}  # by where the members' weights lie, since layers may share them

    def rule(graph: Graph, var: Expr, _: Expr) -> Expr | None:
        if (group := groups(graph).get(var)) is None:
            return None
        if group.merged is None:
            weights = [weight for member in group.members for weight in member.weights]
            key = (_storage(group.members[0]), *map(_identity, weights))
            if key not in joined:
                joined[key] = _joined(group.members)
            group.merged = _merged(graph, group, joined[key])
        index = next(index for index, member in enumerate(group.members) if member.result.same_as(var))
        start = sum(member.width for member in group.members[:index])
        part = relax.op.strided_slice(group.merged, [var.ty.ndim - 1], [start], [start + group.members[index].width])
        return cast(graph.emit(part), dtype_of(var))

    return rewrite(mod, rule)


def _identity(weight: Weight) -> Hashable:
    is_deferred = isinstance(weight, DeferredArray)
    return weight.recipe if is_deferred else (weight.ctypes.data, weight.shape, weight.strides, weight.dtype)


def _storage(member: _Member) -> Hashable:
    """Weights can be joined if they agree in this."""
    return member.packed and member.packed.packing, *(each.dtype for each in member.weights)


def _joined(members: Sequence[_Member]) -> Expr:
    tensors = [np.concatenate(parts) for parts in zip(*(member.weights for member in members), strict=True)]
    if (packed := members[0].packed) is None:
        return as_weight(tensors[0].T)
    return packed.with_tensors(list(map(as_constant, tensors))).transposed()


def _groups_by_result(graph: Graph) -> dict[Expr, _Group]:
    graph = graph.as_given()
    by_input = defaultdict(list)
    for binding in graph.bindings:
        member = _member(graph, binding.var, binding.value) if op_name(binding.value) == "matmul" else None
        if member and not _is_needed_whole(graph, member):
            # Steps that read different run-time scalars cannot become one.
            key = binding.value.args[0], dtype_of(member.result) == "int32", _needed_by_all(member), _storage(member)
            by_input[key].append(member)
    groups = [_Group(key[0], _with_rounding(graph, key[0], each)) for key, each in by_input.items() if len(each) > 1]
    return {member.result: group for group in groups for member in group.members}


def _needed_by_all(member: _Member) -> tuple[_Kind, ...]:
    return tuple(kind for kind, _ in member.steps if kind.is_needed_by_all)


def _with_rounding(graph: Graph, x: Expr, members: list[_Member]) -> list[_Member]:
    """Members of an int8 GEMM go on through the rounding of their results, if they all have it and end in a float."""
    if dtype_of(x) != "int8":
        return members
    longer = [_extended(graph, replace(each, steps=list(each.steps)), ("divide", *_ROUNDING)) for each in members]
    kinds = set(map(_needed_by_all, longer))
    is_alike = len(kinds) == 1 and any(kind.operator == "round" for kind in kinds.pop())
    is_dequantized = all(each.steps and each.steps[-1][0].operator not in _ROUNDING for each in longer)
    return longer if is_alike and is_dequantized else members


def _member(graph: Graph, var: Expr, call: Expr) -> _Member | None:
    x, packed = call.args[0], packed_weight(graph, call.args[1])
    weights = list(map(graph.weight, packed.tensors if packed else call.args[1:]))
    if any(each is None or each.ndim != 2 or not each.size for each in weights) or not shape_of(x):
        return None
    member, accumulator = _Member(weights if packed else [weights[0].T], packed, var), _ACCUMULATORS.get(dtype_of(x))
    if member.width % _COLUMN_MULTIPLE or dtype_of(call.args[1]) != dtype_of(x):
        return None
    if accumulator is None or dtype_of(var) not in (accumulator, "float16"):
        return None
    return _extended(graph, member)


def _extended(graph: Graph, member: _Member, also: Sequence[str] = ()) -> _Member:
    """With the casts, sums and products that follow it, and `also` these operators on float32."""
    while (user := graph.sole_user(member.result)) is not None:
        call = graph.value(user)
        operators = ("add", "multiply", *(also if dtype_of(user) == "float32" else ()))
        if op_name(call) == "astype" and dtype_of(user) in ("float16", "float32"):
            member.result = user
        elif op_name(call) == "add" and dtype_of(user) == "float16" and graph.call(member.result, "add") is not None:
            break  # two constants in a row may be there for the rounding between them
        elif op_name(call) in operators and (step := _step(graph, call, member)) is not None:
            member.steps.append(step)
            member.result = user
        else:
            break
    return member


def _step(graph: Graph, call: Expr, member: _Member) -> tuple[_Kind, Weight] | None:
    if op_name(call) in _ROUNDING:
        kind = _Kind(op_name(call), "float32", bounds=tuple(map(graph.scalar, call.args[1:])))
        return None if None in kind.bounds else (kind, np.zeros(0))
    if op_name(call) == "divide" and graph.constant(call.args[1]) is None:
        return None
    other, scalar = call.args[call.args[0].same_as(member.result)], None
    if call.ty.ndim != member.result.ty.ndim or not all(map(is_one, dims_of(other)[:-1] if shape_of(other) else ())):
        return None
    if (product := graph.call(other, "multiply")) is not None:
        other, scalar = sorted(product.args, key=lambda arg: graph.weight(arg) is None)
        if shape_of(scalar) is None or not all(map(is_one, dims_of(scalar))) or dtype_of(scalar) == "float16":
            return None
    if (array := graph.weight(other)) is None:
        return None
    # The merged GEMM keeps its float32 accumulator to the end, as an epilogue does.
    dtype = "int32" if dtype_of(call) == "int32" else "float32"
    return _Kind(op_name(call), dtype, scalar), np.broadcast_to(array.reshape(-1), member.width).astype(dtype)


def _is_needed_whole(graph: Graph, member: _Member) -> bool:
    """Whether a GEMM or the model's caller reads it, after no more than an epilogue. A slice would need a copy."""
    var = member.result
    for link in chain_after(graph, var, member.width, ()):
        if link.term and link.term.tensors and isinstance(link.term.tensors[0], relax.Var):
            return False  # it meets another tensor, as gate meets up
        var = link.result

    def is_needed(var: Expr) -> bool:
        calls = {user: op_name(graph.value(user)) for user in graph.users(var)}
        needs = (is_needed(user) if name in RESHAPES else not name or name in GEMMS for user, name in calls.items())
        return not isinstance(var, relax.DataflowVar) or any(needs)

    return is_needed(var)


def _merged(graph: Graph, group: _Group, weight: Expr) -> Expr:
    members = group.members
    result = graph.emit(relax.op.matmul(group.input, weight, out_dtype=_ACCUMULATORS[dtype_of(group.input)]))
    for kind, values in _aligned_steps(members):
        if kind.operator in _ROUNDING:
            operands = kind.bounds
        else:
            operands = (as_constant(values) if kind.scalar is None else kind.scalar * as_constant(values),)
        result = graph.emit(getattr(relax.op, kind.operator)(cast(result, kind.dtype), *operands))
    dtypes = {dtype_of(member.result) for member in members}
    return graph.emit(cast(result, dtypes.pop() if len(dtypes) == 1 else "float32"))


def _aligned_steps(members: Sequence[_Member]) -> list[tuple[_Kind, Weight]]:
    """One list of steps for all. A member that lacks one, as Whisper's keys lack a bias, gets its identity there."""
    left, aligned = [list(member.steps) for member in members], []
    while any(left):
        # Integer steps come before all others, and one that all need waits until every member has reached it.
        kind = min((steps[0][0] for steps in left if steps), key=lambda k: (k.dtype != "int32", k.is_needed_by_all))
        identity = _IDENTITIES.get(kind.operator)
        parts = [
            steps.pop(0)[1] if steps and steps[0][0] == kind else np.full(member.width, identity).astype(kind.dtype)
            for steps, member in zip(left, members, strict=True)
        ]
        aligned.append((kind, np.concatenate(parts)))
    return aligned
