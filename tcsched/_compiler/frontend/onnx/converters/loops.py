"""Loop and Scan. Each runs as a loop, unless only unrolling can import it, as when its sequences change."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
from tvm import relax

from tcsched._compiler.frontend.limits import MOST_NESTED_LOOPS, MOST_NESTED_STEPS, MOST_STEPS
from tcsched._compiler.frontend.onnx.converters.loop_sequences import as_one_tensor
from tcsched._compiler.frontend.onnx.converters.sequences import Probe, as_sequence, stack, with_first_axis_at
from tcsched._compiler.frontend.onnx.converters.shapes import concatenate, reshape
from tcsched._compiler.frontend.onnx.converters.slicing import part
from tcsched._compiler.frontend.onnx.definitions import all_nodes
from tcsched._compiler.frontend.onnx.extents import (
    Extents,
    Stacked,
    Value,
    as_tensor,
    from_extents,
    objects,
    shape_of_value,
)
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of
from tcsched._compiler.frontend.ops.checks import checked_indices
from tcsched._compiler.frontend.ops.conditions import as_condition, host_number
from tcsched._compiler.frontend.ops.loop_body import row_at
from tcsched._compiler.frontend.ops.loops import Loop, NumbersUnknown, Step, repeat
from tcsched._compiler.frontend.ops.padding import pad
from tcsched._compiler.frontend.ops.slicing import TO_THE_END, reversed_along
from tcsched._compiler.frontend.ops.tensors import like
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import as_constant, dims_of, dtype_of, simplified
from tcsched._tvm.aliases import Dim, Expr


class _Steps:
    """A loop over a node's body.

    `walk(number, carried, count)` emits one of `count` copies of the step. It gives the condition of the next step, or
    None if there is none, and then the body's other outputs.
    """

    def __init__(self, node: Node, walk: Callable[[Dim, list[Value], int], list[Value]], initial: list[Value]) -> None:
        self._node, self._walk, self._initial = node, walk, initial
        body = node.attributes["body"]
        inputs, outputs = ([each.name for each in infos] for infos in (body.input, body.output))
        if node.op == "Loop":  # whose body first takes the step's number and a condition, and first gives a condition
            inputs, outputs = inputs[2:], outputs[1:]
        if len(outputs) < len(initial):
            raise ValueError("its body gives fewer values than it carries")
        if _depth(body) >= MOST_NESTED_LOOPS:
            raise ValueError(f"its loops are nested more than {MOST_NESTED_LOOPS} deep")
        self._row_count, self._wiring = len(outputs) - len(initial), _Wiring(body)
        self._names = list(zip(inputs, outputs[: len(initial)], strict=False))

    def results(self, limit: Dim | None, starts: Value = None) -> list[Value]:
        """The last carried values, and a stack of each other output."""
        loop = Loop(self._node.name, self._step, limit, True if starts is None else as_tensor(starts))
        try:
            return self._as_loop(replace(loop, keeps_numbers_known=True))
        except NumbersUnknown:
            with contextlib.suppress(ValueError):
                return self._unrolled(limit, starts)
            return self._as_loop(loop)
        except ValueError as error:
            reason = error
        try:
            return self._unrolled(limit, starts)
        except _CannotUnroll as error:
            why_not_unrolled = error
        if sequences := [at for at, each in enumerate(self._initial) if isinstance(each, tuple)]:
            try:
                return self._with_sequences_carried(loop, [at for at in sequences if not self._is_unchanged(at)])
            except ValueError as error:
                reason = error
        raise ValueError(f"{str(reason).rstrip('.')}. Nor can it be unrolled, since {why_not_unrolled}")

    def _with_sequences_carried(self, loop: Loop, places: list[int]) -> list[Value]:
        def walk(at: int, number: Dim, sequence: Value) -> object:
            return self._walk(number, [*self._initial[:at], sequence, *self._initial[at + 1 :]], 1)

        for at in places:
            whole = as_one_tensor(self._node, self._initial[at], functools.partial(walk, at))
            if whole.joined_axis is not None or not self._is_appended(at):
                self._initial = [*self._initial[:at], whole, *self._initial[at + 1 :]]
        return self._as_loop(loop)

    def _as_values(self, tensors: list[Expr]) -> Iterator[tuple[int, Value]]:
        """Each carried tensor's place, and the value that it stands for."""
        for at, tensor in zip(self._carried, tensors, strict=True):
            first = self._initial[at]
            yield at, replace(first, tensor=tensor) if isinstance(first, Stacked) else _as_value(tensor)

    def _is_unchanged(self, at: int) -> bool:
        return self._wiring.origin(self._names[at][1]) == self._names[at][0]

    def _is_appended(self, at: int) -> bool:
        return isinstance(self._initial[at], tuple) and self._wiring.only_appends(*self._names[at])

    @property
    def _carried(self) -> list[int]:
        return [at for at in range(len(self._initial)) if not self._is_unchanged(at) and not self._is_appended(at)]

    def _step(self, number: Dim, tensors: list[Expr]) -> Step:
        appended = list(filter(self._is_appended, range(len(self._initial))))
        values = dict(enumerate(self._initial))
        values |= {at: Probe() if isinstance(values[at], Probe) else () for at in appended}
        values |= self._as_values(tensors)
        condition, *results = self._walk(number, list(values.values()), 1)
        if any(len({getattr(each[at], "joined_axis", None) for each in (values, results)}) > 1 for at in self._carried):
            raise ValueError("it replaces a sequence by one whose tensors differ along another axis")
        return Step(
            _as_tensors([results[at] for at in self._carried]),
            _as_tensors([results[at] for at in range(len(values), len(results)) if self._node.uses(at)]),
            _as_tensors([results[at][0] for at in appended]),
            None if condition is None else as_tensor(condition),
        )

    def _as_loop(self, loop: Loop) -> list[Value]:
        last, stacks = repeat(loop, _as_tensors([self._initial[at] for at in self._carried]))
        results, count = [*self._initial, *[None] * self._row_count], len(self._initial)
        used = [at for at in range(count, len(results)) if self._node.uses(at)]
        for at, value in (*self._as_values(last), *zip(used, stacks, strict=False)):
            results[at] = value
        for at, items in zip(filter(self._is_appended, range(count)), stacks[len(used) :], strict=True):
            before = [stack(self._node, list(self._initial[at]), 0)] if self._initial[at] else []
            results[at] = as_sequence(self._node, emit(concatenate(self._node, [*before, items], 0)))
        return results

    def _unrolled(self, limit: Dim | None, condition: Value) -> list[Value]:
        node, carried, steps = self._node, self._initial, list[list[Value]]()
        if limit is not None and not isinstance(limit, int):
            raise _CannotUnroll("its number of steps is not fixed")
        while limit is None or len(steps) < limit:
            if not isinstance(goes_on := condition is None or as_condition(as_tensor(condition)), bool):
                raise _CannotUnroll("its condition is not a constant")
            if not goes_on:
                break
            # With a condition, a large limit may not be reached.
            count = len(steps) + 1 if limit is None or (condition is not None and limit > MOST_STEPS) else limit
            if count > MOST_STEPS:
                raise _CannotUnroll(f"it has more than {MOST_STEPS:,} steps")
            if count * node.repeats > MOST_NESTED_STEPS:
                raise _CannotUnroll(f"it and the loops around it have more than {MOST_NESTED_STEPS:,} steps in all")
            condition, *results = self._walk(len(steps), carried, count)
            carried = results[: len(carried)]
            steps.append(results[len(carried) :])
        return [*carried, *(stack(node, list(values), 0) for values in zip(*steps, strict=True))]


