"""The convolution workloads, plain and transposed, of one to three dimensions."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tcsched._base.errors import Refused
from tcsched._base.sizes import Size, bind, ceil_div, product
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import check_extents

SPATIAL_LETTERS = {1: "W", 2: "HW", 3: "DHW"}


@dataclass(frozen=True, kw_only=True)
class Conv(GemmWorkload):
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
    # The weight's W axis may be longer than the window is wide, so that its rows are aligned. 0 if it is not.
    kernel_pitch: int = 0

    DYNAMIC_KEYS = ("n",)

    def __post_init__(self) -> None:
        for field, default in self._window_defaults().items():
            if getattr(self, field) in ((), ""):
                object.__setattr__(self, field, default)
        if not self.kernel_layout:
            object.__setattr__(self, "kernel_layout", self._default_kernel_layout())
        if self.kernel_pitch == self.kernel[-1]:
            object.__setattr__(self, "kernel_pitch", 0)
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

    @property
    def dynamic_keys(self) -> tuple[str, ...]:
        return (*self.DYNAMIC_KEYS, *self.spatial.lower())

    @property
    def _image_keys(self) -> dict[str, int]:
        return dict(zip(self.spatial.lower(), self.image, strict=True))

    def _typical(self, key: str) -> int:
        return self._image_keys[key] if key in self._image_keys else super()._typical(key)

    def resized(self, **extents: Any) -> "Conv":
        image = tuple(extents.pop(key, size) for key, size in self._image_keys.items())
        return replace(self, image=image, **extents)

    @property
    def least_extents(self) -> dict[str, int]:
        least = {"n": 1}
        for axis, key in enumerate(self._image_keys):
            missing = 1 - self.output_offset(axis) if self.transposed else self.stride[axis] - self.output_offset(axis)
            least[key] = max(1, ceil_div(missing, self.stride[axis]) if self.transposed else missing)
        return {key: least[key] for key in self.dynamic}

    def output_offset(self, axis: int) -> int:
        """An output is (input + this) // stride long, or input × stride + this if the convolution is transposed."""
        span = (self.kernel[axis] - 1) * self.dilation[axis] + 1
        unpadded = span - self.pad[axis] - self.pad[self.rank + axis] - self.stride[axis]
        return unpadded + self.output_pad[axis] if self.transposed else -unpadded

    @property
    def image_sizes(self) -> tuple[Size, ...]:
        return tuple(map(self.size, self._image_keys))

    @cached_property
    def output_sizes(self) -> tuple[Size, ...]:
        return tuple(
            size * stride + self.output_offset(axis) if self.transposed else (size + self.output_offset(axis)) // stride
            for axis, (size, stride) in enumerate(zip(self.image_sizes, self.stride, strict=True))
        )

    @cached_property
    def output_image(self) -> tuple[int, ...]:
        """With run-time extents at their typical values, as `image` is."""
        return tuple(bind(size, self.extents) for size in self.output_sizes)

    def _image_shape(self, image: tuple[Size, ...], channels: int) -> tuple[Size, ...]:
        return (self.size("n"), *image, channels) if self.channels_last else (self.size("n"), channels, *image)

    @property
    def operand_shapes(self) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
        sizes = dict(zip(self.spatial, self.kernel, strict=True), W=self.kernel_pitch or self.kernel[-1])
        if self.transposed:
            sizes.update(I=self.ci, O=self.co // self.groups)
        else:
            sizes.update(I=self.ci // self.groups, O=self.co)
        return self._image_shape(self.image_sizes, self.ci), tuple(sizes[letter] for letter in self.kernel_layout)

    @property
    def output_shape(self) -> tuple[Size, ...]:
        return self._image_shape(self.output_sizes, self.co)

    @property
    def channel_axis(self) -> int:
        return self.layout.index("C")

    @property
    def reduction_length(self) -> int:
        return math.prod(self.kernel) * self.ci // self.groups

    @property
    def macs(self) -> int:
        pixels = math.prod(self.image if self.transposed else self.output_image)
        return self.n * pixels * self.co * self.reduction_length

    @property
    def least_bytes(self) -> float:
        if self.transposed:
            return super().least_bytes
        # A stride longer than the kernel steps over pixels.
        sides = zip(self.output_image, self.kernel, self.image, strict=True)
        share_read = math.prod(min(1, windows * taps / size) for windows, taps, size in sides)
        return super().least_bytes - self.inputs[0].nbytes_at(self.extents) * (1 - share_read)

    def check_legality(self) -> str | None:
        if reason := super().check_legality():
            return reason
        if self.groups > 1 and self.ci == self.groups:
            return (
                f"a depthwise convolution (ci = groups = {self.groups}) reduces over no channels, so it would leave "
                "tensor cores almost idle. In a model it runs as a fallback kernel."
            )
        if self.transposed and max(map(math.gcd, self.stride, self.dilation)) > 1:
            return (
                f"stride {self.stride} and dilation {self.dilation} share a factor, so no input would reach most "
                "outputs. In a model it runs as a fallback kernel."
            )
        return None

    def window_of(self, w: Any) -> Any:
        """The weight, an array of any framework, without the end of its pitch."""
        return w[tuple(slice(self.kernel[-1] if letter == "W" else None) for letter in self.kernel_layout)]

    def _shape_keys(self) -> dict[str, object]:
        keys: dict[str, object] = {"n": self.n, **self._image_keys}
        keys.update(ci=self.ci, co=self.co, kernel=_joined(self.kernel))
        for field, default in {**self._window_defaults(), "kernel_layout": self._default_kernel_layout()}.items():
            value = getattr(self, field)
            if value != default:
                keys[field] = self._shortest(value) if isinstance(value, tuple) else value
        return keys | ({"kernel_pitch": self.kernel_pitch} if self.kernel_pitch else {})

    def _shortest(self, values: tuple[int, ...]) -> str:
        if len(set(values)) == 1:
            return str(values[0])
        return _joined(values[: self.rank] if values[: self.rank] == values[self.rank :] else values)

    def _check_shape(self) -> None:
        check_extents(n=self.n, ci=self.ci, co=self.co, groups=self.groups)
        check_extents(**self._image_keys)
        for field, least in (("kernel", 1), ("stride", 1), ("dilation", 1), ("pad", 0), ("output_pad", 0)):
            values, count = getattr(self, field), self.rank * (2 if field == "pad" else 1)
            if len(values) != count or not all(least <= value <= 2**14 for value in values):
                raise Refused(f"{field}={_joined(values)} needs {count} numbers from {least} to {2**14}.")
        if self.kernel_pitch and not self.kernel[-1] < self.kernel_pitch <= 2**14:
            raise Refused(f"kernel_pitch={self.kernel_pitch} must be from the kernel's width to {2**14}.")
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
        pixels = product((self.n, *map(max, self.image, self.output_image)))
        check_extents(**{"batch × pixels": pixels, "the reduction": self.reduction_length})


def _joined(values: tuple[int, ...]) -> str:
    return "x".join(map(str, values))
