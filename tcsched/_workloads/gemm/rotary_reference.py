"""A projection's rotary embedding and its write to the caches, in NumPy and float64."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.rotary import CACHES, HEADS_FIRST, Rotary
from tcsched._workloads.records import TensorSpec
from tcsched._workloads.reference import Range, Reference, Shape, rounded
from tcsched._workloads.tiles import OutputTiles

# Relative errors in float32: of two products and their sum, and of a mean of squares, its root and two products.
_ROTATION_ERROR, _NORM_ERROR = 2.0**-22, 2.0**-19


@dataclass(frozen=True)
class RotaryReference(Reference[Matmul]):
    projection: Reference  # of the workload without its rotary embedding

    @property
    def _rotary(self) -> Rotary:
        assert self.workload.rotary
        return self.workload.rotary

    def sample_values(
        self, tensor: TensorSpec, shape: Shape, generator: np.random.Generator, *, exact: bool
    ) -> np.ndarray:
        if tensor in self.projection.workload.inputs:
            return self.projection.sample_values(tensor, shape, generator, exact=exact)
        if tensor.name == "slots":
            # No two are equal. Of several rows, some may lie outside the cache, at either end.
            rows = int(np.prod(shape))
            outside = rows // 4
            return generator.choice(max(self._rotary.slots, rows) + 2 * outside, rows, replace=False) - outside
        values = generator.integers(-2, 3, shape) if exact else generator.uniform(-1, 1, shape)
        return values.astype(tensor.dtype)

    def output(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        projected = self.projection.output(self._of_projection(inputs))
        return self.rotated_range(inputs, (projected, projected), rounds=False)[0]

    def allowed_range(self, inputs: Sequence[np.ndarray], *, exact: bool) -> Range:
        return self.rotated_range(inputs, self.projection.allowed_range(self._of_projection(inputs), exact=exact))

    def allowed_range_at(self, inputs: Sequence[np.ndarray], points: np.ndarray, *, exact: bool) -> Range:
        size = self._rotary.head_dim
        heads, head_of = np.unique(points // size, return_inverse=True)
        whole = (heads[:, None] * size + np.arange(size)).reshape(-1)
        projected = self.projection.allowed_range_at(self._of_projection(inputs), whole, exact=exact)
        low, high = (each[head_of * size + points % size] for each in self.rotated_range(inputs, projected, heads))
        return low, high

    def sample_points(self, side: int, seed: int) -> np.ndarray:
        return self.projection.sample_points(side, seed)

    def tiles(self, config: Mapping[str, Any]) -> OutputTiles:
        return self.projection.tiles(config)

    def updated(self, inputs: Sequence[np.ndarray], output: np.ndarray) -> dict[str, np.ndarray]:
        rotary, tensors = self._rotary, self._by_name(inputs)
        if not rotary.cache:
            return {}
        rows = np.flatnonzero((tensors["slots"] >= 0) & (tensors["slots"] < rotary.slots))
        sequences, positions = np.divmod(tensors["slots"][rows], rotary.cache[1])
        keys_and_values = output.reshape(len(output), rotary.all_heads, -1)[rows, rotary.heads :]
        caches = {name: tensors[name].copy() for name in CACHES}
        for cache, new in zip(caches.values(), np.split(keys_and_values, 2, axis=1), strict=True):
            (cache.swapaxes(1, 2) if rotary.cache_layout == HEADS_FIRST else cache)[sequences, positions] = new
        return caches

    def rotated_range(
        self, inputs: Sequence[np.ndarray], projected: Range, heads: np.ndarray | None = None, *, rounds: bool = True
    ) -> Range:
        """From the range of the projection's output, or of these heads of it, which are numbered row by row.

        Unless float32 `rounds`, only the result is rounded.
        """
        rotary, tensors = self._rotary, self._by_name(inputs)
        ends = np.stack(projected).astype(np.float64).reshape(2, -1, rotary.head_dim)
        rows, in_row = np.divmod(np.arange(ends.shape[1]) if heads is None else heads, rotary.all_heads)
        rotates = in_row < rotary.rotated_heads
        x, rows = ends[:, rotates], rows[rotates]
        with np.errstate(all="ignore"):
            if rotary.head_norm is not None:
                least = np.where((x[0] <= 0) & (x[1] >= 0), 0, abs(x).min(axis=0))
                squares = np.stack([abs(x).max(axis=0), least]) ** 2
                scale = (squares.mean(axis=-1, keepdims=True) + rotary.head_norm) ** -0.5
                weight = tensors["head_norm_weight"][(in_row[rotates] >= rotary.heads).astype(int)]
                x = _product(_product(x, scale), weight[None])
                x = _widened(x, _NORM_ERROR * rounds * abs(x))
            own = _product(x[..., : rotary.rotary_dim], tensors["cos"][None, rows])
            other = _product(x[..., rotary.partners], rotary.signs * tensors["sin"][None, rows])
            x[..., : rotary.rotary_dim] = _widened(own + other, _ROTATION_ERROR * rounds * (abs(own) + abs(other)))
        ends[:, rotates] = x
        low, high = rounded(ends, "float16").reshape(2, *projected[0].shape)
        return low, high

    def _of_projection(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return inputs[: len(self.projection.workload.inputs)]

    def _by_name(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {tensor.name: array for tensor, array in zip(self.workload.inputs, inputs, strict=True)}


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Of two intervals, whose ends lie along the first axis."""
    corners = left[:, None] * right[None]
    return np.stack([corners.min(axis=(0, 1)), corners.max(axis=(0, 1))])


def _widened(interval: np.ndarray, errors: np.ndarray) -> np.ndarray:
    errors = np.where(np.isfinite(errors), errors, 0)
    return np.stack([interval[0] - errors[0], interval[1] + errors[1]])
