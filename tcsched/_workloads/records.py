"""The interface of a workload: all that tuning, packing and exporting know about an operator.

A workload is frozen and well formed. Whether it may run on tensor cores is `legality.py`'s question.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from tcsched._base.dtypes import itemsize
from tcsched._base.errors import Refused
from tcsched._base.sizes import Size, bind, symbol

# Kernels count rows, columns and the reduction in 32 bits, with room to round them up to whole tiles.
MAX_EXTENT = 2**31 - 2**16
MAX_ELEMENTS = 2**38

_Self = TypeVar("_Self", bound="Workload")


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
    accumulate: str = ""
    out: str = ""
    # Keys whose extent the kernel reads at run time. Their values here are typical ones, used to choose a config.
    dynamic: tuple[str, ...] = ()

    DYNAMIC_KEYS: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        for field, default in self._dtype_defaults().items():
            if not getattr(self, field):
                object.__setattr__(self, field, default)
        for key in self.dynamic:
            if key not in self.dynamic_keys:
                raise Refused(f"{self.op} cannot read {key!r} at run time, only {', '.join(self.dynamic_keys)}.")
        object.__setattr__(self, "dynamic", tuple(key for key in self.dynamic_keys if key in self.dynamic))
        self._check_shape()
        for tensor in (*self.inputs, self.output):
            elements = math.prod(tensor.shape_at(self.extents))
            if elements > MAX_ELEMENTS:
                raise Refused(f"tensor {tensor.name} would hold {elements:,} elements; the limit is {MAX_ELEMENTS:,}.")

    @abstractmethod
    def _check_shape(self) -> None:
        """Raise Refused if the fields describe no computation."""

    # The spec

    @property
    @abstractmethod
    def op(self) -> str: ...

    def __str__(self) -> str:
        keys = self._spec_keys()
        if self.dynamic:
            keys["dynamic"] = "+".join(self.dynamic)
        return f"{self.op}:" + ",".join(f"{key}={value}" for key, value in keys.items())

    def spec_without_extents(self) -> str:
        """Workloads that differ only in their typical extents have the same one."""
        keys = {key: "?" if key in self.dynamic else value for key, value in self._spec_keys().items()}
        return f"{self.op}:" + ",".join(f"{key}={value}" for key, value in keys.items())

    def _spec_keys(self) -> dict[str, object]:
        keys = self._shape_keys()
        for field, default in {"dtype": "float16", **self._dtype_defaults()}.items():
            if getattr(self, field) != default:
                keys[field] = getattr(self, field)
        return keys

    @abstractmethod
    def _shape_keys(self) -> dict[str, object]:
        """This operator's part of the canonical spec: defaults are left out."""

    def _dtype_defaults(self) -> dict[str, str]:
        return {"accumulate": "float32", "out": self.dtype}

    # Tensors and extents

    @property
    @abstractmethod
    def inputs(self) -> tuple[TensorSpec, ...]:
        """In the order that a kernel takes them. A run-time extent is a whole dimension of one, or within a pitch."""

    @property
    @abstractmethod
    def output_shape(self) -> tuple[Size, ...]: ...

    @property
    def output(self) -> TensorSpec:
        return TensorSpec("out", self.output_shape, self.out)

    @property
    def updated(self) -> tuple[str, ...]:
        """The names of the inputs that a kernel also writes to, in place."""
        return ()

    @property
    def dynamic_keys(self) -> tuple[str, ...]:
        """The keys that may be run-time extents."""
        return self.DYNAMIC_KEYS

    @property
    def tuned_keys(self) -> tuple[str, ...]:
        """The run-time extents that bear on which config is best."""
        return self.dynamic

    def size(self, key: str) -> Size:
        return symbol(key) if key in self.dynamic else self._typical(key)

    def _typical(self, key: str) -> int:
        return int(getattr(self, key))

    @property
    def extents(self) -> dict[str, int]:
        """The typical value of each run-time extent."""
        return {key: self._typical(key) for key in self.dynamic}

    @property
    def least_extents(self) -> dict[str, int]:
        """The smallest value of each run-time extent that leaves an output."""
        return dict.fromkeys(self.dynamic, 1)

    def resized(self: _Self, **extents: Any) -> _Self:
        """The same workload, with these as its typical extents."""
        return replace(self, **extents)

    def at(self: _Self, **extents: Any) -> _Self:
        """The static workload with these run-time extents, or else the typical ones."""
        return replace(self.resized(**extents), dynamic=()) if self.dynamic else self

    # Work

    @property
    @abstractmethod
    def macs(self) -> int:
        """Multiply-accumulates, not counting what a kernel spends on the ragged edges of its tiles."""

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes_at(self.extents) for tensor in (*self.inputs, self.output))

    @property
    def least_bytes(self) -> float:
        """The memory traffic if each element that is needed is moved once."""
        return self.tensor_bytes

    # Legality and numerics

    @property
    def operand_dtypes(self) -> tuple[str, str]:
        """The dtypes of what the tensor cores multiply."""
        return self.dtype, self.dtype

    @abstractmethod
    def check_legality(self) -> str | None:
        """This operator's own part of `why_illegal`, which asks only once the operands and accumulator are legal."""

    def notes(self, config: Mapping[str, Any]) -> tuple[str, ...]:
        """What about a kernel with this config bears on its numerical results. The values are public."""
        applies = {
            "tensor core": True,
            "reduced-precision reduction": self.accumulate == "float16",
            "split reduction": config.get("split_k", 1) > 1,
        }
        return tuple(note for note in applies if applies[note])


def check_extents(**extents: Any) -> None:
    for key, value in extents.items():
        if not 1 <= value <= MAX_EXTENT:
            raise Refused(f"{key}={value} is out of range: an extent runs from 1 to {MAX_EXTENT:,}.")
