"""A kernel of another compiler, with inputs and the result that NumPy gives for them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tcsched.emulator._arrays import lazy_zeros
from tcsched.emulator._run import run


@dataclass(frozen=True)
class Witness:
    ptx: str
    grid: Any
    threads: int
    shared_bytes: int
    arrays: list[np.ndarray]  # the last is the output
    expected: np.ndarray
    arguments: Callable[[list[np.ndarray]], list[Any]] = list
    options: dict[str, Any] = field(default_factory=dict)  # of the launch
    tolerance: float = 0

    def launch(self, arrays, ptx=None, **options):
        shape = {"grid": self.grid, "block": self.threads, "shared_bytes": self.shared_bytes}
        return run(ptx or self.ptx, args=self.arguments(arrays), memory=arrays, **shape, **self.options, **options)

    def check(self, ptx=None, **options):
        """Runs the kernel, or a mutant of it, on copies of the arrays, and returns the counters."""
        arrays = [aligned_copy(array) for array in self.arrays]
        result = self.launch(arrays, ptx, **options)
        np.testing.assert_allclose(arrays[-1], self.expected, rtol=0, atol=self.tolerance)
        return result.counters


def aligned_copy(array):
    copy = lazy_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy
