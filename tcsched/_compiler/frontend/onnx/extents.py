"""Values that are known while importing: constants, and small tensors of run-time extents.

Exporters compute a Reshape's target with small tensors. Doing that here leaves none of it to run on the GPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from tvm import relax

from tcsched._compiler.frontend.values import emit, has_shape
from tcsched._compiler.graph.bit_fields import unpack
from tcsched._compiler.graph.exprs import (
    array_in,
    as_constant,
    cast,
    dims_of,
    dtype_of,
    is_constant,
    is_static,
    name_of,
    named_constant,
    simplified,
)
from tcsched._tvm.aliases import Dim, Expr

# What a node reads or gives: a Relax expression, `Extents`, a `SubByteTensor`, a tuple or `Stacked` for a sequence, or
# None for what is left out.
Value: TypeAlias = Any

MOST_ELEMENTS = 64


@dataclass(frozen=True, eq=False)
class Extents:
    """A tensor of expressions in the dynamic axes. One of a float dtype holds them over a common divisor."""

    values: np.ndarray  # of dtype object
    dtype: str = "int64"
    divisor: int = 1


@dataclass(frozen=True, eq=False)
class SubByteTensor:
    """A weight of 2 or 4 bits, as the bytes that the model stores. They have its rows, if each is whole bytes."""

    octets: Expr
    shape: list[int]
    dtype: str

    @property
    def bits(self) -> int:
        return int(self.dtype[-1])

    def widened(self) -> Expr:
        """As int8 or uint8."""
        count = self.shape[-1] if self.octets.ty.ndim > 1 else math.prod(self.shape)
        integers = emit(unpack(emit(self.octets), self.bits, count, is_signed=not self.dtype.startswith("u")))
        return integers if dims_of(integers) == self.shape else emit(relax.op.reshape(integers, self.shape))


@dataclass(frozen=True, eq=False)
class Stacked:
    """A sequence of any length, as one tensor whose first axis counts its items.

    Items that may differ along one axis are joined along that instead, and can no longer be told apart.
    """

    tensor: Expr
    joined_axis: int | None = None


class Unstacked(tuple[Value, ...]):
    """The items of such a tensor, if they are few. A loop that reads or writes the sequence needs the tensor."""

    tensor: Expr


def from_extents(values: Dim | Sequence[Dim] | np.ndarray, dtype: str = "int64", divisor: int = 1) -> Value:
    """A constant if every value is a number, else `Extents`."""
    array = each(simplified, objects(values))
    if not all(isinstance(value, int) for value in array.flat):
        return Extents(array, dtype, divisor)
    numbers = array.astype(np.int64)
    return as_constant(numbers if divisor == 1 else numbers / divisor, dtype)


def objects(values: Any) -> np.ndarray:
    """An array of dtype object. NumPy must not look inside an expression for a sequence."""
    if isinstance(values, np.ndarray | np.generic):
        return np.asarray(values).astype(object)
    listed = isinstance(values, list | tuple)
    array = np.empty(len(values) if listed else 1, dtype=object)
    for index, value in enumerate(values if listed else [values]):
        array[index] = value
    return array if listed else array.reshape(())


def each(function: Callable[..., Any], *arrays: np.ndarray | int) -> np.ndarray:
    spread = np.broadcast_arrays(*map(objects, arrays))
    results = [function(*values) for values in zip(*(array.flat for array in spread), strict=True)]
    return objects(results).reshape(spread[0].shape)


def shape_of_value(value: Value) -> list[Dim]:
    if isinstance(value, SubByteTensor):
        return list(value.shape)
    return list(value.values.shape) if isinstance(value, Extents) else dims_of(value)


def dtype_of_value(value: Value) -> str:
    return value.dtype if isinstance(value, Extents | SubByteTensor) else dtype_of(value)


def is_small(value: Value) -> bool:
    """Whether it is known, and few enough numbers to be part of a shape."""
    return isinstance(value, Extents) or (is_constant(value) and math.prod(dims_of(value)) <= MOST_ELEMENTS)


def moved(value: Value, move: Callable[[np.ndarray], Any]) -> Value | None:
    """A known value with its elements rearranged by a NumPy function. None for any other value."""
    if isinstance(value, Extents):
        return from_extents(move(value.values), value.dtype, value.divisor)
    if not is_constant(value):
        return None
    array, name = move(array_in(value)), name_of(value)
    return as_constant(array) if name is None else named_constant(array, name)


def settled(value: Value) -> Value:
    """A tensor with no elements is a constant, so that no kernel is built for it."""
    if not isinstance(value, relax.Expr) or is_constant(value):
        return value
    if not has_shape(value):
        raise ValueError("the shape of its result cannot be found before the model runs")
    shape = dims_of(value)
    return as_constant(np.zeros(shape, dtype_of(value))) if is_static(shape) and not math.prod(shape) else value


def as_tensor(value: Value) -> Expr:
    """Extents are computed on the device. Any other value is a tensor already."""
    if isinstance(value, SubByteTensor):
        return value.widened()
    if not isinstance(value, Extents):
        return value
    parts = list(map(_as_vector, value.values.flat))
    joined = parts[0] if len(parts) == 1 else relax.op.concat(parts)
    result = cast(emit(relax.op.reshape(joined, list(value.values.shape))), value.dtype)
    return emit(result if value.divisor == 1 else result / relax.const(value.divisor, value.dtype))


def _as_vector(extent: Dim) -> Expr:
    if isinstance(extent, int):
        return relax.const([extent], "int64")
    return relax.op.arange(extent, extent + 1, 1, "int64")
