"""The dense and batch_matmul workloads."""

from dataclasses import dataclass

from tcsched._base.errors import Refused
from tcsched._base.sizes import Size
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import check_extents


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
