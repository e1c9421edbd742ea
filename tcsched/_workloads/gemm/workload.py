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
from tcsched._workloads.gemm.norm import Norm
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
    # A matmul alone has the rest. A gate follows the epilogue: it activates one half of the columns, and multiplies
    # that by the other half.
    gate: str = ""
    gate_last: bool = False  # whether the second half is the activated one
    norm: Norm | None = None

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

    @property
    def result_shape(self) -> tuple[Size, ...]:
        """Of the epilogue's result, which is the output unless there is a gate."""
        return self.output_shape

    def __post_init__(self) -> None:
        check_limits(self.epilogue)
        super().__post_init__()

    def _spec_keys(self) -> dict[str, object]:
        steps = "+".join(map(str, self.epilogue))
        fused = {"norm": self.norm, "epilogue": steps, "gate": self.gate, "gate_last": int(self.gate_last)}
        return super()._spec_keys() | {key: value for key, value in fused.items() if value}

    def _dtype_defaults(self) -> dict[str, str]:
        if is_integer(self.dtype):
            return {"weight_dtype": self.dtype, "accumulate": "int32", "out": self.domains[-1].name.lower()}
        quantized = {"out": "int8"} if self.domains[-1] == Domain.INT8 else {}
        return {"weight_dtype": self.dtype, **super()._dtype_defaults(), **quantized}

    @property
    def domains(self) -> tuple[Domain, ...]:
        """The running value's domain before each step of the epilogue, and then after the last."""
        first = Domain.INT32 if is_integer(self.dtype) else Domain.FLOAT32
        return tuple(itertools.accumulate(self.epilogue, lambda domain, step: step.domain_after(domain), initial=first))

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The operand `x`, the weights, the norm's tensors, and then those of the epilogue's steps."""
        x = TensorSpec("x", self.operand_shapes[0], self.norm.x_dtype if self.norm else self.dtype)
        return (x, *self.weight_tensors, *self.norm_tensors, *self.epilogue_specs)

    @property
    def norm_tensors(self) -> tuple[TensorSpec, ...]:
        return self.norm.tensors(self.reduction_length) if self.norm else ()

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
                shape = (self.result_shape[self.channel_axis],) if operand.per_channel else self.result_shape
                yield TensorSpec(name, shape, operand.dtype(domain, self.out)), operand
                if operand.has_factor:
                    yield TensorSpec(f"{name}_factor", (1,), operand.dtype(domain, self.out)), operand
                if operand.is_normalized:
                    axis = self.channel_axis
                    by_row = (*shape[:axis], 1, *shape[axis + 1 :])
                    for part, own in {"mean": by_row, "inverse_deviation": by_row, "weight": (shape[axis],)}.items():
                        yield TensorSpec(f"{name}_{part}", own, "float32"), operand

    @property
    def operand_dtypes(self) -> tuple[str, str]:
        return self.dtype, self.weight_dtype

    def check_legality(self) -> str | None:
        return self._check_epilogue() or self._check_gate() or self._check_output() or self._check_overflow()

    def _check_epilogue(self) -> str | None:
        for step, domain in zip(self.epilogue, self.domains, strict=False):
            kind = step.kind
            if domain not in kind.accepts:
                if domain == Domain.INT32:
                    return f"{step} needs real numbers, and the accumulator is int32. Put a scale step before it."
                allowed = " and ".join(name for name, other in STEP_KINDS.items() if domain in other.accepts)
                return f"only {allowed} may follow requantize, not {step}. Put it before."
            limit = _INTEGER_LIMITS.get(domain) if kind.constants_are_bounds else None
            if limit and not all(bound.is_integer() and -limit <= bound < limit for bound in step.args):
                return f"{step} clamps integers here, so its bounds must be whole numbers from {-limit} to {limit - 1}."
        return None

    def _check_gate(self) -> str | None:
        if self.gate and self.domains[-1] != Domain.FLOAT32:
            return f"gate={self.gate} needs real numbers. Give the epilogue a scale step, and no requantize."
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
