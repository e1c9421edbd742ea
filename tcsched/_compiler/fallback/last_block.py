"""A reduction to one value in a single launch: the block that ends last combines what the others found.

Dynamic quantization has four such reductions in each layer of a transformer. As with split-K, the blocks count
themselves in a word that each launch leaves at zero. The first reduction keeps its second launch, which clears it.
"""

from collections.abc import Collection, Sequence

from tcsched._compiler.fallback.fusion import PlanStep
from tcsched._compiler.fallback.groups import LastBlock
from tcsched._compiler.fallback.ir.tensors import Elementwise, Reduction
from tcsched._compiler.fallback.ir.values import constant


def with_last_blocks(steps: Sequence[PlanStep], barriers: Collection[int]) -> list[PlanStep]:
    """`steps` are in order. No step moves before one of the bindings `barriers`, which define sizes."""
    counter, kept = Elementwise((), "uint32", lambda *_: constant(0, "uint32")), []
    clearing = None
    hosts: set[PlanStep] = set()  # those after the word is cleared, and after the last barrier
    for step in steps:
        first = _first_stage_of(step)
        if clearing and first and first in hosts:
            if counter not in clearing.outputs:
                clearing.members.append(counter)
                clearing.outputs.append(counter)
            first.last_block = LastBlock(step.groups[0], counter)
            hosts.remove(first)
            continue
        kept.append(step)
        if step.binding in barriers:
            hosts.clear()
        elif clearing:
            hosts.add(step)
        elif first:
            (clearing,) = step.groups
    return kept


def _first_stage_of(step: PlanStep) -> PlanStep | None:
    """If the step is one block that reads nothing but what one other reduction has found for each of its rows."""
    if len(step.groups) != 1 or len(step.after) != 1 or len((first := next(iter(step.after))).groups) != 1:
        return None
    (own,), (theirs,) = step.groups, first.groups
    if not isinstance(own.anchor, Reduction) or own.space.rows != 1:
        return None
    return first if all(each in theirs.outputs and theirs.is_per_row(each) for each in own.inputs) else None
