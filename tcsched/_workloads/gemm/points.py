"""The reference at chosen outputs only, so that a huge workload costs no more to check than a small one."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tcsched._workloads.dtypes import is_integer
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.reference import broadcast_epilogue, range_from_sums
from tcsched._workloads.records import Workload

_POSITIONS_AT_ONCE = 256
_REDUCTION_AT_ONCE = 2048


def allowed_range_at(
    workload: Workload, inputs: Sequence[np.ndarray], points: np.ndarray, *, exact: bool
) -> tuple[np.ndarray, np.ndarray]:
    """`allowed_range` of a static workload at these flat indices of its output.

    It is cheapest when the points share positions and channels, as the outputs of a tile do.
    """
    shape = workload.output.shape_at({})
    where = np.unravel_index(points, shape)
    channels = where[workload.channel_axis]
    positions = np.ravel_multi_index(_without_channel(workload, where), _without_channel(workload, shape))
    total, magnitude = np.zeros(len(points)), np.zeros(len(points))
    for members in _clusters(_group_of(workload, positions, channels), positions):
        rows, row_of = np.unique(positions[members], return_inverse=True)
        columns, column_of = np.unique(channels[members], return_inverse=True)
        for x, w in _factors(workload, inputs[0], inputs[1], rows, columns):
            x, w = x.astype(np.float64), w.astype(np.float64)
            total[members] += (x @ w.T)[row_of, column_of]
            if not (exact or is_integer(workload.dtype)):
                magnitude[members] += (abs(x) @ abs(w).T)[row_of, column_of]
    extras = [np.broadcast_to(extra, shape)[where] for extra in broadcast_epilogue(workload, inputs)]
    return range_from_sums(workload, total, magnitude, extras, exact=exact)


def spread_points(workload: Workload, side: int, seed: int) -> np.ndarray:
    """At most `side` positions by `side` channels of the output: both ends of each, and a seeded rest. Sorted."""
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


def _without_channel(workload: Workload, per_axis: Sequence) -> tuple:
    return tuple(value for axis, value in enumerate(per_axis) if axis != workload.channel_axis)


def _group_of(workload: Workload, positions: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """Outputs of one group come from one pair of matrices."""
    if isinstance(workload, Matmul):
        return positions // workload.m
    assert isinstance(workload, Conv)
    return channels // (workload.co // workload.groups)


def _clusters(groups: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
    """The points' numbers, in lots that share a group and have few positions."""
    rank = np.unique(positions, return_inverse=True)[1]
    labels = groups * (len(positions) + 1) + rank // _POSITIONS_AT_ONCE
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []


def _factors(
    workload: Workload, x: np.ndarray, w: np.ndarray, positions: np.ndarray, channels: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of [position, k] and [channel, k] matrices, which between them cover the reduction once."""
    if isinstance(workload, Conv):
        yield from _conv_factors(workload, x, w, positions, channels)
        return
    assert isinstance(workload, Matmul)
    if workload.b is not None:
        x, w = x[positions[0] // workload.m], w[positions[0] // workload.m]
    x, w = x.T if workload.transpose_a else x, w if workload.transpose_b else w.T
    for start in range(0, workload.k, _REDUCTION_AT_ONCE):
        part = slice(start, start + _REDUCTION_AT_ONCE)
        yield x[positions % workload.m, part], w[channels, part]


def _conv_factors(
    conv: Conv, x: np.ndarray, w: np.ndarray, positions: np.ndarray, channels: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    ci, co = conv.ci // conv.groups, conv.co // conv.groups
    group = channels[0] // co
    group_inputs = slice(group * ci, (group + 1) * ci)
    x = np.moveaxis(x, conv.channel_axis, -1)[..., group_inputs]
    w = w.transpose([conv.kernel_layout.index(letter) for letter in conv.spatial + "OI"])
    image, *spatial = np.unravel_index(positions, (conv.n, *conv.output_image))
    stride, pad, dilation, size = (
        np.array(values[: conv.rank])[:, None] for values in (conv.stride, conv.pad, conv.dilation, conv.image)
    )
    for tap in np.ndindex(*conv.kernel):
        shift = np.array(tap)[:, None] * dilation - pad
        if conv.transposed:
            source, between = np.divmod(np.array(spatial) - shift, stride)
            weights = w[tap][channels % co, group_inputs]
        else:
            source = np.array(spatial) * stride + shift
            between, weights = np.zeros_like(source), w[tap][channels]
        inside = ((source >= 0) & (source < size) & (between == 0)).all(axis=0)
        pixels = (image, *np.where(inside, source, 0))
        yield x[pixels] * inside[:, None], weights
