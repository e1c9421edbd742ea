"""Epilogue steps: the elementwise work between a product's sum and its output.

The running value is float32 for float16 operands. For int8 operands it is int32 until `scale` or `requantize`.

| Step | Tensor | Meaning |
|---|---|---|
| `bias` | one value a channel | add it |
| `residual` | the output's shape | add it |
| `scale` | float32, one value a channel | multiply by it |
| `scale(c)` | | multiply by the constant |
| `clip(low:high)` | | clamp |
| `relu`, `gelu`, `gelu_tanh`, `silu`, `sigmoid`, `tanh` | | the activation |
| `requantize`, `requantize(zero_point)` | float32, one value a channel | multiply, round, add, saturate to int8 |
"""

import math
import re
import struct
from dataclasses import dataclass

from tcsched._errors import Refused, unknown

SMOOTH_ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh")

_ARGUMENT_COUNTS = {
    "bias": (0,),
    "residual": (0,),
    "relu": (0,),
    **dict.fromkeys(SMOOTH_ACTIVATIONS, (0,)),
    "clip": (2,),
    "scale": (0, 1),
    "requantize": (0, 1),
}
_USAGE = {
    "clip": "clip(LOW:HIGH)",
    "scale": "scale or scale(FACTOR)",
    "requantize": "requantize or requantize(ZERO_POINT)",
}
_STEP = re.compile(r"(\w+)\s*(?:\((.*)\))?")
_PLUS_OUTSIDE_BRACKETS = re.compile(r"\+(?![^(]*\))")
_FLOAT32_MAX = 3.4028235e38
MAX_STEPS = 16
MAX_ACTIVATIONS = 3  # each one uses its input several times, so the expression grows as their power


@dataclass(frozen=True)
class Step:
    name: str
    args: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.name not in _ARGUMENT_COUNTS:
            raise Refused(unknown("epilogue step", self.name, _ARGUMENT_COUNTS))
        if len(self.args) not in _ARGUMENT_COUNTS[self.name]:
            raise Refused(f"epilogue step {self.name} is written {_USAGE.get(self.name, self.name)}.")
        if not all(abs(arg) <= _FLOAT32_MAX for arg in self.args):
            raise Refused(f"{self.name} needs finite float32 numbers, not {self.args}.")
        if self.name == "clip" and self.args[0] > self.args[1]:
            raise Refused(f"{self} has its low bound above its high one.")
        if self.name == "requantize" and self.args and self.args[0] not in range(-128, 128):
            raise Refused(f"{self} needs a whole zero point from -128 to 127.")
        # Kernels compute in float32, so constants that round alike are one workload.
        args = () if (self.name, self.args) == ("requantize", (0,)) else tuple(map(self._as_used, self.args))
        object.__setattr__(self, "args", args)

    def _as_used(self, arg: float) -> float:
        may_clamp_int32 = self.name == "clip" and float(arg).is_integer() and abs(arg) < 2**31
        return arg + 0.0 if may_clamp_int32 else _as_float32(arg)

    def __str__(self) -> str:
        return f"{self.name}({':'.join(map(_shortest, self.args))})" if self.args else self.name

    @property
    def takes_tensor(self) -> bool:
        return self.name in ("bias", "residual", "requantize") or (self.name == "scale" and not self.args)

    @property
    def leaves_integers(self) -> bool:
        return self.name in ("scale", "requantize")

    @property
    def zero_point(self) -> int:
        return int(self.args[0]) if self.args else 0


def parse_epilogue(text: str) -> tuple[Step, ...]:
    """Read `bias+clip(0:6)`. A closing `cast` may be written; it is implied, by the workload's `out`."""
    parts = [part.strip().lower() for part in _PLUS_OUTSIDE_BRACKETS.split(text)]
    if parts[-1] == "cast" or parts in ([""], ["none"]):
        parts.pop()
    if len(parts) > MAX_STEPS:
        raise Refused(f"the epilogue has {len(parts)} steps; the limit is {MAX_STEPS}.")
    steps = tuple(_parse_step(part) for part in parts)
    activations = sum(step.name in ("relu", "clip", *SMOOTH_ACTIVATIONS) for step in steps)
    if activations > MAX_ACTIVATIONS:
        raise Refused(f"the epilogue has {activations} activations; the limit is {MAX_ACTIVATIONS}.")
    return steps


def _parse_step(text: str) -> Step:
    match = _STEP.fullmatch(text)
    if not match:
        raise Refused(f"cannot read the epilogue step {text!r}. An epilogue looks like bias+relu or bias+clip(0:6).")
    try:
        args = tuple(float(arg) for arg in re.split("[:,]", match[2])) if match[2] else ()
    except ValueError:
        raise Refused(f"the epilogue step {text!r} needs numbers between its brackets.") from None
    return Step(match[1], args)


def _as_float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0] + 0.0


def _shortest(value: float) -> str:
    if value == math.floor(value) and abs(value) < 1e10:
        return str(int(value))
    texts = (f"{value:.{digits}g}" for digits in range(1, 10))
    shortest = next(text for text in texts if abs(float(text)) <= _FLOAT32_MAX and _as_float32(float(text)) == value)
    return shortest.replace("e+", "e")
