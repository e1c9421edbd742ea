"""Frozen workload records. A record is well formed; whether it may run on tensor cores is `_legality`'s question."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from tcsched._errors import Refused
from tcsched._workloads.dtypes import is_integer, itemsize
from tcsched._workloads.epilogue import Step
from tcsched._workloads.sizes import Size, Symbolic, bind

# Kernels count rows, columns and the reduction in 32 bits, with room to round them up to whole tiles.
MAX_EXTENT = 2**31 - 2**16
MAX_ELEMENTS = 2**38


@dataclass(frozen=True)
class TensorSpec:
    """A contiguous, row-major tensor that a kernel reads or writes."""

    name: str
    shape: tuple[Size, ...]
    dtype: str

    def shape_at(self, extents: dict[str, int]) -> tuple[int, ...]:
        return tuple(bind(size, extents) for size in self.shape)

    def nbytes_at(self, extents: dict[str, int]) -> int:
        return math.prod(self.shape_at(extents)) * itemsize(self.dtype)


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    """What all operators share. An empty dtype field is filled with its default."""

    dtype: str = "float16"
    weight_dtype: str = ""
    accumulate: str = ""
    out: str = ""
    epilogue: tuple[Step, ...] = ()
    # Keys whose extent the kernel reads at run time. Their values here are typical ones, used to choose a config.
    dynamic: tuple[str, ...] = ()

    DYNAMIC_KEYS: ClassVar[tuple[str, ...]]

    @property
    @abstractmethod
    def op(self) -> str: ...

    @property
    @abstractmethod
    def operand_shapes(self) -> tuple[tuple[Size, ...], tuple[Size, ...]]: ...

    @property
    @abstractmethod
    def output_shape(self) -> tuple[Size, ...]: ...

    @property
    @abstractmethod
    def channel_axis(self) -> int:
        """The output's axis along which per-channel tensors run."""

    @property
    @abstractmethod
    def reduction_length(self) -> int:
        """The most products that one output element sums."""

    @property
    @abstractmethod
    def macs(self) -> int:
        """Multiply-accumulates, not counting what a kernel spends on the ragged edges of its tiles."""

    @abstractmethod
    def _shape_keys(self) -> dict[str, object]:
        """This operator's part of the canonical spec: defaults are left out."""

    @abstractmethod
    def _check_shape(self) -> None: ...

    def __post_init__(self) -> None:
        for field, default in self._dtype_defaults().items():
            if not getattr(self, field):
                object.__setattr__(self, field, default)
        for key in self.dynamic:
            if key not in self.DYNAMIC_KEYS:
                raise Refused(f"{self.op} cannot read {key!r} at run time, only {', '.join(self.DYNAMIC_KEYS)}.")
        object.__setattr__(self, "dynamic", tuple(key for key in self.DYNAMIC_KEYS if key in self.dynamic))
        self._check_shape()
        for tensor in (*self.inputs[:2], self.output):
            elements = math.prod(tensor.shape_at(self.extents))
            if elements > MAX_ELEMENTS:
                raise Refused(f"tensor {tensor.name} would hold {elements:,} elements; the limit is {MAX_ELEMENTS:,}.")

    def __str__(self) -> str:
        keys = self._shape_keys()
        if self.dtype != "float16":
            keys["dtype"] = self.dtype
        for field, default in self._dtype_defaults().items():
            if getattr(self, field) != default:
                keys[field] = getattr(self, field)
        for field in ("epilogue", "dynamic"):
            if getattr(self, field):
                keys[field] = "+".join(map(str, getattr(self, field)))
        return f"{self.op}:" + ",".join(f"{key}={value}" for key, value in keys.items())

    def _dtype_defaults(self) -> dict[str, str]:
        steps = {step.name for step in self.epilogue}
        if not is_integer(self.dtype):
            return {"weight_dtype": self.dtype, "accumulate": "float32", "out": self.dtype}
        out = "int8" if "requantize" in steps else "float32" if "scale" in steps else "int32"
        return {"weight_dtype": self.dtype, "accumulate": "int32", "out": out}

    def size(self, key: str) -> Size:
        return Symbolic(1, (key,)) if key in self.dynamic else getattr(self, key)

    @property
    def extents(self) -> dict[str, int]:
        """The typical value of each run-time extent."""
        return {key: getattr(self, key) for key in self.dynamic}

    def at(self, **extents: Any) -> "Workload":
        """The static workload with these run-time extents, or else the typical ones."""
        return replace(self, dynamic=(), **extents) if self.dynamic else self

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The operands `x` and `w`, then one tensor for each epilogue step that takes one."""
        x_shape, w_shape = self.operand_shapes
        tensors = [TensorSpec("x", x_shape, self.dtype), TensorSpec("w", w_shape, self.weight_dtype)]
        in_integers = is_integer(self.dtype)
        seen: Counter[str] = Counter()
        for step in self.epilogue:
            if step.takes_tensor:
                seen[step.name] += 1
                name = step.name if seen[step.name] == 1 else f"{step.name}{seen[step.name]}"
                shape = self.output_shape if step.name == "residual" else (self.output_shape[self.channel_axis],)
                tensors.append(TensorSpec(name, shape, self._step_dtype(step, in_integers)))
            in_integers = in_integers and not step.leaves_integers
        return tuple(tensors)

    def _step_dtype(self, step: Step, in_integers: bool) -> str:
        if step.leaves_integers:
            return "float32"
        if in_integers:
            return "int32"
        return "float32" if step.name == "bias" and is_integer(self.out) else self.out

    @property
    def output(self) -> TensorSpec:
        return TensorSpec("out", self.output_shape, self.out)


def check_extents(**extents: Any) -> None:
    for key, value in extents.items():
        if not 1 <= value <= MAX_EXTENT:
            raise Refused(f"{key}={value} is out of range: an extent runs from 1 to {MAX_EXTENT:,}.")
