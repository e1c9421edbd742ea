"""How a config's tiles cover the output."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._workloads.gemm.access import Axis, Index, Role
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.sizes import bind, ceil_div

_OUTPUT_ROLES = (Role.BATCH, Role.ROW, Role.COLUMN)


@dataclass(frozen=True)
class Tiles:
    """The tiles of a static workload, numbered by batch, then row, then column."""

    view: GemmView
    config: Mapping[str, Any]

    @property
    def size(self) -> tuple[int, int, int]:
        return 1, self.config["block_m"], self.config["block_n"]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.view.shape, self.size))

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def macs_each(self) -> int:
        """What one tile costs, its ragged edges included."""
        step = self.config["block_k"] * self.config["split_k"]
        return math.prod(self.size) * ceil_div(self.view.shape[Role.REDUCTION], step) * step

    def holding(self, cells: tuple[np.ndarray, ...]) -> np.ndarray:
        """The distinct tiles that hold these (batch, row, column) cells."""
        return np.unique(
            np.ravel_multi_index([index // size for index, size in zip(cells, self.size, strict=True)], self.grid)
        )

    def cells_of(self, tiles: np.ndarray) -> tuple[np.ndarray, ...]:
        """The (batch, row, column) cells of these tiles that lie inside the GEMM."""
        within = np.indices(self.size).reshape(3, 1, -1)
        corners = np.array(np.unravel_index(tiles, self.grid)) * np.array(self.size)[:, None]
        cells = (corners[:, :, None] + within).reshape(3, -1)
        return tuple(cells[:, (cells < np.array(self.view.shape[:3])[:, None]).all(axis=0)])

    def outputs_at(self, cells: tuple[np.ndarray, ...]) -> np.ndarray:
        """The cells' flat indices in the output, sorted. A transposed convolution has cells that lie outside it."""
        sub_axes: dict[Axis, np.ndarray] = {}
        for role, index in zip(_OUTPUT_ROLES, cells, strict=True):
            if axes := self.view.axes[role]:
                sub_axes.update(zip(axes, np.unravel_index(index, _extents(axes)), strict=True))
        shape = self.view.workload.output.shape_at({})
        where = np.array([_value(index, sub_axes) for index in self.view.out_indices])
        inside = ((where >= 0) & (where < np.array(shape)[:, None])).all(axis=0)
        return np.sort(np.ravel_multi_index(tuple(where[:, inside]), shape))

    def cells_at(self, outputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """The inverse of `outputs_at`."""
        sub_axes: dict[Axis, np.ndarray] = {}
        where = np.unravel_index(outputs, self.view.workload.output.shape_at({}))
        for index, values in zip(self.view.out_indices, where, strict=True):
            sub_axes.update(_solve(index, values))
        return tuple(
            np.ravel_multi_index([sub_axes[axis] for axis in axes], _extents(axes)) if axes else np.zeros_like(outputs)
            for axes in self.view.axes[:3]
        )


def _extents(axes: Any) -> list[int]:
    return [bind(axis.extent, {}) for axis in axes]


def _value(index: Index, sub_axes: Mapping[Axis, np.ndarray]) -> Any:
    return index.start + sum(step * sub_axes[axis] for axis, step in index.terms.items())


def _solve(index: Index, values: np.ndarray) -> dict[Axis, np.ndarray]:
    """The sub-axes that give an output coordinate these values. Each value is reached in one way only."""
    axes = list(index.terms)
    if len(axes) == 1:
        return {axes[0]: (values - index.start) // index.terms[axes[0]]}
    every = dict(zip(axes, np.indices(_extents(axes)).reshape(len(axes), -1), strict=True))
    reached = _value(index, every)
    order = np.argsort(reached)
    found = order[np.searchsorted(reached, values, sorter=order)]
    return {axis: every[axis][found] for axis in axes}
