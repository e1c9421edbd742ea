"""What the workloads that are one implicit GEMM share."""

import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from tcsched._base.dtypes import is_integer
from tcsched._base.sizes import Size
from tcsched._workloads.epilogue import STEP_KINDS, Domain, Operand, Step, check_limits
from tcsched._workloads.records import TensorSpec, Workload

# The longest int8 reduction that fits an int32 accumulator whatever the values: each term can be (−128)².
MAX_INT8_REDUCTION = (2**31 - 1) // 128**2
_INTEGER_LIMITS = {Domain.INT32: 2**31, Domain.INT8: 128}

_Value = TypeVar("_Value")


@dataclass(frozen=True, kw_only=True)
class GemmWorkload(Workload):
    """Two operands, one reduction and an epilogue."""

    weight_dtype: str = ""
    epilogue: tuple[Step, ...] = ()

    @property
    @abstractmethod
    def operand_shapes(self) -> tuple[tuple[Size, ...], tuple[Size, ...]]: ...

    @property
    @abstractmethod
    def channel_axis(self) -> int:
        """The output's axis along which per-channel tensors run."""

    @property
    @abstractmethod
    def reduction_length(self) -> int:
        """The most multiply-accumulates that go into one output."""

    def __post_init__(self) -> None:
        check_limits(self.epilogue)
        super().__post_init__()

    def _spec_keys(self) -> dict[str, object]:
        return super()._spec_keys() | ({"epilogue": "+".join(map(str, self.epilogue))} if self.epilogue else {})

    def _dtype_defaults(self) -> dict[str, str]:
        if is_integer(self.dtype):
            return {"weight_dtype": self.dtype, "accumulate": "int32", "out": self.domains[-1].name.lower()}
        return {"weight_dtype": self.dtype, **super()._dtype_defaults()}

    @property
    def domains(self) -> tuple[Domain, ...]:
        """The running value's domain before each step of the epilogue, and then after the last."""
        first = Domain.INT32 if is_integer(self.dtype) else Domain.FLOAT32
        return tuple(itertools.accumulate(self.epilogue, lambda domain, step: step.domain_after(domain), initial=first))

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The operand `x`, the weights, and then the tensors of the epilogue's steps."""
        return (TensorSpec("x", self.operand_shapes[0], self.dtype), *self.weight_tensors, *self.epilogue_specs)

    @property
    def weight_tensors(self) -> tuple[TensorSpec, ...]:
        """The operand `w`, and then any tensors that dequantize it."""
        return (TensorSpec("w", self.operand_shapes[1], self.weight_dtype),)

    @property
    def epilogue_specs(self) -> tuple[TensorSpec, ...]:
        return tuple(tensor for tensor, _ in self.epilogue_tensors())

    def split_inputs(self, values: Sequence[_Value]) -> tuple[_Value, Sequence[_Value], Sequence[_Value]]:
        """From a value for each input: that of `x`, those of the weight tensors, and the others."""
        end = 1 + len(self.weight_tensors)
        return values[0], values[1:end], values[end:]

    def epilogue_tensors(self) -> Iterator[tuple[TensorSpec, Operand]]:
        seen: Counter[str] = Counter()
        for step, domain in zip(self.epilogue, self.domains, strict=False):
            if operand := step.operand:
                seen[step.name] += 1
                name = step.name if seen[step.name] == 1 else f"{step.name}{seen[step.name]}"
                shape = (self.output_shape[self.channel_axis],) if operand.per_channel else self.output_shape
                yield TensorSpec(name, shape, operand.dtype(domain, self.out)), operand
                if operand.has_factor:
                    yield TensorSpec(f"{name}_factor", (1,), operand.dtype(domain, self.out)), operand

    @property
    def operand_dtypes(self) -> tuple[str, str]:
        return self.dtype, self.weight_dtype

    def check_legality(self) -> str | None:
        return self._check_epilogue() or self._check_output() or self._check_overflow()

    def _check_epilogue(self) -> str | None:
        for step, domain in zip(self.epilogue, self.domains, strict=False):
            kind = step.kind
            if kind.gives == Domain.INT8 and not is_integer(self.dtype):
                return f"{step.name} needs int8 operands; float16 ones give float16 or float32."
            if domain not in kind.accepts:
                if domain == Domain.INT32:
                    return f"{step} needs real numbers, and the accumulator is int32. Put a scale step before it."
                allowed = " and ".join(name for name, other in STEP_KINDS.items() if domain in other.accepts)
                return f"only {allowed} may follow requantize, not {step}. Put it before."
            limit = _INTEGER_LIMITS.get(domain) if kind.constants_are_bounds else None
            if limit and not all(bound.is_integer() and -limit <= bound < limit for bound in step.args):
                return f"{step} clamps integers here, so its bounds must be whole numbers from {-limit} to {limit - 1}."
        return None

    def _check_output(self) -> str | None:
        domain, out = self.domains[-1], self.out
        if domain == Domain.INT8 and out != "int8":
            return f"requantize gives int8, not out={out}."
        if domain == Domain.INT32 and out != "int32":
            return (
                f"int8 × int8 accumulates in int32, and out={out} would narrow it. "
                "Add epilogue=requantize for int8, or epilogue=scale for float16 or float32."
            )
        if domain == Domain.FLOAT32 and out not in ("float16", "float32"):
            return f"{self.dtype} × {self.weight_dtype} gives float16 or float32 here, not out={out}."
        return None

    def _check_overflow(self) -> str | None:
        if not is_integer(self.dtype):
            return None
        if "k" in self.dynamic:
            return "an int8 reduction could overflow int32 if its length is read at run time. Give k a fixed value."
        if self.reduction_length > MAX_INT8_REDUCTION:
            return (
                f"an int8 reduction of length {self.reduction_length:,} could overflow int32; "
                f"the limit is {MAX_INT8_REDUCTION:,}. Divide it among several GEMMs."
            )
        return None
