"""`If`. The nodes after it may be unable to take the results of both branches, as when their ranks differ.

Then each branch goes on through those nodes, until the two agree or the graph ends.
"""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Protocol

import onnx
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.branch_relations import BranchRelations
from tcsched._compiler.frontend.onnx.definitions import node_name, operator_name
from tcsched._compiler.frontend.onnx.extents import (
    Extents,
    Stacked,
    SubByteTensor,
    Unstacked,
    Value,
    as_tensor,
    dtype_of_value,
    each,
    from_extents,
    is_small,
    objects,
    settled,
    shape_of_value,
)
from tcsched._compiler.frontend.onnx.squeeze import names_no_axes
from tcsched._compiler.frontend.onnx.steps import EndOfBranch, Steps, names_read
from tcsched._compiler.frontend.onnx.table import IF
from tcsched._compiler.frontend.ops.branches import Branch, join, shared_extent
from tcsched._compiler.frontend.ops.conditions import as_condition
from tcsched._compiler.frontend.relations import Learned
from tcsched._compiler.frontend.signature import refusing
from tcsched._compiler.frontend.values import current_builder, has_shape
from tcsched._compiler.graph.exprs import array_in, is_constant, is_float, is_static
from tcsched._tvm.aliases import Expr

# How many branches may repeat the nodes after an If: for the sake of static shapes, and at all.
_MOST_USEFUL_COPIES, _MOST_COPIES = 8, 64


class Walker(Protocol):
    @property
    def own_values(self) -> MutableMapping[str, Value]: ...

    def advance(self, steps: Steps) -> None: ...

    def enter(self, graph: onnx.GraphProto, outputs: Sequence[str], steps: Steps) -> None: ...

    def in_branch(self, branch: Branch) -> "Walker": ...


class _Difference(IntEnum):
    NONE = 0  # or only in extents that are dynamic anyway
    NUMBERS = 1  # that are known in each branch, and that a later node may need to know
    FORM = 2  # such as the rank, or the length of a sequence


class _TooManyCases(Refused):
    """Unlike other refusals within a branch, it is no fault of that branch."""


@dataclass
class _Side:
    branch: Branch
    walker: Walker
    steps: Steps

    def advance(self) -> None:
        try:
            with self.branch.resumed():
                self.walker.advance(self.steps)
        except _TooManyCases:
            raise
        except (Refused, Learned) as error:  # if its relations are stale, it will be walked again
            self.branch.failure = f"cannot run: {error}"


def add_if(node: onnx.NodeProto, inputs: Sequence[Value], walker: Walker, steps: Steps) -> None:
    """`steps` are those after it."""
    graphs = {attribute.name: attribute.g for attribute in node.attribute}
    with refusing(f"cannot import node {node_name(node)!r} (If)", (ValueError,)):
        sides = [graphs.get(name) for name in ("then_branch", "else_branch")]
        if any(graph is None or len(graph.output) != len(node.output) for graph in sides):
            raise ValueError("it needs two branches, each with as many outputs as it has")
        if len(inputs) != 1 or not _is_tensor(inputs[0]):
            raise ValueError("its condition must be one tensor")
        if isinstance(test := as_condition(as_tensor(inputs[0])), bool):
            walker.enter(sides[not test], node.output, steps)
            return
        relations = [BranchRelations(current_builder().relations) for _ in sides]
        for own, is_true in zip(relations, (True, False), strict=True):
            own.assume(test, is_true)
        # Each attempt that fails has settled an axis or a slice, and those are finite.
        while not _Attempt(node, sides, relations, walker, steps).succeeds(test):
            pass


