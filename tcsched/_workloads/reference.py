"""The interface of a reference: all that a check knows about an operator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from tcsched._base.dtypes import is_integer
from tcsched._workloads.records import TensorSpec, Workload
from tcsched._workloads.tiles import OutputTiles

Range: TypeAlias = tuple[np.ndarray, np.ndarray]  # the lowest and the highest right values, in the output's dtype
Shape: TypeAlias = int | tuple[int, ...]
Kind = TypeVar("Kind", bound=Workload)


@dataclass(frozen=True)
class Reference(ABC, Generic[Kind]):
    """What a static workload computes, in NumPy. `exact` says that the inputs are small integers."""

    workload: Kind

    @abstractmethod
    def sample_values(
        self, tensor: TensorSpec, shape: Shape, generator: np.random.Generator, *, exact: bool
    ) -> np.ndarray:
        """Values for some or all of one input, such that a wrong kernel shows in the output."""

    @abstractmethod
    def output(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """The correctly rounded output."""

    @abstractmethod
    def allowed_range(self, inputs: Sequence[np.ndarray], *, exact: bool) -> Range:
        """The range of each output."""

    @abstractmethod
    def allowed_range_at(self, inputs: Sequence[np.ndarray], points: np.ndarray, *, exact: bool) -> Range:
        """`allowed_range` at these flat indices of the output, at a cost that does not grow with the output."""

    def updated(self, inputs: Sequence[np.ndarray], output: np.ndarray) -> dict[str, np.ndarray]:
        """What each of the workload's `updated` inputs must hold after a kernel has given this output."""
        return {}

    @abstractmethod
    def sample_points(self, side: int, seed: int) -> np.ndarray:
        """At most `side`² sorted flat indices of the output, its first and last among them."""

    @abstractmethod
    def tiles(self, config: Mapping[str, Any]) -> OutputTiles:
        """How a kernel with this config divides the output among its blocks."""


def rounded(value: np.ndarray, dtype: str) -> np.ndarray:
    """An integer saturates, and a float overflows to an infinity."""
    if is_integer(dtype):
        return np.clip(value, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    with np.errstate(over="ignore"):
        return value.astype(dtype)