def _depth(graph: onnx.GraphProto) -> int:
    """Of the loops within it."""
    inner = (
        (node.op_type in CONVERTERS) + _depth(each.g) for node in graph.node for each in node.attribute if each.g.node
    )
    return max(inner, default=0)


class _CannotUnroll(ValueError):
    pass


class _Wiring:
    """What a body does with the values that it carries."""

    def __init__(self, body: onnx.GraphProto) -> None:
        self._makers = {name: node for node in body.node for name in node.output}
        nodes = list(all_nodes(body.node))
        graphs = [body, *(each.g for node in nodes for each in node.attribute)]
        self._reads = Counter(name for node in nodes for name in node.input)
        self._reads.update(info.name for graph in graphs for info in graph.output)

    def origin(self, name: str) -> str:
        return self._copies(name)[-1]

    def _copies(self, name: str) -> list[str]:
        names = {name: None}
        while (node := self._makers.get(name)) is not None and node.op_type == "Identity" and node.input:
            if (name := node.input[0]) in names:
                break
            names[name] = None
        return list(names)

    def only_appends(self, given: str, result: str) -> bool:
        """Whether the result is the given sequence and one more tensor, and nothing else reads either."""
        node = self._makers.get(self.origin(result))
        if node is None or node.op_type != "SequenceInsert" or list(filter(None, node.input[::2])) != [given]:
            return False
        return all(self._reads[name] == 1 for name in (given, *self._copies(result)))


def _as_tensors(values: Sequence[Value]) -> list[Expr]:
    values = [value.tensor if isinstance(value, Stacked) else value for value in values]
    if not all(isinstance(value, relax.Expr | Extents) for value in values):
        raise ValueError("it changes an optional, or a sequence by more than appending to it")
    return list(map(as_tensor, values))


def _as_value(tensor: Expr) -> Value:
    """A counter takes part in arithmetic on shapes."""
    number = host_number(tensor)
    return tensor if number is None else from_extents(objects([number]).reshape(dims_of(tensor)), dtype_of(tensor))