class _Attempt:
    def __init__(
        self,
        node: onnx.NodeProto,
        graphs: Sequence[onnx.GraphProto],
        relations: Sequence[BranchRelations],
        walker: Walker,
        steps: Steps,
    ) -> None:
        self._layer, self._walker, self._steps = node_name(node), walker, steps
        self._sides = [_Side(each, walker.in_branch(each), steps.for_branch()) for each in map(Branch, relations)]
        for side, graph in zip(self._sides, graphs, strict=True):
            side.walker.enter(graph, node.output, side.steps)

    @property
    def _possible(self) -> list[_Side]:
        return [side for side in self._sides if not side.branch.failure]

    def succeeds(self, condition: Expr) -> bool:
        """False if a branch has learned a relation that its shapes do not show yet."""
        left = self._catch_up(len(self._steps))
        while left and self._possible and self._must_go_on(left):
            left = self._go_on(left)
        if any(side.branch.relations.is_stale for side in self._sides):
            return False
        self._require_a_result()
        self._join(condition)
        while len(self._steps) > left:
            self._steps.pop()
        return True

    def _catch_up(self, left: int) -> int:
        """Until so many steps are left, or fewer if an If within one branch has gone further. Gives their number."""
        while behind := [side for side in self._possible if len(side.steps) > left]:
            behind[0].advance()
            left = min([left, *(len(side.steps) for side in self._possible)])
        return max((len(side.steps) for side in self._possible), default=0)

    def _must_go_on(self, left: int) -> bool:
        if len(possible := self._possible) == 1:
            # What it has learned holds for every call that gets any further, but is not asked of the model's inputs.
            derived = possible[0].branch.relations.derived
            return left > self._steps.floor and derived.keys() != current_builder().relations.derived.keys()
        least = _Difference.NUMBERS if self._steps.copies < _MOST_USEFUL_COPIES else _Difference.FORM
        read = (name for name in self._live_names() if possible[0].steps.is_read(name))
        return any(self._difference(*self._values(name)) >= least for name in read)

    def _go_on(self, left: int) -> int:
        possible = self._possible
        if (copies := self._steps.copies * len(possible)) > _MOST_COPIES:
            raise _TooManyCases(
                f"cannot import node {self._layer!r} (If): its branches differ in rank, as do those of the Ifs before "
                f"it, and that makes over {_MOST_COPIES} cases. Fix more axes with --shape."
            )
        step = possible[0].steps.next
        is_plain = not isinstance(step, EndOfBranch) and operator_name(step) != IF and not names_no_axes(step)
        if is_plain and not any(name in side.walker.own_values for name in names_read(step) for side in possible):
            self._walker.advance(possible[0].steps)  # it has no need of the branches, so it is outside them
            for side in possible:
                for name in step.output:
                    side.walker.own_values.pop(name, None)
                if len(side.steps) == left:
                    side.steps.pop()
            return left - 1
        for side in possible:
            side.steps.copies, side.steps.floor = copies, self._steps.floor
        return self._catch_up(left - 1)

    def _live_names(self) -> Iterator[str]:
        """Those that the branches define, and that are needed after them. The latest comes first."""
        first, *others = self._possible
        for name in filter(first.steps.is_needed, reversed(list(first.walker.own_values))):
            if all(name in side.walker.own_values for side in others):
                yield name

    def _values(self, name: str) -> list[Value]:
        return [side.walker.own_values[name] for side in self._possible]

    def _difference(self, one: Value, other: Value) -> _Difference:
        if isinstance(one, tuple) and isinstance(other, tuple) and len(one) == len(other):
            return max(map(self._difference, one, other), default=_Difference.NONE)
        if self._known([one, other]) is not None or _are_stacked_alike([one, other]):
            return _Difference.NONE
        if not all(map(_has_shape, (one, other))) or len(shape_of_value(one)) != len(shape_of_value(other)):
            return _Difference.FORM
        if all(is_small(value) and not is_float(dtype_of_value(value)) for value in (one, other)):
            return _Difference.NUMBERS
        pairs = zip(shape_of_value(one), shape_of_value(other), strict=True)
        differing = (pair for pair in pairs if shared_extent([side.branch for side in self._possible], pair) is None)
        return _Difference.NUMBERS if any(is_static([dim]) for pair in differing for dim in pair) else _Difference.NONE

    def _known(self, values: Sequence[Value]) -> list[Value] | None:
        """In a list, what these values all are, if the branches need not run to give it."""
        first = values[0]
        if all(value is first for value in values) and (is_constant(first) or not _is_tensor(first)):
            return None if isinstance(first, tuple) else [first]
        if not all(map(is_small, values)) or len({_form_of(value) for value in values}) > 1:
            return None
        if all(map(is_constant, values)):
            return [first] if len({array_in(value).tobytes() for value in values}) == 1 else None
        branches = [side.branch for side in self._possible]
        arrays = (value.values if isinstance(value, Extents) else objects(array_in(value)) for value in values)
        if is_float(dtype_of_value(first)) and not all(isinstance(value, Extents) for value in values):
            return None
        shared = each(lambda *extents: shared_extent(branches, extents), *arrays)
        if any(extent is None for extent in shared.flat):
            return None
        return [from_extents(shared, dtype_of_value(first), getattr(first, "divisor", 1))]

    def _require_a_result(self) -> None:
        """No tensor can stand for an empty optional, so a branch that returns one is an error."""
        for name in list(self._live_names()) if len(self._possible) == 2 else ():
            are_empty = [not (isinstance(value, tuple | Stacked) or _is_tensor(value)) for value in self._values(name)]
            if sum(are_empty) == 1:
                self._possible[are_empty.index(True)].branch.failure = f"leaves the optional {name!r} empty."
        if not self._possible:
            raise ValueError(f"neither branch fits. The then branch {self._sides[0].branch.failure}")

    def _join(self, condition: Expr) -> None:
        results: list[list[Expr]] = [[] for _ in self._possible]

        def merged(name: str, *values: Value) -> Any:
            if (known := self._known(values)) is not None:
                return known[0]
            if all(isinstance(value, tuple) for value in values) and len(set(map(len, values))) == 1:
                return tuple(merged(name, *items) for items in zip(*values, strict=True))
            if _are_stacked_alike(values):
                return replace(values[0], tensor=merged(name, *(value.tensor for value in values)))
            if not all(map(_is_tensor, values)) or len(set(map(dtype_of_value, values))) > 1:
                raise ValueError(f"its branches give {name!r} different types, or sequences of different lengths")
            for side, own, value in zip(self._possible, results, values, strict=True):
                with side.branch.resumed():
                    own.append(as_tensor(value))
            return _Result(len(results[0]) - 1)

        def filled(value: Any) -> Value:
            if isinstance(value, tuple):
                return tuple(map(filled, value))
            if isinstance(value, Stacked):
                return replace(value, tensor=filled(value.tensor))
            return tensors[value.index] if isinstance(value, _Result) else value

        values = {name: merged(name, *self._values(name)) for name in reversed(list(self._live_names()))}
        tensors = join(self._layer, condition, [side.branch for side in self._sides], results)
        self._walker.own_values.update({name: filled(value) for name, value in values.items()})


