"""What a GEMM workload computes, in NumPy and float64, and how far from it a right kernel may land."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tcsched._base.dtypes import is_integer
from tcsched._base.sizes import bind
from tcsched._workloads.epilogue import Domain
from tcsched._workloads.gemm.pixel_boxes import tiled_view
from tcsched._workloads.gemm.tiles import Tiles
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import TensorSpec
from tcsched._workloads.reference import Range, Reference, Shape, rounded
from tcsched._workloads.step_math import Bounded, wrapped_to_int32

# An accumulator's error after K terms, per unit of √K × Σ|x·w|. Tensor cores truncate as they add, so float32 gets
# eight ulps; a float16 accumulator is rounded only once in eight or more terms.
_ACCUMULATOR_ERROR = {"float32": 2.0**-20, "float16": 2.0**-12, "int32": 0.0}
_FLOAT16_TINY = 2.0**-24
_INT8_SPREAD = 74  # the standard deviation of uniform int8 values
_ROWS_AT_ONCE = 256

Coordinates: TypeAlias = tuple[np.ndarray, ...]  # of some elements: an array for each axis
_Gemm = TypeVar("_Gemm", bound=GemmWorkload)


class GemmReference(Reference[_Gemm]):
    @abstractmethod
    def accumulators(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        """The GEMM alone, from float64 operands. Like the two below, it shares no indexing with the view."""

    @abstractmethod
    def group_of(self, rows: np.ndarray, channels: np.ndarray) -> np.ndarray:
        """Outputs of one group come from one pair of matrices. A row is a flat index over all axes but the channel."""

    @abstractmethod
    def gather_operands(
        self, x: np.ndarray, w: np.ndarray, rows: np.ndarray, channels: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For outputs of one group: [row, k] and [channel, k] matrices, whose pairs cover the reduction once."""

    def sample_values(
        self, tensor: TensorSpec, shape: Shape, generator: np.random.Generator, *, exact: bool
    ) -> np.ndarray:
        workload = self.workload
        if tensor.dtype == "int8" or (tensor.dtype == "int32" and tensor.name.endswith("_factor")):
            return generator.integers(-128, 128, shape, dtype=np.int8).astype(tensor.dtype)
        if tensor.dtype == "int32":
            return generator.integers(-20_000, 20_000, shape, dtype=np.int32)
        multipliers = [spec.name for spec, operand in workload.epilogue_tensors() if operand.is_multiplier]
        if tensor.name in multipliers:
            # The first brings int32 to about ±40, so that neither saturation nor an activation's flat end hides a bug.
            spread = _INT8_SPREAD**2 * math.sqrt(workload.reduction_length)
            typical = 40 / spread if is_integer(workload.dtype) and tensor.name == multipliers[0] else 1
            return (typical * generator.uniform(0.5, 1.5, shape)).astype(tensor.dtype)
        if exact:
            reach = 1 if workload.accumulate == "float16" else 3  # float16 holds whole numbers only up to 2048
            return generator.integers(-reach, reach + 1, shape, dtype=np.int8).astype(tensor.dtype)
        return generator.standard_normal(shape, dtype=np.float32).astype(tensor.dtype)

    def output(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return rounded(self._result(inputs, exact=True).value, self.workload.out)

    def allowed_range(self, inputs: Sequence[np.ndarray], *, exact: bool) -> Range:
        return self._range(self._result(inputs, exact=exact))

    def allowed_range_at(self, inputs: Sequence[np.ndarray], points: np.ndarray, *, exact: bool) -> Range:
        """It is cheapest when the points share rows and channels, as the outputs of a tile do."""
        where = np.unravel_index(points, self.workload.output.shape_at({}))
        return self._range(self._result_at(inputs, where, exact=exact))

    def sample_points(self, side: int, seed: int) -> np.ndarray:
        """At most `side` rows by `side` channels of the output: both ends of each, and a seeded rest. Sorted."""
        generator = np.random.default_rng(seed)
        shape, channel_axis = self.workload.output.shape_at({}), self.workload.channel_axis
        others = self._without_channel(shape)

        def spread(extent: int) -> np.ndarray:
            if extent <= side:
                return np.arange(extent)
            ends = np.arange(side // 8)
            return np.unique([*ends, *(extent - 1 - ends), *generator.integers(extent, size=side - 2 * len(ends))])

        where = [index[:, None] for index in np.unravel_index(spread(math.prod(others)), others)]
        where.insert(channel_axis, spread(shape[channel_axis])[None, :])
        return np.sort(np.ravel_multi_index(where, shape), axis=None)

    def tiles(self, config: Mapping[str, Any]) -> Tiles:
        return Tiles(tiled_view(view_of(self.workload), config), config)

    def _range(self, result: Bounded) -> Range:
        out = self.workload.out
        return rounded(result.value - result.error, out), rounded(result.value + result.error, out)

    def _result(self, inputs: Sequence[np.ndarray], *, exact: bool) -> Bounded:
        """The output before it is rounded."""
        return self._apply_epilogue(self._sums(inputs, exact=exact), self._epilogue_tensors(inputs))

    def _result_at(self, inputs: Sequence[np.ndarray], where: Coordinates, *, exact: bool) -> Bounded:
        extras = [np.broadcast_to(extra, self._result_shape)[where] for extra in self._epilogue_tensors(inputs)]
        return self._apply_epilogue(self._sums_at(inputs, where, exact=exact), extras)

    def _sums(self, inputs: Sequence[np.ndarray], *, exact: bool) -> Bounded:
        x, w = inputs[:2]
        adds_exactly = exact or is_integer(self.workload.dtype)
        magnitude = np.zeros(()) if adds_exactly else self._whole_accumulators(abs(x), abs(w))
        return self._bounded(self._whole_accumulators(x, w), magnitude, exact=exact)

    def _sums_at(self, inputs: Sequence[np.ndarray], where: Coordinates, *, exact: bool) -> Bounded:
        return self._bounded(*self._gathered(inputs[0], inputs[1], where, exact=exact), exact=exact)

    def _gathered(
        self, x: np.ndarray, w: np.ndarray, where: Coordinates, *, exact: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Σx·w at these places, and Σ|x·w| unless they add exactly."""
        channels = where[self.workload.channel_axis]
        rows = np.ravel_multi_index(self._without_channel(where), self._without_channel(self._result_shape))
        total, magnitude = np.zeros(len(rows)), np.zeros(len(rows))
        for members in _clusters(self.group_of(rows, channels), rows):
            some_rows, row_of = np.unique(rows[members], return_inverse=True)
            some_channels, column_of = np.unique(channels[members], return_inverse=True)
            for left, right in self.gather_operands(x, w, some_rows, some_channels):
                left, right = left.astype(np.float64), right.astype(np.float64)
                total[members] += (left @ right.T)[row_of, column_of]
                if not (exact or is_integer(self.workload.dtype)):
                    magnitude[members] += (abs(left) @ abs(right).T)[row_of, column_of]
        return total, magnitude

    def _bounded(self, total: np.ndarray, magnitude: np.ndarray, *, exact: bool) -> Bounded:
        """Any set of accumulators, given their Σx·w and their Σ|x·w|."""
        workload = self.workload
        growth = math.sqrt(workload.reduction_length) + 4
        error = growth * _ACCUMULATOR_ERROR[workload.accumulate] * magnitude
        if workload.accumulate == "float16" and not exact:
            error = error + growth * _FLOAT16_TINY
        return Bounded(total, error, exact or is_integer(workload.dtype))

    @property
    def _result_shape(self) -> tuple[int, ...]:
        return tuple(bind(size, {}) for size in self.workload.result_shape)

    def _epilogue_tensors(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The epilogue's tensors, shaped to broadcast against the output."""
        trailing = (1,) * (len(self.workload.output_shape) - 1 - self.workload.channel_axis)
        extras = inputs[2 + len(self.workload.norm_tensors) :]
        return [extra.reshape(-1, *trailing) if extra.ndim == 1 else extra for extra in extras]

    def _whole_accumulators(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        """float64 holds every int32 accumulator exactly."""
        return self.accumulators(x.astype(np.float64), w.astype(np.float64))

    def _apply_epilogue(self, running: Bounded, extras: Sequence[np.ndarray]) -> Bounded:
        tensors = iter(extras)
        for step, domain in zip(self.workload.epilogue, self.workload.domains[1:], strict=True):
            running = step.apply(running, step.read(tensors))
            if domain == Domain.INT32:
                running = running._replace(value=wrapped_to_int32(running.value))
        return running

    def _without_channel(self, per_axis: Sequence) -> tuple:
        return tuple(value for axis, value in enumerate(per_axis) if axis != self.workload.channel_axis)


def _clusters(groups: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """The points' numbers, in clusters that share a group and have few rows."""
    rank = np.unique(rows, return_inverse=True)[1]
    labels = groups * (len(rows) + 1) + rank // _ROWS_AT_ONCE
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []
