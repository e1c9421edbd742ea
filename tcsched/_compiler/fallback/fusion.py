"""Deciding which tensors are computed where they are read, which share a kernel, and in what order kernels run.

TVM's FuseOps gives a kernel one output, and stops at a reduction. Here a tensor joins a kernel if its index expressions
show that each thread reads only what that thread computes.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from tcsched._compiler.fallback.groups import Group, IterationSpace, LastBlock, inlining
from tcsched._compiler.fallback.ir.indices import Index, variable
from tcsched._compiler.fallback.ir.tensors import (
    Elementwise,
    Gemm,
    Indices,
    Permutation,
    Reduction,
    Tensor,
    Window,
    flatten,
    placeholder,
    reindex,
    size_of,
)
from tcsched._compiler.fallback.ir.values import TRUE, Value

_MOST_COPIES = 16  # of a view, in all its readers
_MOST_REPEATED_OPERATIONS = 3  # for each use of a broadcast element
_DEEPEST_CHAIN = 32  # of inlined tensors. One kernel has at most twice that, since it is written by recursion.
_MOST_TENSORS, _MOST_REDUCTIONS = 64, 6  # of one kernel
_NEAREST = 12  # Only so many recent steps are tried as siblings, lest a result be made long before its use.


@dataclass
class _Use:
    """How a tensor would be computed if it were inlined into all its readers."""

    copies: set[object] = field(default_factory=set)
    always_broadcast: bool = True
    broadcast: bool = False
    in_inner_loop: bool = False
    operations_after: int = 0  # between it and the broadcast
    depth: int = 0


def _is_in_place(reader: Tensor, source: Tensor, at: Indices) -> bool:
    own_offset = flatten(reader.probe.point, reader.domain)
    return size_of(reader.domain) == source.size and flatten(at, source.shape) == own_offset


def _repeats(reader: Tensor, source: Tensor, at: Indices) -> bool:
    """Whether an element may be read more than once. A pad or a concat only shifts its source."""
    point = reader.probe.point
    shifts = len(at) == len(point) and all(
        not set((each - own).factors()) & {factor for axis in point for factor in axis.factors()}
        and not any(factor.op not in ("size", "variable") for factor in each.factors())
        for each, own in zip(at, point, strict=True)
    )
    return isinstance(reader, Gemm) or (not shifts and size_of(reader.domain).high > source.size.high)


def choose_members(tensors: Sequence[Tensor], stored: Collection[Tensor]) -> set[Tensor]:
    """Those of `tensors`, which are in order, that a kernel computes once for each element. The rest are inlined."""
    members, uses = set(), defaultdict[Tensor, _Use](_Use)
    for tensor in reversed(tensors):
        use, cost = uses[tensor], tensor.probe.operations
        is_cheap = use.always_broadcast and use.operations_after + cost <= _MOST_REPEATED_OPERATIONS
        is_cheap &= not tensor.probe.is_slow
        is_computed_once = len(use.copies) == 1 and not use.broadcast
        is_worth_inlining = not cost or (not use.in_inner_loop and (is_cheap or is_computed_once))
        is_worth_inlining &= len(use.copies) <= _MOST_COPIES and use.depth < _DEEPEST_CHAIN
        is_worth_inlining |= isinstance(tensor, Elementwise) and tensor.always_inlined
        if tensor in stored or tensor.always_stored or not isinstance(tensor, Elementwise) or not is_worth_inlining:
            members.add(tensor)
            use = _Use({tensor}, always_broadcast=False)
        for source, at in tensor.probe.reads:
            of_source, in_place = uses[source], _is_in_place(tensor, source, at)
            repeats = not in_place and _repeats(tensor, source, at)
            of_source.copies |= use.copies if in_place else {(copy, tensor, at) for copy in use.copies}
            of_source.always_broadcast &= repeats or use.always_broadcast
            of_source.broadcast |= repeats or use.broadcast
            of_source.in_inner_loop |= use.in_inner_loop or (repeats and isinstance(tensor, Gemm | Window))
            of_source.operations_after = max(of_source.operations_after, use.broadcast * (use.operations_after + cost))
            of_source.depth = max(of_source.depth, use.depth + 1)
    return members


@dataclass(eq=False)
class PlanStep:
    """One launch, whose blocks are shared out among its groups; or, with no group, a binding that is not ours."""

    position: int
    groups: list[Group]
    after: set["PlanStep"]
    binding: int = -1
    before: set["PlanStep"] = field(default_factory=set)
    last_block: LastBlock | None = None


class Planner:
    """Takes members and other bindings in the program's order."""

    def __init__(self, members: Collection[Tensor]) -> None:
        self._members = members
        self._steps: list[PlanStep] = []
        self._step_of: dict[Tensor, PlanStep] = {}
        self._positions = itertools.count()
        self._barrier = -1
        self._leaves: dict[Tensor, dict[Tensor, None]] = {}
        self._depths: dict[tuple[Tensor, PlanStep], int] = {}

    def add_binding(self, binding: int, reads: Iterable[Tensor], defines: Iterable[Tensor], is_barrier: bool) -> None:
        """No tensor that comes after a barrier is computed before it, since it defines sizes."""
        step = self._new_step([], self._producers(reads))
        step.binding = binding
        self._step_of.update(dict.fromkeys(defines, step))
        self._barrier = step.position if is_barrier else self._barrier

    def add_member(self, tensor: Tensor) -> None:
        leaves = self._leaves_of(tensor)
        producers = self._producers(leaves)
        candidates = sorted(producers, key=lambda step: -step.position) + self._steps[: -_NEAREST - 1 : -1]
        for step in dict.fromkeys(candidates):
            if not step.groups or not self._can_join(step, tensor, step in producers):
                continue
            if any(each.position > step.position for each in producers) or step.position < self._barrier:
                if step.before:
                    continue
                step.position = next(self._positions)
            (group,) = step.groups
            if group.anchor is None and isinstance(tensor, Reduction):
                group.anchor, group.space = tensor, IterationSpace.of(tensor)
            group.inputs.update((leaf, None) for leaf in leaves if leaf not in group.members)
            group.members.append(tensor)
            self._order(step, producers - {step})
            break
        else:
            anchor = None if isinstance(tensor, Elementwise) else tensor
            step = self._new_step([Group(IterationSpace.of(tensor), [tensor], dict(leaves), anchor)], producers)
        self._step_of[tensor] = step

    def finish(self, stored: Collection[Tensor], barriers: Collection[int]) -> list[PlanStep]:
        groups = [group for step in self._steps for group in step.groups]
        needed = {*stored, *(each for group in groups for each in group.inputs)}
        for group in groups:
            group.outputs = [each for each in group.members if each in needed]
        steps: list[PlanStep] = []
        for step in sorted(self._steps, key=lambda each: each.position):
            nearby = itertools.takewhile(lambda each: each.binding not in barriers, steps[: -_NEAREST - 1 : -1])
            if (host := next((each for each in nearby if _can_share_a_launch(each, step)), None)) is None:
                steps.append(step)
            else:
                host.groups += step.groups
                step.position = host.position
        return steps

    def _new_step(self, groups: list[Group], after: set[PlanStep]) -> PlanStep:
        self._steps.append(step := PlanStep(next(self._positions), groups, set()))
        self._order(step, after)
        return step

    @staticmethod
    def _order(step: PlanStep, after: set[PlanStep]) -> None:
        step.after |= after
        for earlier in after:
            earlier.before.add(step)

    def _producers(self, tensors: Iterable[Tensor]) -> set[PlanStep]:
        return {self._step_of[each] for each in tensors if each in self._step_of}

    def _leaves_of(self, tensor: Tensor) -> dict[Tensor, None]:
        """The members and the inputs that it reads, through the tensors that are inlined."""
        if tensor not in self._leaves:
            leaves: dict[Tensor, None] = {}
            for source in tensor.sources:
                is_leaf = source in self._members or type(source) is Tensor
                leaves.update({source: None} if is_leaf else self._leaves_of(source))
            self._leaves[tensor] = leaves
        return self._leaves[tensor]

    def _depth(self, tensor: Tensor, step: PlanStep) -> int:
        """Of the longest chain of elementwise tensors that the step would compute it through."""
        if (tensor, step) not in self._depths:
            inside = (each for each in tensor.sources if isinstance(each, Elementwise))
            chained = [each for each in inside if each not in self._members or self._step_of[each] is step]
            self._depths[tensor, step] = 1 + max((self._depth(each, step) for each in chained), default=0)
        return self._depths[tensor, step]

    def _can_join(self, step: PlanStep, tensor: Tensor, reads_it: bool) -> bool:
        (group,), leaves = step.groups, self._leaves_of(tensor)
        if isinstance(tensor, Window | Gemm):
            return isinstance(tensor, Window) and isinstance(group.anchor, Window) and group.anchor.loop is tensor.loop
        if isinstance(group.anchor, Permutation):  # A thread does not store the element at its own indices.
            return False
        space = IterationSpace.of(tensor) if isinstance(tensor, Reduction) else group.space
        if isinstance(tensor, Reduction):
            is_full = sum(isinstance(each, Reduction) for each in group.members) >= _MOST_REDUCTIONS
            fits = space == group.space and isinstance(group.anchor, Reduction) and not is_full
            fits |= group.anchor is None and space.size == group.space.size
        else:
            fits = tensor.size in (space.size, space.rows)
        if not fits or len(group.members) + len(group.inputs) + len(leaves) > _MOST_TENSORS:
            return False
        if reads_it:
            return self._depth(tensor, step) <= 2 * _DEEPEST_CHAIN and _reads_in_place(tensor, group, space, leaves)
        if isinstance(tensor, Reduction) and group.anchor and self._producers(leaves) & step.after:
            return True
        shares_a_stream = any(leaf in group.inputs and leaf.size == space.size for leaf in leaves)
        return shares_a_stream and size_of(tensor.domain) == space.size and not isinstance(group.anchor, Window | Gemm)


