"""`--state`: an input and an output that are one buffer, which the loaded model owns.

If the output is longer than the input, the buffer has room for the greatest size of that axis. The graph then reads
its first rows, and writes the output over them. `append_rows` leaves out the rows that do not change.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import onnx

from tcsched._base.errors import Refused, unknown
from tcsched._compiler.frontend.ops.slicing import slice_at
from tcsched._compiler.frontend.ops.state import write_at
from tcsched._compiler.frontend.ops.tensors import positions, scalar, with_shape
from tcsched._compiler.frontend.relations import Learned
from tcsched._compiler.frontend.shapes import Dynamic, Shape
from tcsched._compiler.frontend.signature import Signature, refusing
from tcsched._compiler.frontend.values import same_extent
from tcsched._compiler.graph.attributes import shown_axis
from tcsched._compiler.graph.exprs import axis_names, dims_of, dtype_of, is_tensor, simplified, variables_of
from tcsched._tvm.aliases import Dim, Expr

_EXAMPLE = "'past_key_values.*=present.*'"


def state_pairs(state: Any, inputs: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    """The output of each input that is state. A `*` of an output's name stands for what that of the input matched."""
    pairs: dict[str, str] = {}
    for pattern, template in _patterns(state):
        if pattern.count("*") != template.count("*"):
            raise Refused(f"the state {pattern!r} and its output {template!r} must have as many * as each other.")
        expression = re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.DOTALL)
        if not (matches := [match for name in inputs if (match := expression.fullmatch(name))]):
            raise Refused(f"in --state, {unknown('input', pattern, inputs)}")
        for match in matches:
            output = "".join(part + text for part, text in zip(template.split("*"), (*match.groups(), ""), strict=True))
            if output not in outputs:
                raise Refused(f"in --state, for the input {match[0]!r}: {unknown('output', output, outputs)}")
            if pairs.setdefault(match[0], output) != output:
                raise Refused(f"--state gives the input {match[0]!r} two outputs, {pairs[match[0]]!r} and {output!r}.")
    return {name: pairs[name] for name in inputs if name in pairs}


def _patterns(state: Any) -> Iterable[tuple[str, str]]:
    given = list(state.items() if isinstance(state, Mapping) else state if isinstance(state, list | tuple) else [state])
    for each in given if state else ():
        pair = [part.strip() for part in each.split("=")] if isinstance(each, str) else each
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not all(isinstance(n, str) and n for n in pair):
            raise Refused(f"cannot read the state {each!r}. It names an input and an output, as in {_EXAMPLE}.")
        yield pair[0], pair[1]


def with_capacities(
    graph: onnx.GraphProto, state: Collection[str], declared: Mapping[str, Shape | None], shapes: dict[str, Shape]
) -> dict[str, Shape]:
    """A number that is given for an open axis along which a state is concatenated is that cache's capacity."""
    shapes = dict(shapes)
    for node in (node for node in graph.node if node.op_type == "Concat"):
        for name in (name for name in node.input if name in state and declared[name]):
            shape, own = list(shapes[name]), declared[name] or ()
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0) % len(shape)
            if isinstance(open_axis := own[axis], Dynamic) and isinstance(capacity := shape[axis], int):
                shape[axis] = Dynamic(open_axis.name or f"{name}_{axis}", 0, capacity)
                shapes[name] = tuple(shape)
    return shapes


class _Growing(NamedTuple):
    axis: int
    capacity: int


