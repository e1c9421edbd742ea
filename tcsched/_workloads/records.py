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
from tcsched._workloads.sizes import Size, Symbolic, bind, product

# Kernels count rows, columns and the reduction in 32 bits, with room to round them up to whole tiles.
MAX_EXTENT = 2**31 - 2**16
MAX_ELEMENTS = 2**38

SPATIAL_LETTERS = {1: "W", 2: "HW", 3: "DHW"}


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


@dataclass(frozen=True, kw_only=True)
class Matmul(Workload):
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
        _check_extents(b=1 if self.b is None else self.b, m=self.m, n=self.n, k=self.k)
        if self.b is None and "b" in self.dynamic:
            raise Refused("dense has no extent 'b' to read at run time; use batch_matmul.")


@dataclass(frozen=True, kw_only=True)
class Conv(Workload):
    """A convolution in one to three dimensions. Empty tuples and layouts are filled with their defaults."""

    n: int
    image: tuple[int, ...]
    ci: int
    co: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...] = ()
    pad: tuple[int, ...] = ()  # before each spatial axis, then after each
    dilation: tuple[int, ...] = ()
    groups: int = 1
    layout: str = ""
    kernel_layout: str = ""
    transposed: bool = False
    output_pad: tuple[int, ...] = ()

    DYNAMIC_KEYS = ("n",)

    def __post_init__(self) -> None:
        for field, default in self._window_defaults().items():
            if getattr(self, field) in ((), ""):
                object.__setattr__(self, field, default)
        if not self.kernel_layout:
            object.__setattr__(self, "kernel_layout", self._default_kernel_layout())
        super().__post_init__()

    def _window_defaults(self) -> dict[str, object]:
        ones, zeros = (1,) * self.rank, (0,) * self.rank
        layout = f"N{self.spatial}C"
        return {"stride": ones, "pad": zeros * 2, "dilation": ones, "output_pad": zeros, "groups": 1, "layout": layout}

    def _default_kernel_layout(self) -> str:
        channels = "OI" if self.channels_last == self.transposed else "IO"
        return self.spatial + channels if self.channels_last else channels + self.spatial

    @property
    def op(self) -> str:
        return f"conv{self.rank}d" + ("_transpose" if self.transposed else "")

    @property
    def rank(self) -> int:
        return len(self.image)

    @property
    def spatial(self) -> str:
        return SPATIAL_LETTERS[self.rank]

    @property
    def channels_last(self) -> bool:
        return self.layout.endswith("C")

    @cached_property
    def output_image(self) -> tuple[int, ...]:
        sizes = []
        for axis, size in enumerate(self.image):
            span = (self.kernel[axis] - 1) * self.dilation[axis] + 1
            padding = self.pad[axis] + self.pad[self.rank + axis]
            if self.transposed:
                sizes.append((size - 1) * self.stride[axis] + span - padding + self.output_pad[axis])
            else:
                sizes.append((size + padding - span) // self.stride[axis] + 1)
        return tuple(sizes)

    def _image_shape(self, image: tuple[int, ...], channels: int) -> tuple[Size, ...]:
        return (self.size("n"), *image, channels) if self.channels_last else (self.size("n"), channels, *image)

    @property
    def operand_shapes(self) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
        sizes = dict(zip(self.spatial, self.kernel, strict=True))
        if self.transposed:
            sizes.update(I=self.ci, O=self.co // self.groups)
        else:
            sizes.update(I=self.ci // self.groups, O=self.co)
        return self._image_shape(self.image, self.ci), tuple(sizes[letter] for letter in self.kernel_layout)

    @property
    def output_shape(self) -> tuple[Size, ...]:
        return self._image_shape(self.output_image, self.co)

    @property
    def channel_axis(self) -> int:
        return self.layout.index("C")

    @property
    def reduction_length(self) -> int:
        return math.prod(self.kernel) * self.ci // self.groups

    @property
    def macs(self) -> int:
        positions = math.prod(self.image if self.transposed else self.output_image)
        return self.n * positions * self.co * self.reduction_length

    def _shape_keys(self) -> dict[str, object]:
        keys: dict[str, object] = {"n": self.n, **dict(zip(self.spatial.lower(), self.image, strict=True))}
        keys.update(ci=self.ci, co=self.co, kernel=_joined(self.kernel))
        for field, default in {**self._window_defaults(), "kernel_layout": self._default_kernel_layout()}.items():
            value = getattr(self, field)
            if value != default:
                keys[field] = self._shortest(value) if isinstance(value, tuple) else value
        return keys

    def _shortest(self, values: tuple[int, ...]) -> str:
        if len(set(values)) == 1:
            return str(values[0])
        return _joined(values[: self.rank] if values[: self.rank] == values[self.rank :] else values)

    def _check_shape(self) -> None:
        _check_extents(n=self.n, ci=self.ci, co=self.co, groups=self.groups)
        _check_extents(**dict(zip(self.spatial.lower(), self.image, strict=True)))
        for field, least in (("kernel", 1), ("stride", 1), ("dilation", 1), ("pad", 0), ("output_pad", 0)):
            values, count = getattr(self, field), self.rank * (2 if field == "pad" else 1)
            if len(values) != count or not all(least <= value <= 2**14 for value in values):
                raise Refused(f"{field}={_joined(values)} needs {count} numbers from {least} to {2**14}.")
        if self.ci % self.groups or self.co % self.groups:
            raise Refused(f"groups={self.groups} must divide both ci={self.ci} and co={self.co}.")
        if self.layout not in (f"N{self.spatial}C", f"NC{self.spatial}"):
            raise Refused(f"layout={self.layout} must be N{self.spatial}C or NC{self.spatial}.")
        if sorted(self.kernel_layout) != sorted("OI" + self.spatial):
            raise Refused(f"kernel_layout={self.kernel_layout} must be an order of the letters OI{self.spatial}.")
        if min(self.output_image) < 1:
            raise Refused(
                f"a {_joined(self.kernel)} kernel with dilation {_joined(self.dilation)} and pad {_joined(self.pad)} "
                f"leaves no output from a {_joined(self.image)} input."
            )
        positions = product((self.n, *map(max, self.image, self.output_image)))
        _check_extents(**{"batch × positions": positions, "the reduction": self.reduction_length})


def _check_extents(**extents: Any) -> None:
    for key, value in extents.items():
        if not 1 <= value <= MAX_EXTENT:
            raise Refused(f"{key}={value} is out of range: an extent runs from 1 to {MAX_EXTENT:,}.")


def _joined(values: tuple[int, ...]) -> str:
    return "x".join(map(str, values))