def _reads_in_place(tensor: Tensor, group: Group, space: IterationSpace, leaves: Collection[Tensor]) -> bool:
    point = tuple(map(variable, space.extents))
    row, kept = space.only(False, point), space.only(False, space.extents)
    offsets = {space.size: flatten(point, space.extents), space.rows: flatten(row, kept)}
    per_row = isinstance(tensor, Elementwise) and tensor.size == space.rows
    in_place = True

    def check(source: Tensor, at: Sequence[Index], guard: Value = TRUE) -> Value:
        nonlocal in_place
        if source in group.members:
            in_place &= flatten(at, source.shape) == offsets[source.size] and (source.size == space.rows or not per_row)
        return placeholder(source.dtype)

    at = reindex(row, kept, tensor.shape) if per_row else reindex(point, space.extents, tensor.domain)
    tensor.at(inlining(leaves, check), at)  # type: ignore[arg-type]
    return in_place


def _can_share_a_launch(host: PlanStep, step: PlanStep) -> bool:
    """Elementwise work of any sizes and one write of rows, if they have an input in common and neither waits."""
    groups = host.groups + step.groups
    anchors = [group.anchor for group in groups if group.anchor]
    if (
        not host.groups
        or not step.groups
        or len(anchors) > 1
        or not all(_can_join_elementwise(each, groups) for each in anchors)
    ):
        return False
    if sum(len(group.inputs) + len(group.members) for group in groups) > _MOST_TENSORS:
        return False
    is_ready = all(each.position < host.position for each in step.after)
    return is_ready and any(group.inputs.keys() & step.groups[0].inputs.keys() for group in host.groups)


def _can_join_elementwise(anchor: Tensor, groups: Sequence[Group]) -> bool:
    """A write of rows has no loop. A launch that may also read the buffer would have to write into a copy of it."""
    if not isinstance(anchor, Permutation) or anchor.loop.window or anchor.loop.trips:
        return False
    return not any(each.size == anchor.size for group in groups for each in group.inputs)