class JoinedState:
    """Which axes grow is learned from a first walk of the graph, in which each input is taken as it is declared."""

    def __init__(
        self, signature: Signature, pairs: dict[str, str], shapes: dict[str, Shape], dtypes: dict[str, str]
    ) -> None:
        self._signature, self._pairs, self._dtypes = signature, pairs, dtypes
        given = {axis for name, shape in shapes.items() if name not in pairs for axis in shape}
        # A cache starts empty, whatever range its axis is given.
        self._shapes = {
            name: [
                replace(axis, low=0) if isinstance(axis, Dynamic) and axis not in given else axis
                for axis in shapes[name]
            ]
            for name in pairs
        }
        self._growing: dict[str, _Growing] = {}

    def declare(self) -> None:
        """Each growing axis has a counter on the GPU, and an empty tensor whose shape tells the host its size."""
        signature = self._signature
        signature.clear_state()
        signature.growing_axes = {name: each.axis for name, each in self._growing.items()}
        for name in self._pairs:
            shape = self._shape(name)
            if name in self._growing:
                shape[self._growing[name].axis] = self._growing[name].capacity
            signature.add_state(name, shape, self._dtypes[name])
        lengths = {self._counter_of(name): self._length(name) for name in self._growing}
        for counter in lengths:
            signature.add_state(counter, [], "int64")
        signature.updated = list(signature.state.values())
        for counter, length in lengths.items():
            signature.add_state(f"{counter}, as a shape", [length, 0], "uint8")

    def values(self) -> dict[str, Expr]:
        """What the graph reads for each input."""
        state = self._signature.state
        values = {name: state[name] for name in self._pairs}
        for name, (axis, _) in self._growing.items():
            values[name] = slice_at(state[name], axis, 0, self._length(name))
        return values

    def new_values(self, outputs: Mapping[str, Expr]) -> list[Expr]:
        """Of `signature.updated`."""
        presents = {name: outputs[output] for name, output in self._pairs.items()}
        known = dict(self._growing)
        for name, present in presents.items():
            self._learn_axes(name, present)
        if self._growing != known:
            raise Learned
        self._fix_capacities()
        counters = {self._counter_of(name): name for name in self._growing}
        buffers = [self._new_buffer(name, present) for name, present in presents.items()]
        return buffers + [self._new_count(counter, name, presents) for counter, name in counters.items()]

    def _shape(self, name: str) -> list[Dim]:
        return [simplified(self._signature.extent(axis)) for axis in self._shapes[name]]

    def _length(self, name: str) -> Dim:
        return self._shape(name)[self._growing[name].axis]

    def _counter_of(self, name: str) -> str:
        return f"rows along {self._signature.relations.text(self._length(name))}"

    def _learn_axes(self, name: str, present: Expr) -> None:
        relations, shape = self._signature.relations, self._shape(name)
        what = f"the state {name!r} and its output {self._pairs[name]!r}"
        if not is_tensor(present) or dtype_of(present) != self._dtypes[name] or present.ty.ndim != len(shape):
            raise Refused(f"{what} must be tensors of one dtype and rank.")
        pairs = zip(shape, dims_of(present), strict=True)
        for axis, (old, new) in enumerate((relations.resolved(old), relations.resolved(new)) for old, new in pairs):
            if same_extent(old, new) or (name in self._growing and self._growing[name].axis == axis):
                continue
            if axis_names(new) - relations.axes.keys() and axis_names(old) - self._input_axes():
                raise Refused(
                    f"{what} cannot be one buffer: the output's length along axis {axis} depends on data, or on the "
                    "branch that is taken. Leave the pair out of --state, or compile a model of one branch, such as "
                    "optimum's decoder_with_past_model.onnx."
                )
            if axis_names(old) and not axis_names(old) & axis_names(new):  # as where an RNN's batch has two names
                with refusing(f"{what} must have one shape", (ValueError,)):
                    relations.fix(old, new) if isinstance(new, int) else relations.equate(old, new)
                continue
            if name in self._growing:
                raise Refused(f"{what} differ along two axes, and a cache may grow along one.")
            declared = self._shapes[name][axis]
            if not isinstance(declared, Dynamic) or not declared.high:
                raise Refused(
                    f"{what} have {relations.text(old)} and {relations.text(new)} along axis {axis}. If it is a cache "
                    "that grows, give that axis a range in --shape, as in 0..2048. Its end is the cache's capacity."
                )
            self._growing[name] = _Growing(axis, declared.high)
            if axis_names(new):
                relations.require_not_negative(declared.high - new)

    def _input_axes(self) -> set[str]:
        dims = (dim for each in self._signature.inputs.values() for dim in dims_of(each))
        return set().union(*(axis_names(self._signature.relations.resolved(dim)) for dim in dims))

    def _fix_capacities(self) -> None:
        """An axis that neither grows nor is an input's, as that of a cache of fixed size, takes its greatest size."""
        relations = self._signature.relations
        known = self._input_axes().union(*(axis_names(self._length(name)) for name in self._growing))
        for name in self._pairs:
            for variable in (each for dim in self._shape(name) for each in variables_of(dim) if each.name not in known):
                if (high := relations.axes[variable.name][1].high) is None:
                    raise Refused(
                        f"no input gives the axis {shown_axis(variable.name)} of the state {name!r}. Use --shape."
                    )
                relations.fix(variable, high)
                raise Learned

    def _new_buffer(self, name: str, present: Expr) -> Expr:
        if name not in self._growing:
            return present
        buffer, axis = self._signature.state[name], self._growing[name].axis
        shape = dims_of(buffer)
        shape[axis] = dims_of(present)[axis]
        return write_at(buffer, with_shape(present, shape), positions([1, shape[axis]], 1), axis)

    def _new_count(self, counter: str, name: str, presents: Mapping[str, Expr]) -> Expr:
        names = [each for each in self._growing if self._counter_of(each) == counter]
        length, *others = (dims_of(presents[each])[self._growing[each].axis] for each in names)
        for each, other in zip(names[1:], others, strict=True):
            if not same_extent(length, other):
                raise Refused(f"the states {names[0]!r} and {each!r} share an axis, but do not grow alike.")
        capacity = min(self._growing[each].capacity for each in names)
        self._signature.growth[f"{counter}, as a shape"] = (length, capacity)
        return scalar(length, "int64")
