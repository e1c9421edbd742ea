"""A norm of each row of `x`, which gives a dense its float16 operand."""

import re
from dataclasses import dataclass

import numpy as np

from tcsched._base.errors import Refused, unknown
from tcsched._workloads.records import TensorSpec

RMS, LAYER = "rms", "layer"
WEIGHT, BIAS = "norm_weight", "norm_bias"
# For up to so many rows, each block of a GEMM can repeat the norm in less time than a launch takes.
NORM_ROWS = 16

_OPTIONS = ("rounded", "offset", "float32_x", "float32_weight")
_TEXT = re.compile(r"(\w+)\s*\(([^()]*)\)((?:\s*\+\s*\w+)*)")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Norm:
    """It computes in float32, and rounds the result to float16.

    An RMS norm is x × rsqrt(mean(x²) + epsilon) × weight. A layer norm first takes the mean from x, and adds a bias.
    """

    kind: str
    epsilon: float
    rounded: bool = False  # to float16 before the weight as well, as in Llama and Qwen
    offset: bool = False  # it multiplies by 1 + weight, as in Gemma
    float32_x: bool = False
    float32_weight: bool = False  # and bias

    def __post_init__(self) -> None:
        if self.kind not in (RMS, LAYER):
            raise Refused(unknown("norm", self.kind, (RMS, LAYER)))
        if not 0 <= self.epsilon <= _FLOAT32_MAX:
            raise Refused(f"a norm's epsilon must be a finite float32 number from 0, not {self.epsilon}.")
        if self.kind == LAYER and (self.rounded or self.offset):
            raise Refused("only an RMS norm takes the options rounded and offset.")
        object.__setattr__(self, "epsilon", float(np.float32(self.epsilon)) + 0.0)

    def __str__(self) -> str:
        epsilon = f"{float(str(np.float32(self.epsilon))):.9g}".replace("e+", "e")
        return "+".join([f"{self.kind}({epsilon})", *(option for option in _OPTIONS if getattr(self, option))])

    @property
    def x_dtype(self) -> str:
        return "float32" if self.float32_x else "float16"

    @property
    def weight_dtype(self) -> str:
        return "float32" if self.float32_weight else "float16"

    def tensors(self, length: int) -> tuple[TensorSpec, ...]:
        names = (WEIGHT, BIAS) if self.kind == LAYER else (WEIGHT,)
        return tuple(TensorSpec(name, (length,), self.weight_dtype) for name in names)


def parse_norm(text: str) -> Norm:
    """Read `rms(1e-05)+rounded`."""
    match = _TEXT.fullmatch(text.lower())
    if not match:
        raise Refused(f"cannot read the norm {text!r}. A norm looks like rms(1e-05)+rounded or layer(1e-05).")
    options = re.findall(r"\w+", match[3])
    for option in options:
        if option not in _OPTIONS:
            raise Refused(unknown("norm option", option, _OPTIONS))
    try:
        epsilon = float(match[2])
    except ValueError:
        raise Refused(f"the norm {text!r} needs its epsilon between the brackets.") from None
    return Norm(match[1], epsilon, **dict.fromkeys(options, True))
