"""The dense and batch_matmul workloads."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from tcsched._base.errors import Refused, unknown
from tcsched._base.sizes import Size
from tcsched._workloads.epilogue import GATES
from tcsched._workloads.gemm.rotary import CACHES, SEQUENCES, Rotary
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import TensorSpec, Workload, check_extents

NORM_MULTIPLE = 8  # a norm reads its rows in whole 16-byte vectors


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

    DYNAMIC_KEYS: ClassVar[tuple[str, ...]] = ("b", "m", "n", "k")

    @property
    def op(self) -> str:
        return "dense" if self.b is None else "batch_matmul"

    @property
    def operand_shapes(self) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
        *batch, m, n = self.result_shape
        k = self.size("k")
        return (*batch, *((k, m) if self.transpose_a else (m, k))), (*batch, *((n, k) if self.transpose_b else (k, n)))

    @property
    def result_shape(self) -> tuple[Size, ...]:
        return tuple(map(self.size, "mn" if self.b is None else "bmn"))

    @property
    def output_shape(self) -> tuple[Size, ...]:
        return (*self.result_shape[:-1], self.n // 2) if self.gate else self.result_shape

    @property
    def one_half(self) -> "Matmul":
        """Of a gated matmul: the same without its gate, for the columns of one half."""
        return replace(self, n=self.n // 2, gate="", gate_last=False)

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
        return replace(self, rotary=None, dynamic=self.tuned_keys) if self.rotary else self

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        if not self.rotary:
            return super().inputs
        return (*self.without_rotary.inputs, *self.rotary.tensors(self.size("m"), self.size(SEQUENCES)))

    @property
    def sequences(self) -> int:
        """Of the cache, if it has one."""
        return self.rotary.cache[0] if self.rotary and self.rotary.cache else 0

    @property
    def cache_slots(self) -> Size:
        return self.size(SEQUENCES) * self.rotary.cache[1] if self.rotary and self.rotary.cache else 0

    @property
    def dynamic_keys(self) -> tuple[str, ...]:
        return (*self.DYNAMIC_KEYS, SEQUENCES) if self.updated else self.DYNAMIC_KEYS

    @property
    def tuned_keys(self) -> tuple[str, ...]:
        return tuple(key for key in self.dynamic if key != SEQUENCES)

    def resized(self, **extents: Any) -> "Matmul":
        if self.rotary and SEQUENCES in extents:
            extents["rotary"] = replace(self.rotary, cache=(extents.pop(SEQUENCES), self.rotary.cache[1]))
        return replace(self, **extents)

    @property
    def updated(self) -> tuple[str, ...]:
        return CACHES if self.rotary and self.rotary.cache else ()

    @property
    def least_bytes(self) -> float:
        """Of a cache, only the new rows are written."""
        if not (self.rotary and self.rotary.cache):
            return super().least_bytes
        unwritten = 1 - min(self.m / self.rotary.slots, 1)
        return super().least_bytes - unwritten * sum(
            each.nbytes_at(self.extents) for each in self.inputs[-len(CACHES) :]
        )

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
        if self.gate or self.gate_last:
            self._check_halves()
        if self.norm:
            self._check_norm()

    def _check_halves(self) -> None:
        if not self.gate:
            raise Refused("gate_last needs a gate, such as gate=silu.")
        if self.gate not in GATES:
            raise Refused(unknown("gate", self.gate, GATES))
        if self.n % 2 or "n" in self.dynamic:
            raise Refused("a gate multiplies one half of the columns by the other, so n must be even and fixed.")
        if step := next((step for step in self.epilogue if step.operand and not step.operand.per_channel), None):
            raise Refused(f"the steps before a gate take only tensors with a value for each column, unlike {step}.")

    def _check_norm(self) -> None:
        if self.b is not None or self.transpose_a or self.dtype != "float16":
            raise Refused("a norm is for a float16 dense whose x is [m, k].")
        if self.k % NORM_MULTIPLE or set(self.tuned_keys) - {"m"}:
            raise Refused(f"with a norm, k must be a multiple of {NORM_MULTIPLE}, and only m may be read at run time.")

    def _check_rotary(self, rotary: Rotary) -> None:
        if self.gate:
            raise Refused("a dense has a gate or a rotary embedding, not both.")
        if self.b is not None or self.transpose_a or set(self.tuned_keys) - {"m"}:
            raise Refused("a rotary embedding follows a dense with x as [m, k], whose n and k are fixed.")
        if self.out != "float16" or self.output_shape[-1] != rotary.all_heads * rotary.head_dim:
            raise Refused(f"a rotary embedding needs out=float16, with {rotary.all_heads} whole heads in a row.")


def rotary_of(workload: Workload) -> Rotary | None:
    return workload.rotary if isinstance(workload, Matmul) else None
