"""A loop, from a function that emits one step.

What a step is given is guessed, and the step is walked again until it gives the next step just that. An extent, or an
integer that the host knows, is first taken to stay as it is, then to change by as much in each step, and at last to be
unknown. So a counter costs no kernel, and a cache that grows by a row in each step ends with a known length.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import tirx

from tcsched._compiler.frontend.branch_relations import conjuncts, margin_of
from tcsched._compiler.frontend.ops.checks import require
from tcsched._compiler.frontend.ops.compute import as_index
from tcsched._compiler.frontend.ops.conditions import as_condition, host_number
from tcsched._compiler.frontend.ops.hoisting import hoist_matmuls
from tcsched._compiler.frontend.ops.loop_body import LoopBody
from tcsched._compiler.frontend.ops.selection import read_back
from tcsched._compiler.frontend.ops.slicing import concatenate
from tcsched._compiler.frontend.ops.tensors import as_dtype, reshaped, scalar
from tcsched._compiler.frontend.values import current_builder, same_extent
from tcsched._compiler.graph.exprs import (
    analyzer_for,
    dims_of,
    dtype_of,
    is_one,
    is_static,
    same_shape,
    simplified,
    size_of,
)
from tcsched._compiler.graph.loops import zero_if_failed
from tcsched._tvm.aliases import Dim, Expr, PrimExpr
from tcsched._tvm.walks import substituted

_NO_LIMIT = 2**63 - 1
_MOST_SHAPE_ELEMENTS = 64
# Of a counter in one step. The host's do not wrap around, as a hash or a random number generator's state must.
_MOST_CHANGE = {"int32": 2**8, "int64": 2**31}


@dataclass(frozen=True)
class Step:
    """What one step gives."""

    carried: Sequence[Expr]  # to the next
    rows: Sequence[Expr] = ()  # each is stacked with its values in the other steps, which must have its shape
    items: Sequence[Expr] = ()  # as `rows`, but it is no error for their shapes to differ
    condition: Expr | None = None  # whether another step follows: a tensor of one element, or an expression in sizes


@dataclass(frozen=True)
class Loop:
    layer: str
    step: Callable[[Dim, list[Expr]], Step]  # emits the step with this number, on the carried tensors
    limit: Dim | None  # on the number of steps. A negative one is 0
    starts: bool | Expr = True  # the condition of the first step
    # Whether to refuse a loop that leaves unknown some integers, extents or conditions that follow from constants.
    keeps_numbers_known: bool = False


class NumbersUnknown(ValueError):
    """See `Loop.keeps_numbers_known`."""


@dataclass(frozen=True, eq=False)
class _Guess:
    """A number is `first + step * change`, or unknown if there is no change."""

    first: Dim
    change: Dim | None = 0
    most_change: int = _NO_LIMIT

    def at(self, step: Dim) -> Dim | None:
        return None if self.change is None else simplified(self.first + step * self.change)

    def revised(self, found: Dim | None, body: LoopBody) -> "_Guess":
        """Itself, if `found` is what it says of the next step."""
        if self.change is None or (found is not None and same_extent(found, self.at(body.step + 1))):
            return self
        is_first_miss = found is not None and same_extent(self.change, 0) and body.is_invariant(found)
        change = simplified(found - self.first) if is_first_miss else None
        return _Guess(self.first, None if isinstance(change, int) and abs(change) > self.most_change else change)


class _Walk:
    """The step, emitted for guesses of each carried tensor's value, and then of its extents."""

    def __init__(self, loop: Loop, initial: Sequence[Expr], guesses: list[list[_Guess]]) -> None:
        self.body, self.guesses = LoopBody(), guesses
        self.params: dict[int, Expr] = {}  # by their places. The host counts the others
        step, given = self.body.step, []
        takes_none = isinstance(loop.limit, int) and loop.limit < 1
        with self.body.resumed(), self.body.relations.in_loop(step, None if takes_none else loop.limit):
            for at, (tensor, (value, *extents)) in enumerate(zip(initial, guesses, strict=True)):
                if value.change is None:
                    self.params[at] = self.body.carry(tensor, [each.at(step) for each in extents])
                given.append(self.params[at] if at in self.params else _number_like(tensor, value.at(step)))
            self.result = loop.step(step, given)
            self.condition = True if self.result.condition is None else as_condition(self.result.condition)
        if list(map(dtype_of, self.result.carried)) != list(map(dtype_of, initial)):
            raise ValueError("a step changes the dtype of a value that it passes on")
        self.new_values = [self.result.carried[at] for at in self.params]

    def revised_guesses(self) -> list[list[_Guess]]:
        revised = []
        for (value, *extents), new in zip(self.guesses, self.result.carried, strict=True):
            if new.ty.ndim != len(extents):
                raise ValueError("a value that it passes on changes its rank in more steps than the first")
            pairs = zip((value, *extents), (host_number(new), *dims_of(new)), strict=True)
            revised.append([guess.revised(found, self.body) for guess, found in pairs])
        return revised

    def leaves_numbers_unknown(self) -> bool:
        from_data = self.body.data_dependent(self.new_values)
        shapes = (
            dims_of(param) for param in self.params.values() if "int" in dtype_of(param) and param not in from_data
        )
        return (
            any(is_static(shape) and size_of(shape) <= _MOST_SHAPE_ELEMENTS for shape in shapes)
            or any(each.change is None for _, *extents in self.guesses for each in extents)
            or (self.condition is not True and self.result.condition not in from_data)
        )


