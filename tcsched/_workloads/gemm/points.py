"""The reference at chosen outputs only, so that a huge workload costs no more to check than a small one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tcsched._workloads.dtypes import is_integer
from tcsched._workloads.gemm.reference import broadcast_epilogue, range_from_accumulators
from tcsched._workloads.records import Range

if TYPE_CHECKING:
    from tcsched._workloads.gemm.workload import GemmWorkload

_ROWS_AT_ONCE = 256


def allowed_range_at(workload: GemmWorkload, inputs: Sequence[np.ndarray], points: np.ndarray, *, exact: bool) -> Range:
    """It is cheapest when the points share rows and channels, as the outputs of a tile do."""
    shape = workload.output.shape_at({})
    where = np.unravel_index(points, shape)
    channels = where[workload.channel_axis]
    rows = np.ravel_multi_index(_without_channel(workload, where), _without_channel(workload, shape))
    total, magnitude = np.zeros(len(points)), np.zeros(len(points))
    for members in _clusters(workload.group_of(rows, channels), rows):
        some_rows, row_of = np.unique(rows[members], return_inverse=True)
        some_channels, column_of = np.unique(channels[members], return_inverse=True)
        for x, w in workload.gather_operands(inputs[0], inputs[1], some_rows, some_channels):
            x, w = x.astype(np.float64), w.astype(np.float64)
            total[members] += (x @ w.T)[row_of, column_of]
            if not (exact or is_integer(workload.dtype)):
                magnitude[members] += (abs(x) @ abs(w).T)[row_of, column_of]
    extras = [np.broadcast_to(extra, shape)[where] for extra in broadcast_epilogue(workload, inputs)]
    return range_from_accumulators(workload, total, magnitude, extras, exact=exact)


def spread_points(workload: GemmWorkload, side: int, seed: int) -> np.ndarray:
    """At most `side` rows by `side` channels of the output: both ends of each, and a seeded rest. Sorted."""
    generator = np.random.default_rng(seed)
    shape = workload.output.shape_at({})
    others = _without_channel(workload, shape)

    def spread(extent: int) -> np.ndarray:
        if extent <= side:
            return np.arange(extent)
        ends = np.arange(side // 8)
        return np.unique([*ends, *(extent - 1 - ends), *generator.integers(extent, size=side - 2 * len(ends))])

    where = [index[:, None] for index in np.unravel_index(spread(math.prod(others)), others)]
    where.insert(workload.channel_axis, spread(shape[workload.channel_axis])[None, :])
    return np.sort(np.ravel_multi_index(where, shape), axis=None)


def _without_channel(workload: GemmWorkload, per_axis: Sequence) -> tuple:
    return tuple(value for axis, value in enumerate(per_axis) if axis != workload.channel_axis)


def _clusters(groups: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """The points' numbers, in clusters that share a group and have few rows."""
    rank = np.unique(rows, return_inverse=True)[1]
    labels = groups * (len(rows) + 1) + rank // _ROWS_AT_ONCE
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []
