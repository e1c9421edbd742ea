"""Packed weights in NumPy. Once they are widened, the reference is that of a float16 dense."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._workloads.gemm.matmul_reference import MatmulReference
from tcsched._workloads.gemm.packed import OFFSETS, PACKED, SCALES, ZERO_POINTS, PackedDense
from tcsched._workloads.gemm.pixel_boxes import tiled_view
from tcsched._workloads.gemm.tiles import Tiles
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.records import TensorSpec
from tcsched._workloads.reference import Range, Reference, Shape


def pack(values: np.ndarray, bits: int) -> np.ndarray:
    """Integers as bytes along the last axis, the low bits of a byte first."""
    fields = values.astype(np.uint8) & (2**bits - 1)
    if bits == 8:
        return fields
    fields = np.pad(fields, [*[(0, 0)] * (fields.ndim - 1), (0, fields.shape[-1] % 2)])
    return fields[..., ::2] | fields[..., 1::2] << 4


def dequantized(workload: PackedDense, weights: Sequence[np.ndarray]) -> np.ndarray:
    """The float16 matrix [n, k], from an array for each of the workload's `weight_tensors`."""
    return _WidenedWhenRead(workload, weights)[:, :]


@dataclass(frozen=True)
class _WidenedWhenRead:
    """Stands for the float16 matrix, of which a sampled check reads only a few rows."""

    workload: PackedDense
    weights: Sequence[np.ndarray]

    def __getitem__(self, index: tuple[Any, slice]) -> np.ndarray:
        workload, (rows, columns) = self.workload, index
        tensors = {spec.name: array[rows] for spec, array in zip(workload.weight_tensors, self.weights, strict=True)}
        k = np.arange(workload.k)[columns]
        block, dtype = k // workload.block, workload.dequantize
        if workload.zero_point == PACKED:
            zero_point: Any = self._unpacked(tensors[ZERO_POINTS], block)
        else:
            zero_point = tensors[ZERO_POINTS][:, block] if ZERO_POINTS in tensors else workload.zero_point
        with np.errstate(over="ignore", invalid="ignore"):
            values = self._unpacked(tensors["w"], k).astype(dtype) - np.asarray(zero_point, dtype)
            values *= tensors[SCALES][:, block].astype(dtype)
            if workload.offset:
                values += tensors[OFFSETS][:, block].astype(dtype)
            return values.astype(np.float16)

    def _unpacked(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        bits, lowest = self.workload.bits, self.workload.integers[0]
        byte, bit = np.divmod(positions * bits, 8)
        shifted = rows[:, byte].astype(np.int16) >> bit.astype(np.int16)
        return (shifted - lowest) % 2**bits + lowest


class PackedReference(Reference[PackedDense]):
    def sample_values(
        self, tensor: TensorSpec, shape: Shape, generator: np.random.Generator, *, exact: bool
    ) -> np.ndarray:
        if tensor not in self.workload.weight_tensors:
            return self._dense.sample_values(tensor, shape, generator, exact=exact)
        if tensor.dtype == "uint8":
            return generator.integers(256, size=shape, dtype=np.uint8)
        if tensor.name == ZERO_POINTS:
            low, high = self.workload.integers[0], self.workload.integers[-1]
            values = generator.uniform(low, high, shape)
            return (values.round() if exact else values).astype(tensor.dtype)
        # Scales bring the weights to about ±1. Exact ones have two bits, so that no weight is rounded.
        unit = 2.0 ** (1 - self.workload.bits) if tensor.name == SCALES else 1
        magnitudes = generator.integers(1, 4, shape) if exact else generator.uniform(0.5, 3, shape)
        return (unit * magnitudes * generator.choice((-1, 1), shape)).astype(tensor.dtype)

    def output(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return self._dense.output(self._widened(inputs))

    def allowed_range(self, inputs: Sequence[np.ndarray], *, exact: bool) -> Range:
        return self._dense.allowed_range(self._widened(inputs), exact=self._adds_exactly(exact))

    def allowed_range_at(self, inputs: Sequence[np.ndarray], points: np.ndarray, *, exact: bool) -> Range:
        x, weights, others = self.workload.split_inputs(inputs)
        widened: list[Any] = [x, _WidenedWhenRead(self.workload, weights), *others]
        return self._dense.allowed_range_at(widened, points, exact=self._adds_exactly(exact))

    def sample_points(self, side: int, seed: int) -> np.ndarray:
        return self._dense.sample_points(side, seed)

    def tiles(self, config: Mapping[str, Any]) -> Tiles:
        return Tiles(tiled_view(view_of(self.workload), config), config)

    @property
    def _dense(self) -> MatmulReference:
        return MatmulReference(self.workload.widened)

    def _widened(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        x, weights, others = self.workload.split_inputs(inputs)
        return [x, dequantized(self.workload, weights), *others]

    def _adds_exactly(self, exact: bool) -> bool:
        """The weights take their whole range, so their sums have too many bits for a float16 accumulator."""
        return exact and self.workload.accumulate == "float32"
