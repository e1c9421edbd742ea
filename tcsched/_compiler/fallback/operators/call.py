"""A call to an operator, as its definition sees it, and what many definitions need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tcsched._compiler.fallback.ir.indices import Index
from tcsched._compiler.fallback.ir.tensors import Indices, Tensor, mapped, reshaped
from tcsched._compiler.fallback.ir.values import cast


@dataclass(frozen=True)
class OperatorCall:
    args: list[Any]  # tensors, scalars, strings and lists of them; None for a shape
    attrs: Any
    shapes: list[Indices]  # of the results
    dtypes: list[str]
    shared: dict[object, Any]  # tensors that one call of a block defines and later ones reuse
    variable: str  # the name of the result, which tells its layer

    @property
    def shape(self) -> Indices:
        return self.shapes[0]

    @property
    def dtype(self) -> str:
        return self.dtypes[0]

    def axes(self, given: Any) -> list[int]:
        """An attribute that names axes of the first argument: one, several, or None for all."""
        rank = len(self.args[0].shape)
        if given is None or not rank:
            return list(range(rank))
        return sorted(int(axis) % rank for axis in (given if isinstance(given, Sequence) else [given]))

    def result(self, x: Tensor, number: int = 0) -> Tensor:
        """The same elements, with the shape and the dtype of the call's result."""
        return reshaped(converted(x, self.dtypes[number]), self.shapes[number])


Definer: TypeAlias = Callable[[OperatorCall], Tensor | list[Tensor]]


def converted(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else mapped(dtype, lambda each: cast(each, dtype), x)


def replaced(at: Sequence[Index], axis: int, *new: Index) -> Indices:
    return (*at[:axis], *new, *at[axis + 1 :])
