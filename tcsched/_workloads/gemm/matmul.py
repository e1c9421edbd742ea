"""The dense and batch_matmul workloads."""

from dataclasses import dataclass, replace
from functools import cached_property

from tcsched._base.errors import Refused
from tcsched._base.sizes import Size
from tcsched._workloads.gemm.rotary import CACHES, Rotary
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import TensorSpec, Workload, check_extents


@dataclass(frozen=True, kw_only=True)
class Matmul(GemmWorkload):
    """`dense` when `b` is None, else `batch_matmul`."""

    m: int
    n: int
    k: int
    b: int | None = None
    transpose_a: bool = False
    transpose_b: bool = True
    rotary: Rotary | None = None  # which follows the epilogue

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

    @cached_property
    def without_rotary(self) -> "Matmul":
        """All that a GEMM template sees."""
        return replace(self, rotary=None) if self.rotary else self

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (*self.without_rotary.inputs, *self.rotary.tensors(self.size("m"))) if self.rotary else super().inputs

    @property
    def updated(self) -> tuple[str, ...]:
        return CACHES if self.rotary and self.rotary.cache else ()

    @property
    def least_bytes(self) -> float:
        """Of a cache, only the new rows are written."""
        if not (self.rotary and self.rotary.cache):
            return super().least_bytes
        unwritten = 1 - min(self.m / self.rotary.slots, 1)
        return super().least_bytes - unwritten * sum(each.nbytes_at({}) for each in self.inputs if each.name in CACHES)

    def _spec_keys(self) -> dict[str, object]:
        return super()._spec_keys() | (self.rotary.spec_keys() if self.rotary else {})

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
        if self.rotary:
            self._check_rotary(self.rotary)

    def _check_rotary(self, rotary: Rotary) -> None:
        if self.b is not None or self.transpose_a or set(self.dynamic) - {"m"}:
            raise Refused("a rotary embedding follows a dense with x as [m, k], whose only run-time extent is m.")
        if self.out != "float16" or self.output_shape[-1] != rotary.all_heads * rotary.head_dim:
            raise Refused(f"a rotary embedding needs out=float16, with {rotary.all_heads} whole heads in a row.")


def rotary_of(workload: Workload) -> Rotary | None:
    return workload.rotary if isinstance(workload, Matmul) else None
