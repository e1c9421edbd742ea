"""All that is known of a tensor but its address."""

import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TypeAlias

import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
import numpy as np

Shape: TypeAlias = tuple[int, ...]
Memory: TypeAlias = tuple[int, int, Shape, tuple[int, ...]]  # a tensor's address, itemsize, shape and strides

REMEMBERED_LAYOUTS = 4096  # by each cache of them


@dataclass(frozen=True)
class Layout:
    """Tensors of one kind share one record, so what follows from its fields is worked out once."""

    dtype: str
    itemsize: int
    shape: Shape
    strides: tuple[int, ...]  # in elements
    gpu: int | None  # its number, or None in host memory
    read_only: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @functools.cached_property
    def is_contiguous(self) -> bool:
        return self.is_stored_in(tuple(range(len(self.shape))))

    def is_stored_in(self, order: tuple[int, ...]) -> bool:
        """Whether the elements lie without a gap, with the axes in this order from the outermost."""
        step = 1
        for axis in reversed(order):
            if self.shape[axis] != 1 and self.strides[axis] != step:
                return 0 in self.shape
            step *= self.shape[axis]
        return True


def share_memory(first: Memory, second: Memory) -> bool:
    """Whether two tensors have a byte in common. NumPy works that out from the addresses, and reads nothing."""

    def as_array(address: int, itemsize: int, shape: Shape, strides: tuple[int, ...]) -> np.ndarray:
        fields = {"data": (address, True), "shape": shape, "strides": tuple(itemsize * each for each in strides)}
        return np.asarray(SimpleNamespace(__array_interface__={**fields, "typestr": f"|V{itemsize}", "version": 3}))

    return 0 not in (*first[2], *second[2]) and np.shares_memory(as_array(*first), as_array(*second))


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(REMEMBERED_LAYOUTS)
def contiguous(dtype: str, shape: Shape, gpu: int | None) -> Layout:
    return Layout(dtype, np.dtype(dtype).itemsize, shape, row_major_strides(shape), gpu)