def repeat(loop: Loop, initial: Sequence[Expr], *, is_first_step: bool = True) -> tuple[list[Expr], list[Expr]]:
    """The last value of each carried tensor, and a stack of each row and each item."""
    if not isinstance(loop.starts, bool):
        loop = replace(loop, starts=_on_host(as_condition(loop.starts)))
    if loop.starts is True and loop.limit is not None and is_one(loop.limit):
        return _with_first_step_apart(loop, initial)
    walk = _Walk(loop, initial, list(map(_first_guesses, initial)))
    if is_first_step and _settles_after_one_step(loop, initial, walk):
        return _with_first_step_apart(loop, initial)
    while True:
        if (guesses := walk.revised_guesses()) == walk.guesses:
            counted = _as_counted(loop, walk)
            if (guesses := _without_wrapping(initial, guesses, (counted or loop).limit)) == walk.guesses:
                break
        walk = _Walk(loop, initial, guesses)
    if counted is not None:
        return repeat(counted, initial, is_first_step=is_first_step)
    if loop.limit is None and walk.condition is True:
        raise ValueError("it never ends")
    if loop.keeps_numbers_known and walk.leaves_numbers_unknown():
        raise NumbersUnknown
    body, result = walk.body, walk.result
    if not all(body.is_invariant(dim) for item in result.items for dim in dims_of(item)):
        raise ValueError("the tensors that it appends to a sequence may differ in shape")
    count = _most_steps(loop)
    hoist_matmuls(loop.layer, body, list(walk.params.values()), loop.limit)
    with body.resumed():
        goes_on = None if walk.condition is True else _on_host(walk.condition, is_of_a_step=True)
    taken, last, stacks = body.repeated(loop.layer, count, walk.new_values, [*result.rows, *result.items], goes_on)
    tensors, numbers = dict(zip(walk.params, last, strict=True)), [value.at(taken) for value, *_ in guesses]
    return [tensors[at] if at in tensors else _number_like(x, numbers[at]) for at, x in enumerate(initial)], stacks


def _first_guesses(tensor: Expr) -> list[_Guess]:
    number = host_number(tensor)
    value = _Guess(0, None) if number is None else _Guess(number, 0, _MOST_CHANGE[dtype_of(tensor)])
    return [value, *map(_Guess, dims_of(tensor))]


def _without_wrapping(initial: Sequence[Expr], guesses: list[list[_Guess]], limit: Dim | None) -> list[list[_Guess]]:
    """The host counts in int64, so an int32 that may wrap around within the loop's limit stays a tensor."""

    def may_wrap(value: _Guess) -> bool:
        if value.change is None or same_extent(value.change, 0):
            return False
        if limit is None:
            return True
        last = as_index(value.first) + tvm.te.max(as_index(limit), as_index(0)) * value.change
        bounds = analyzer_for(last).const_int_bound(last)
        return not -(2**31) <= bounds.min_value <= bounds.max_value < 2**31

    return [
        [_Guess(value.first, None) if dtype_of(tensor) == "int32" and may_wrap(value) else value, *extents]
        for tensor, (value, *extents) in zip(initial, guesses, strict=True)
    ]


def _number_like(tensor: Expr, number: Dim) -> Expr:
    return reshaped(scalar(number, dtype_of(tensor)), dims_of(tensor))


