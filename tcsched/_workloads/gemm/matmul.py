"""The dense and batch_matmul workloads."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tcsched._errors import Refused
from tcsched._workloads.gemm.views import GemmView, matmul_view
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import check_extents
from tcsched._workloads.sizes import Size

_REDUCTION_AT_ONCE = 2048


@dataclass(frozen=True, kw_only=True)
class Matmul(GemmWorkload):
    """`dense` when `b` is None, else `batch_matmul`."""

    m: int
    n: int
    k: int
    b: int | None = None
    transpose_a: bool = False
    transpose_b: bool = True

    DYNAMIC_KEYS = ("b", "m", "n", "k")

    @property
    def op(self) -> str:
        return "dense" if self.b is None else "batch_matmul"

    @property
    def view(self) -> GemmView:
        return matmul_view(self)

    @property
    def operand_shapes(self) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
        *batch, m, n = self.output_shape
        k = self.size("k")
        return (*batch, *((k, m) if self.transpose_a else (m, k))), (*batch, *((n, k) if self.transpose_b else (k, n)))

    @property
    def output_shape(self) -> tuple[Size, ...]:
        return tuple(map(self.size, "mn" if self.b is None else "bmn"))

    @property
    def channel_axis(self) -> int:
        return len(self.output_shape) - 1

    @property
    def reduction_length(self) -> int:
        return self.k

    @property
    def macs(self) -> int:
        return (self.b or 1) * self.m * self.n * self.k

    def accumulators(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return (x.swapaxes(-1, -2) if self.transpose_a else x) @ (w.swapaxes(-1, -2) if self.transpose_b else w)

    def group_of(self, rows: np.ndarray, channels: np.ndarray) -> np.ndarray:
        return rows // self.m

    def gather_operands(
        self, x: np.ndarray, w: np.ndarray, rows: np.ndarray, channels: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if self.b is not None:
            x, w = x[rows[0] // self.m], w[rows[0] // self.m]
        x, w = x.T if self.transpose_a else x, w if self.transpose_b else w.T
        for start in range(0, self.k, _REDUCTION_AT_ONCE):
            part = slice(start, start + _REDUCTION_AT_ONCE)
            yield x[rows % self.m, part], w[channels, part]

    def _shape_keys(self) -> dict[str, object]:
        keys: dict[str, object] = {key: getattr(self, key) for key in ("mnk" if self.b is None else "bmnk")}
        if self.transpose_a:
            keys["transpose_a"] = 1
        if not self.transpose_b:
            keys["transpose_b"] = 0
        return keys

    def _check_shape(self) -> None:
        check_extents(b=1 if self.b is None else self.b, m=self.m, n=self.n, k=self.k)
        if self.b is None and "b" in self.dynamic:
            raise Refused("dense has no extent 'b' to read at run time; use batch_matmul.")
