"""A matmul's accumulators in NumPy, whole and at chosen outputs."""

from collections.abc import Iterator

import numpy as np

from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.reference import GemmReference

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
