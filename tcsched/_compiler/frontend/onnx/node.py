"""What a converter is given, and how one is declared."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from tvm import relax

from tcsched._compiler.frontend.limits import require_few_parts
from tcsched._compiler.frontend.onnx.definitions import default_attributes
from tcsched._compiler.frontend.onnx.extents import Extents, Value, as_tensor, dtype_of_value, is_small, moved
from tcsched._compiler.frontend.ops.selection import read_back
from tcsched._compiler.frontend.ops.tensors import HALVES, as_dtype, broadcast_shape, checked_shape, unstretched
from tcsched._compiler.frontend.relations import Relations
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import array_in, dims_of, dtype_of, is_constant, is_float, size_of
from tcsched._tvm.aliases import Dim, Expr


@dataclass(frozen=True)
class Node:
    """One ONNX node with its inputs converted, and with the standard's default for each attribute that it lacks."""

    name: str
    op: str
    inputs: list[Value]
    attributes: dict[str, Any]
    used: tuple[bool, ...]  # whether anything reads each output
    opset: int
    relations: Relations
    # Emits a subgraph on these inputs, as one of so many copies.
    walk: Callable[[onnx.GraphProto, list[Value], int], list[Value]]
    repeats: int  # the steps of the unrolled loops around it, multiplied

    def value(self, index: int) -> Value:
        return self.inputs[index] if index < len(self.inputs) else None

    def tensor(self, index: int) -> Expr:
        """An input as a tensor, or None if it is left out."""
        return as_tensor(self.value(index))

    def tensors(self) -> list[Expr]:
        return list(map(as_tensor, self.inputs))

    def array(self, index: int) -> np.ndarray | None:
        """An input's numbers, if it is a constant."""
        return array_in(self.inputs[index]) if is_constant(self.value(index)) else None

    def integers(self, index: int) -> list[Dim] | None:
        """An input's numbers and run-time extents, or None if it is left out or depends on the model's data."""
        value = self.value(index)
        if isinstance(value, Extents):
            return value.values.ravel().tolist() if value.divisor == 1 else None
        array = self.array(index)
        return None if array is None else array.astype(np.int64).ravel().tolist()

    def argument(self, name: str, index: int) -> list[Dim] | None:
        """Integers that must not depend on data: an attribute in old opsets, and an input in later ones."""
        if name in self.attributes:
            return np.ravel(self.attributes[name]).tolist()
        found = self.integers(index)
        if found is None and self.value(index) is not None:
            raise ValueError(f"its input {name!r} depends on the model's data, and must be a constant")
        return found

    def uses(self, output: int) -> bool:
        return output < len(self.used) and self.used[output]

    def as_op(self, op: str, inputs: list[Value], **attributes: Any) -> "Node":
        """This node as another operator, with its attributes and these others."""
        merged = {**default_attributes(op, self.opset), **self.attributes, **attributes}
        return replace(self, op=op, inputs=list(map(emit, inputs)), attributes=merged)

    def fitted(self, tensor: Expr, shape: Sequence[Dim]) -> Expr:
        """A tensor that must have this shape. What cannot be shown while importing is checked when the model runs."""
        pairs = zip(dims_of(tensor), shape, strict=True)
        unequal = [(own, wanted) for own, wanted in pairs if not same_extent(own, wanted)]
        for own, wanted in unequal:
            self.relations.expect_equal(own, wanted)
        return checked_shape(tensor, shape) if unequal else tensor

    def broadcastable(self, *tensors: Expr) -> list[Expr]:
        """The tensors, in a form in which TVM can tell that their shapes broadcast. A dynamic axis is not stretched."""
        emitted = list(map(emit, tensors))
        common = broadcast_shape(list(map(dims_of, emitted)))
        return [self.fitted(tensor, unstretched(dims_of(tensor), common)) for tensor in emitted]

    def read_back(self, tensor: Expr) -> list[Dim]:
        require_few_parts(size_of(dims_of(emit(tensor))))
        return read_back(tensor)

    def extents(self, index: int) -> list[Dim]:
        """An input that holds extents, which are read back if they depend on the model's data."""
        found = self.integers(index)
        return self.read_back(self.tensor(index)) if found is None else found


Convert = Callable[[Node], Value | list[Value]]


@dataclass(frozen=True)
class Converter:
    """A converter, with the attributes and inputs that it heeds. A node that has any other is refused."""

    convert: Convert
    attributes: str = ""  # those that it heeds, or that cannot affect the result; others must have their defaults
    inputs: Sequence[int] | None = None  # those that it reads, if the standard does not list them
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of attributes, if the standard does not give them
    takes_sub_byte: bool = False  # inputs of 2 or 4 bits, which `Node.tensor` widens to 8


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def in_float32(convert: Convert) -> Convert:
    """A converter of several steps, which for half-precision inputs computes in float32 and rounds once."""

    @functools.wraps(convert)
    def widened(node: Node) -> Value | list[Value]:
        dtype = dtype_of_value(node.inputs[0])
        if dtype not in HALVES:
            return convert(node)
        result = convert(with_halves_widened(node))
        results = [emit(each) for each in (result if isinstance(result, list) else [result])]
        return [as_dtype(each, dtype) if each is not None and is_float(dtype_of(each)) else each for each in results]

    return widened


def with_halves_widened(node: Node) -> Node:
    """The node with float32 for its half-precision inputs; the node itself if it has none."""

    def is_half(value: Value) -> bool:
        return isinstance(value, relax.Expr) and dtype_of(value) in HALVES

    def widened(value: Value) -> Value:
        return moved(value, lambda array: array.astype(np.float32)) if is_small(value) else as_dtype(value, "float32")

    inputs = [widened(value) if is_half(value) else value for value in node.inputs]
    return replace(node, inputs=inputs) if any(map(is_half, node.inputs)) else node
