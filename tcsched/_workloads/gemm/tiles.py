"""How a config's tiles cover the output."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._base.sizes import bind, ceil_div
from tcsched._workloads.gemm.access import Axis, Index, Role
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.pixel_boxes import boxed_view, tiled_view
from tcsched._workloads.gemm.views import GemmView, view_of
from tcsched._workloads.records import Workload
from tcsched._workloads.tiles import OutputTiles

_OUTPUT_ROLES = (Role.BATCH, Role.ROW, Role.COLUMN)


@dataclass(frozen=True)
class Tiles(OutputTiles):
    """The tiles of a static workload, numbered by batch, then row, then column.

    Split-K's workspace is [split, batch, row, column], and the second launch covers its cells in rising order.
    """

    view: GemmView
    config: Mapping[str, Any]

    @property
    def size(self) -> tuple[int, int, int]:
        """A config that does not tile the columns or K takes them whole."""
        columns = self.config.get("block_n", self.view.shape[Role.COLUMN])
        return self.config.get("block_groups", 1), self.config["block_m"] * self.blocks_each, columns

    @property
    def blocks_each(self) -> int:
        return self.config.get("cluster_m", 1)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.view.shape, self.size))

    @property
    def splits(self) -> int:
        return self.config.get("split_k", 1)

    @property
    def may_be_empty(self) -> bool:
        """A transposed convolution's GEMM has cells outside the output."""
        return isinstance(self.view.workload, Conv) and self.view.workload.transposed

    @property
    def macs_each(self) -> int:
        step = self.config.get("block_k", 1) * self.splits
        return math.prod(self.size) * ceil_div(self.view.shape[Role.REDUCTION], step) * step

    def as_built_for(self, workload: Workload) -> "Tiles":
        box = tiled_view(view_of(workload), self.config).pixel_box
        return Tiles(boxed_view(view_of(self.view.workload), box), self.config) if box else self

    def outputs_of(self, tiles: np.ndarray) -> np.ndarray:
        return self.outputs_at(self.cells_of(tiles))

    def holding_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return self.holding(self.cells_at(outputs))

    def holding_partials(self, partials: np.ndarray) -> np.ndarray:
        shape = self.view.shape[:3]
        return self.holding(np.unravel_index(partials % math.prod(shape), shape))

    def reduced_at(self, tiles: np.ndarray) -> np.ndarray:
        shape = self.view.shape[:3]
        return np.ravel_multi_index(self.cells_of(tiles), shape) / math.prod(shape)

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
        """The cells' flat indices in the output, sorted. A transposed convolution or a ragged box has others."""
        coordinates: dict[Axis, np.ndarray] = {}
        for role, index in zip(_OUTPUT_ROLES, cells, strict=True):
            if axes := self.view.axes[role]:
                coordinates.update(zip(axes, np.unravel_index(index, _extents(axes)), strict=True))
        shape = self.view.workload.output.shape_at({})
        where = np.array([_value(index, coordinates) for index in self.view.out_indices])
        inside = ((where >= 0) & (where < np.array(shape)[:, None])).all(axis=0)
        return np.unique(np.ravel_multi_index(tuple(where[:, inside]), shape))

    def cells_at(self, outputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """The inverse of `outputs_at`. Of a gated output's two cells, it gives the first."""
        coordinates = {axis: np.zeros_like(outputs) for axes in self.view.axes for axis in axes}
        where = np.unravel_index(outputs, self.view.workload.output.shape_at({}))
        for index, values in zip(self.view.out_indices, where, strict=True):
            coordinates.update(_solve(index, values))
        return tuple(
            np.ravel_multi_index([coordinates[axis] for axis in axes], _extents(axes))
            if axes
            else np.zeros_like(outputs)
            for axes in self.view.axes[:3]
        )


def _extents(axes: Any) -> list[int]:
    return [bind(axis.extent, {}) for axis in axes]


def _value(index: Index, coordinates: Mapping[Axis, np.ndarray]) -> Any:
    return index.start + sum(step * coordinates[axis] for axis, step in index.terms.items())


def _solve(index: Index, values: np.ndarray) -> dict[Axis, np.ndarray]:
    """The values of its axes at which an output index has these values. Each is reached in one way only."""
    axes = list(index.terms)
    if len(axes) == 1:
        return {axes[0]: (values - index.start) // index.terms[axes[0]]}
    every = dict(zip(axes, np.indices(_extents(axes)).reshape(len(axes), -1), strict=True))
    reached = _value(index, every)
    order = np.argsort(reached)
    found = order[np.searchsorted(reached, values, sorter=order)]
    return {axis: every[axis][found] for axis in axes}
