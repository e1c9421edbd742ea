"""A matmul in NumPy, whole and at chosen outputs, with the norm before it and the gate after it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tcsched._base.dtypes import is_integer
from tcsched._workloads.epilogue import Step
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.norm_reference import normalized
from tcsched._workloads.gemm.reference import Coordinates, GemmReference
from tcsched._workloads.records import TensorSpec
from tcsched._workloads.reference import Shape
from tcsched._workloads.step_math import Bounded, product

_REDUCTION_AT_ONCE = 2048


class MatmulReference(GemmReference[Matmul]):
    def accumulators(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        matmul = self.workload
        return (x.swapaxes(-1, -2) if matmul.transpose_a else x) @ (w.swapaxes(-1, -2) if matmul.transpose_b else w)

    def group_of(self, rows: np.ndarray, channels: np.ndarray) -> np.ndarray:
        return rows // self.workload.m

    def gather_operands(
        self, x: np.ndarray, w: np.ndarray, rows: np.ndarray, channels: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        matmul = self.workload
        if matmul.b is not None:
            x, w = x[rows[0] // matmul.m], w[rows[0] // matmul.m]
        x, w = x.T if matmul.transpose_a else x, w if matmul.transpose_b else w.T
        for start in range(0, matmul.k, _REDUCTION_AT_ONCE):
            part = slice(start, start + _REDUCTION_AT_ONCE)
            yield x[rows % matmul.m, part], w[channels, part]

    def sample_values(
        self, tensor: TensorSpec, shape: Shape, generator: np.random.Generator, *, exact: bool
    ) -> np.ndarray:
        matmul, values = self.workload, super().sample_values(tensor, shape, generator, exact=exact)
        if matmul.norm and tensor.name == "x":  # a few large values give each row statistics of its own
            return ((values + 0.5) * 2.0 ** generator.geometric(0.7, shape).clip(max=8)).astype(tensor.dtype)
        if matmul.gate and not is_integer(matmul.dtype) and (tensor.name == "x" or tensor in matmul.norm_tensors):
            # Sums near 1 meet the activation's curve, and their products stay finite. A power of two rounds nothing.
            return values * values.dtype.type(2.0 ** -min(round(math.log2(matmul.k) / 2), 12))
        return values

    def _sums(self, inputs: Sequence[np.ndarray], *, exact: bool) -> Bounded:
        if not self.workload.norm:
            return super()._sums(inputs, exact=exact)
        operand, w = self._normalized(inputs[0], inputs), inputs[1]
        sums = super()._sums([operand.value, w], exact=False)
        return sums._replace(error=sums.error + self._whole_accumulators(operand.error, abs(w)))

    def _sums_at(self, inputs: Sequence[np.ndarray], where: Coordinates, *, exact: bool) -> Bounded:
        if not self.workload.norm:
            return super()._sums_at(inputs, where, exact=exact)
        rows, row_of = np.unique(where[0], return_inverse=True)
        operand, w, where = self._normalized(inputs[0][rows], inputs), inputs[1], (row_of, where[1])
        sums = super()._sums_at([operand.value, w], where, exact=False)
        return sums._replace(error=sums.error + self._gathered(operand.error, w, where, exact=False)[1])

    def _normalized(self, rows: np.ndarray, inputs: Sequence[np.ndarray]) -> Bounded:
        assert self.workload.norm
        return normalized(self.workload.norm, rows, inputs[2:][: len(self.workload.norm_tensors)])

    def _result(self, inputs: Sequence[np.ndarray], *, exact: bool) -> Bounded:
        result = super()._result(inputs, exact=exact)
        if not self.workload.gate:
            return result
        halves = (np.split(each, 2, axis=-1) for each in np.broadcast_arrays(result.value, result.error))
        return self._gated([Bounded(value, error, exact=False) for value, error in zip(*halves, strict=True)])

    def _result_at(self, inputs: Sequence[np.ndarray], where: Coordinates, *, exact: bool) -> Bounded:
        first = super()._result_at(inputs, where, exact=exact)
        if not self.workload.gate:
            return first
        facing = (*where[:-1], where[-1] + self.workload.n // 2)
        return self._gated([first, super()._result_at(inputs, facing, exact=exact)])

    def _gated(self, halves: Sequence[Bounded]) -> Bounded:
        gate, up = reversed(halves) if self.workload.gate_last else halves
        return product(Step(self.workload.gate).apply(gate, None), up)