def _on_host(condition: bool | Expr, *, is_of_a_step: bool = False) -> bool | PrimExpr:
    """Of what `as_condition` gave. For a tensor, the host waits for the GPU."""
    if isinstance(condition, bool) or tvm.ir.is_prim_expr(condition):
        return condition
    flag = as_dtype(as_dtype(reshaped(condition, [1]), "bool"), "int64")
    return read_back(zero_if_failed(flag) if is_of_a_step else flag)[0] > 0


def _most_steps(loop: Loop) -> Dim:
    relations = current_builder().relations
    count = _NO_LIMIT if loop.limit is None else loop.limit
    if not relations.proves_not_negative(count):
        count = tvm.te.max(count, as_index(0))
    if isinstance(loop.starts, bool):
        return simplified(count) if loop.starts else 0
    return relations.simplified(tirx.Select(loop.starts, as_index(count), as_index(0)))


def _as_counted(loop: Loop, walk: _Walk) -> Loop | None:
    """The same loop with no condition, if that holds until one of some counters passes its bound."""
    relations, step, starts = walk.body.relations, walk.body.step, conjuncts(loop.starts)
    counts: list[Dim] = [] if loop.limit is None else [loop.limit]
    for condition in conjuncts(walk.condition):
        if condition is False:
            counts.append(1)
            continue
        if (margin := margin_of(condition)) is None:
            return None
        first, following = (substituted(margin, {step: at}) for at in (as_index(0), step + 1))
        first, decrease = simplified(first), simplified(margin - following)
        if not (isinstance(decrease, int) and decrease > 0 and walk.body.is_invariant(first)):
            return None
        count = first // decrease + 2
        # A `while` loop asks the same before its first step, and then the count is not positive where that fails.
        others = [one for one in starts if (own := margin_of(one)) is None or not same_extent(own, first + decrease)]
        if len(others) == len(starts) and not relations.proves_not_negative(count - 1):
            count = tvm.te.max(count, as_index(1))
        counts, starts = [*counts, count], others
    return replace(
        loop,
        step=lambda *args: replace(loop.step(*args), condition=None),
        limit=relations.simplified(functools.reduce(tvm.te.min, map(as_index, counts))),
        starts=functools.reduce(tirx.And, starts) if starts else True,
    )


def _settles_after_one_step(loop: Loop, initial: Sequence[Expr], walk: _Walk) -> bool:
    """As a sum does that starts as one zero. An extent of 1 stretches, and one that changes cannot."""
    pairs = [(dims_of(old), dims_of(new)) for old, new in zip(initial, walk.result.carried, strict=True)]
    if any(len(old) != len(new) for old, new in pairs):
        return True
    stretched = [
        (at, axis)
        for at, (old, new) in enumerate(pairs)
        for axis, extent in enumerate(new)
        if is_one(old[axis]) and not is_one(extent) and walk.body.is_invariant(extent)
    ]
    if not stretched:
        return False
    guesses = [
        [_Guess(0, None), *(_Guess(extent, 0 if walk.body.is_invariant(extent) else None) for extent in new)]
        for _, new in pairs
    ]
    for own, (value, *_), (old, new) in zip(guesses, walk.revised_guesses(), pairs, strict=True):
        own[0] = value if same_shape(old, new) else own[0]
    second = _Walk(loop, initial, guesses).result.carried
    return any(same_shape(dims_of(second[at])[axis : axis + 1], [pairs[at][1][axis]]) for at, axis in stretched)


def _with_first_step_apart(loop: Loop, initial: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    if not current_builder().relations.proves_not_negative((count := _most_steps(loop)) - 1):
        failure = "takes no step, and the shape of a result is that which its first step gives"
        require(scalar(count, "int64"), failure)
    first = loop.step(0, list(initial))
    stacks = [reshaped(row, [1, *dims_of(row)]) for row in (*first.rows, *first.items)]
    if is_one(count):
        return list(first.carried), stacks
    rest = replace(
        loop,
        step=functools.partial(_one_step_later, loop.step),
        limit=None if loop.limit is None else simplified(loop.limit - 1),
        starts=True if first.condition is None else first.condition,
    )
    last, more = repeat(rest, first.carried, is_first_step=False)
    return last, [concatenate(pair, 0) for pair in zip(stacks, more, strict=True)]


def _one_step_later(step: Callable[[Dim, list[Expr]], Step], number: Dim, carried: list[Expr]) -> Step:
    return step(simplified(number + 1), carried)