@dataclass(frozen=True)
class _Result:
    index: int


class CapturedValues(dict[str, Value]):
    """The values around a branch, as they are wherever it is taken. Each is made when it is first looked up."""

    def __init__(self, outer: Mapping[str, Value], branch: Branch) -> None:
        self._outer, self._branch = outer, branch
        self._made: dict[str, tuple[Value, Value]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._outer

    def __missing__(self, name: str) -> Value:
        value = self._outer[name]
        if name not in self._made or self._made[name][0] is not value:
            with self._branch.resumed():  # the reader may be in a subgraph of the branch
                self._made[name] = value, self._captured(value)
        return self._made[name][1]

    def _captured(self, value: Value) -> Value:
        if isinstance(value, tuple):
            items = type(value)(map(self._captured, value))
            if isinstance(value, Unstacked) and isinstance(items, Unstacked):
                items.tensor = self._captured(value.tensor)
            return items
        if isinstance(value, Stacked):
            return replace(value, tensor=self._captured(value.tensor))
        if isinstance(value, Extents):
            return from_extents(each(self._branch.relations.restated, value.values), value.dtype, value.divisor)
        return settled(self._branch.captured(value)) if isinstance(value, relax.Expr) and has_shape(value) else value


def _is_tensor(value: Value) -> bool:
    return isinstance(value, relax.Expr | Extents | SubByteTensor)


def _are_stacked_alike(values: Sequence[Value]) -> bool:
    return all(isinstance(value, Stacked) and value.joined_axis == values[0].joined_axis for value in values)


def _has_shape(value: Value) -> bool:
    return has_shape(value) if isinstance(value, relax.Expr) else _is_tensor(value)


def _form_of(value: Value) -> tuple[Any, ...]:
    return dtype_of_value(value), getattr(value, "divisor", 1), *shape_of_value(value)