def _loop(node: Node) -> list[Value]:
    """Without a first condition, the body's is ignored, as long as there is a trip count."""
    starts, limit = node.value(1), None
    if node.value(0) is not None:
        known = node.integers(0)
        (limit,) = known or node.read_back(relax.op.maximum(node.tensor(0), like(node.tensor(0), 0)))
    if starts is None and limit is None:
        starts = as_constant(np.array(True))
    if starts is not None and isinstance(limit, int) and limit >= TO_THE_END:  # as exporters write a `while` loop
        limit = None
    holds = as_constant(np.ones([] if starts is None else [1] * len(shape_of_value(starts)), bool))

    def walk(number: Dim, carried: list[Value], count: int) -> list[Value]:
        condition, *results = node.walk(node.attributes["body"], [from_extents(number), holds, *carried], count)
        return [None if starts is None else condition, *results]

    return _Steps(node, walk, node.inputs[2:]).results(limit, starts)


def _row(node: Node, value: Value, axis: int, position: Dim) -> Value:
    if not isinstance(position := simplified(position), int):
        return row_at(as_tensor(value), axis, position)
    shape = shape_of_value(value)
    return reshape(node, part(value, axis, position, 1), shape[:axis] + shape[axis + 1 :])


def _setting(node: Node, key: str, index: int) -> int:
    return node.attributes[key][index] if key in node.attributes else 0


def _scan(node: Node) -> list[Value]:
    if not 0 < (count := node.attributes["num_scan_inputs"]) <= len(node.inputs) - (node.opset < 9):
        raise ValueError(f"it cannot scan {count} of its inputs")
    if node.opset < 9:
        return _scan_of_a_batch(node, count)
    states, inputs = node.inputs[:-count], node.inputs[-count:]
    axes = [axis_of(_setting(node, "scan_input_axes", at), len(shape_of_value(x))) for at, x in enumerate(inputs)]
    inputs, length = _of_one_length(node, inputs, axes)
    results = _scanned(node, states, inputs, axes, length, "scan_input_directions")
    for index, at in enumerate(range(len(states), len(results))):
        if results[at] is None:
            continue
        stacked = as_tensor(results[at])
        if _setting(node, "scan_output_directions", index):
            stacked = reversed_along(stacked, 0)
        results[at] = with_first_axis_at(stacked, _setting(node, "scan_output_axes", index))
    return results


def _of_one_length(node: Node, values: list[Value], axes: list[int]) -> tuple[list[Value], Dim]:
    shapes = list(map(shape_of_value, values))
    length = min((shape[axis] for shape, axis in zip(shapes, axes, strict=True)), key=lambda n: not isinstance(n, int))
    wanted = ([*shape[:axis], length, *shape[axis + 1 :]] for shape, axis in zip(shapes, axes, strict=True))
    return [node.fitted(as_tensor(value), shape) for value, shape in zip(values, wanted, strict=True)], length


def _scanned(
    node: Node, states: list[Value], inputs: list[Value], axes: list[int], length: Dim, directions: str
) -> list[Value]:
    def walk(number: Dim, carried: list[Value], count: int) -> list[Value]:
        positions = [length - 1 - number if _setting(node, directions, at) else number for at in range(len(inputs))]
        rows = [_row(node, *each) for each in zip(inputs, axes, positions, strict=True)]
        return [None, *node.walk(node.attributes["body"], [*carried, *rows], count)]

    return _Steps(node, walk, states).results(length)


def _scan_of_a_batch(node: Node, count: int) -> list[Value]:
    """In opset 8, every input and output has a batch axis, and each sequence may have a length of its own."""
    values, batch = _of_one_length(node, node.inputs[1:], [0] * (len(node.inputs) - 1))
    inputs, longest = _of_one_length(node, values[-count:], [1] * count)
    lengths = node.tensor(0)
    if lengths is not None:
        lengths = checked_indices(node.fitted(lengths, [batch]), longest + 1, from_end=False)
    one = replace(node, used=(True,) * len(node.attributes["body"].output))

    def step(number: Dim, _: list[Expr]) -> Step:
        states, own = ([_row(node, each, 0, number) for each in some] for some in (values[:-count], inputs))
        length = longest if lengths is None else node.read_back(_row(node, lengths, 0, number))[0]
        results = _as_tensors(_scanned(one, states, own, [0] * count, length, "directions"))
        padded = (
            pad(x, [(0, simplified(longest - length)), *[(0, 0)] * (x.ty.ndim - 1)]) for x in results[len(states) :]
        )
        return Step([], [*results[: len(states)], *map(emit, padded)])

    return list(repeat(Loop(node.name, step, batch), [])[1])


CONVERTERS = {
    "Loop": Converter(_loop, "body"),
    "Scan": Converter(
        _scan,
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
    ),
}
