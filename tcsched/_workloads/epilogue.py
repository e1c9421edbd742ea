"""Epilogue steps: the elementwise work between a GEMM's accumulator and its output.

All that is known about a step is its record in `STEP_KINDS`. A new one also needs an entry in the tables that spell
it in TIR, PyTorch and Relax, and the tests name any table that lacks it.
"""

import enum
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._base.dtypes import is_integer
from tcsched._base.errors import Refused, unknown
from tcsched._workloads import step_math
from tcsched._workloads.step_math import Bounded, Constants, ErrorBound, StepFunction

MAX_STEPS = 16
MAX_ACTIVATIONS = 3  # each one uses its input several times, so the expression grows as their power

_STEP = re.compile(r"(\w+)\s*(?:\((.*)\))?")
_PLUS_OUTSIDE_BRACKETS = re.compile(r"\+(?![^(]*\))")
_FLOAT32_MAX = 3.4028235e38
_FLOAT32_TINY = 2.0**-126
_GELU_SLOPE = 1.13  # its greatest


class Domain(enum.IntEnum):
    """What the running value is. An epilogue starts at one of the first two, and only ever moves on."""

    INT32 = 0
    FLOAT32 = 1
    INT8 = 2


@dataclass(frozen=True)
class Operand:
    """A tensor that steps read."""

    argument: str | None  # its keyword in the operator functions, if they take it
    per_channel: bool  # or else it has the output's shape
    is_multiplier: bool = False
    has_factor: bool = False  # a tensor of one element follows it, and multiplies it
    is_quantized: bool = False
    is_normalized: bool = False  # each row's mean and inverse deviation follow it, and then a weight for each channel

    def dtype(self, domain: Domain, out: str) -> str:
        """Its dtype where the running value is in `domain`, in a workload whose output is `out`."""
        if self.is_multiplier or self.is_normalized:
            return "float32"
        if self.is_quantized:
            return "int8"
        if domain == Domain.INT32:
            return "int32"
        return "float32" if self.per_channel and is_integer(out) else out


BIAS = Operand("bias", per_channel=True)
RESIDUAL = Operand("residual", per_channel=False)
FACTOR = Operand(None, per_channel=False)
QUANTIZED_RESIDUAL = Operand("residual", per_channel=False, is_quantized=True)
NORMALIZED_RESIDUAL = Operand(None, per_channel=False, is_normalized=True)
SCALE = Operand("scale", per_channel=True, is_multiplier=True)
# Dynamic quantization finds the input's zero point and scale at run time. They are the factors of these two.
DYNAMIC_BIAS = Operand(None, per_channel=True, has_factor=True)
DYNAMIC_SCALE = Operand(None, per_channel=True, is_multiplier=True, has_factor=True)


@dataclass(frozen=True)
class StepKind:
    reference: StepFunction
    error: ErrorBound
    # For one output, in the cost model: the SASS instructions, and how many of them the special function unit runs.
    instructions: float = 1
    specials: int = 0
    paired: int = 0  # of those instructions, how many have an f32x2 form that serves two outputs
    is_activation: bool = False
    operand: Operand | None = None
    # The dtype rule: the domains that it may follow, and the one that it moves the value to.
    accepts: tuple[Domain, ...] = (Domain.INT32, Domain.FLOAT32)
    gives: Domain | None = None
    # The constants between its brackets: each way to name them, and why some values of them are refused.
    signatures: tuple[tuple[str, ...], ...] = ((),)
    check_constants: Callable[[Constants], str | None] = lambda _: None
    default_constants: Constants = ()  # left out of the canonical spec
    constant_replaces_operand: bool = False
    constants_are_bounds: bool = False  # they are compared with the running value, in its dtype


def _smooth(
    function: Callable[[np.ndarray], np.ndarray], instructions: int, specials: int, paired: int, *, saturates: bool
) -> StepKind:
    return StepKind(
        reference=lambda value, *_: function(value),
        error=step_math.smooth_error(_GELU_SLOPE, saturates=saturates),
        instructions=instructions,
        specials=specials,
        paired=paired,
        is_activation=True,
        accepts=(Domain.FLOAT32,),
    )


def _check_bounds(bounds: Constants) -> str | None:
    return "has its low bound above its high one" if bounds[0] > bounds[1] else None


def _check_zero_point(constants: Constants) -> str | None:
    return None if constants[-1] in range(-128, 128) else "needs a whole zero point from -128 to 127"


def _check_divisor(constants: Constants) -> str | None:
    """Kernels start from the reciprocal, which must be a normal float32 too."""
    return None if _FLOAT32_TINY <= abs(constants[0]) <= 1 / _FLOAT32_TINY else "needs a divisor from 2^-126 to 2^126"


STEP_KINDS: dict[str, StepKind] = {
    "bias": StepKind(lambda value, bias, _: value + bias, step_math.add_error, paired=1, operand=BIAS),
    "residual": StepKind(
        lambda value, residual, _: value + residual, step_math.add_error, instructions=2, paired=1, operand=RESIDUAL
    ),
    "quantized_residual": StepKind(
        lambda value, residual, constants: value + step_math.dequantize(residual, constants),
        step_math.quantized_add_error,
        instructions=5,
        operand=QUANTIZED_RESIDUAL,
        accepts=(Domain.FLOAT32,),
        signatures=(("SCALE", "ZERO_POINT"),),
        check_constants=_check_zero_point,
    ),
    "normalized_residual": StepKind(
        lambda value, residual, _: value + residual,
        step_math.add_error,
        instructions=4,
        operand=NORMALIZED_RESIDUAL,
        accepts=(Domain.FLOAT32,),
    ),
    "multiply": StepKind(
        lambda value, factor, _: value * factor,
        step_math.multiply_error,
        instructions=2,
        operand=FACTOR,
        accepts=(Domain.FLOAT32,),
    ),
    "relu": StepKind(
        lambda value, *_: np.maximum(value, 0), step_math.clamp_error, is_activation=True, accepts=tuple(Domain)
    ),
    "gelu": _smooth(step_math.gelu, instructions=10, specials=1, paired=6, saturates=False),
    "gelu_tanh": _smooth(step_math.gelu_tanh, instructions=7, specials=2, paired=5, saturates=False),
    "silu": _smooth(
        lambda value: value * step_math.sigmoid(value), instructions=5, specials=2, paired=3, saturates=False
    ),
    "sigmoid": _smooth(step_math.sigmoid, instructions=4, specials=2, paired=2, saturates=True),
    "tanh": _smooth(np.tanh, instructions=16, specials=2, paired=0, saturates=True),
    "clip": StepKind(
        lambda value, _, bounds: np.clip(value, bounds[0], bounds[1]),
        step_math.clamp_error,
        is_activation=True,
        accepts=tuple(Domain),
        signatures=(("LOW", "HIGH"),),
        check_constants=_check_bounds,
        constants_are_bounds=True,
    ),
    "scale": StepKind(
        lambda value, factor, _: value * factor,
        step_math.multiply_error,
        operand=SCALE,
        gives=Domain.FLOAT32,
        signatures=((), ("FACTOR",)),
        constant_replaces_operand=True,
    ),
    "divide": StepKind(
        lambda value, divisor, _: value / divisor,
        lambda before, divisor, constants: step_math.multiply_error(before, 1 / divisor, constants),
        instructions=5,
        accepts=(Domain.FLOAT32,),
        signatures=(("DIVISOR",),),
        check_constants=_check_divisor,
    ),
    "round": StepKind(lambda value, *_: np.rint(value), step_math.round_error, specials=1, accepts=(Domain.FLOAT32,)),
    "dynamic_bias": StepKind(
        lambda value, bias, _: value + bias, step_math.add_error, operand=DYNAMIC_BIAS, accepts=(Domain.INT32,)
    ),
    "dynamic_scale": StepKind(
        lambda value, factor, _: value * factor, step_math.multiply_error, operand=DYNAMIC_SCALE, gives=Domain.FLOAT32
    ),
    "requantize": StepKind(
        step_math.requantize,
        step_math.requantize_error,
        instructions=4,
        specials=1,
        operand=SCALE,
        gives=Domain.INT8,
        signatures=((), ("ZERO_POINT",)),
        check_constants=_check_zero_point,
        default_constants=(0,),
    ),
}

# The activations that a gate may have.
GATES = tuple(name for name, kind in STEP_KINDS.items() if kind.is_activation and kind.signatures == ((),))


@dataclass(frozen=True)
class Step:
    name: str
    args: Constants = ()

    def __post_init__(self) -> None:
        if self.name not in STEP_KINDS:
            raise Refused(unknown("epilogue step", self.name, STEP_KINDS))
        if len(self.args) not in map(len, self.kind.signatures):
            usage = " or ".join(_written(self.name, names) for names in self.kind.signatures)
            raise Refused(f"epilogue step {self.name} is written {usage}.")
        if not all(abs(arg) <= _FLOAT32_MAX for arg in self.args):
            raise Refused(f"{self.name} needs finite float32 numbers, not {self.args}.")
        if self.args and (reason := self.kind.check_constants(self.args)):
            raise Refused(f"{self} {reason}.")
        # Kernels compute in float32, so constants that round alike are one workload.
        args = () if self.args == self.kind.default_constants else tuple(map(self._as_used, self.args))
        object.__setattr__(self, "args", args)

    def _as_used(self, arg: float) -> float:
        may_clamp_int32 = self.kind.constants_are_bounds and float(arg).is_integer() and abs(arg) < 2**31
        return arg + 0.0 if may_clamp_int32 else _as_float32(arg)

    def __str__(self) -> str:
        return _written(self.name, [_shortest(arg) for arg in self.args])

    @property
    def kind(self) -> StepKind:
        return STEP_KINDS[self.name]

    @property
    def operand(self) -> Operand | None:
        return None if self.args and self.kind.constant_replaces_operand else self.kind.operand

    @property
    def takes_tensor(self) -> bool:
        return self.operand is not None

    def read(self, tensors: Iterator[Any]) -> Any:
        """Its operand, from the next of the epilogue's tensors, or of their elements. None if it has none."""
        if self.operand is None:
            return None
        if self.operand.is_normalized:
            return (next(tensors) - next(tensors)) * next(tensors) * next(tensors)
        return next(tensors) * next(tensors) if self.operand.has_factor else next(tensors)

    @property
    def zero_point(self) -> int:
        return int(self.args[0]) if self.args else 0

    def domain_after(self, before: Domain) -> Domain:
        return before if self.kind.gives is None else max(before, self.kind.gives)

    def apply(self, before: Bounded, tensor: np.ndarray | None) -> Bounded:
        """The reference after this step, given its tensor's values if it takes one."""
        kind = self.kind
        operand = np.asarray((self.args[0] if self.args else 0) if tensor is None else tensor, np.float64)
        keeps_integers = Domain.INT32 in kind.accepts and kind.gives is None and all(map(float.is_integer, self.args))
        return Bounded(
            kind.reference(before.value, operand, self.args),
            kind.error(before, operand, self.args),
            before.exact and keeps_integers,
        )


def check_limits(steps: Sequence[Step]) -> None:
    if len(steps) > MAX_STEPS:
        raise Refused(f"the epilogue has {len(steps)} steps; the limit is {MAX_STEPS}.")
    activations = sum(step.kind.is_activation for step in steps)
    if activations > MAX_ACTIVATIONS:
        raise Refused(f"the epilogue has {activations} activations; the limit is {MAX_ACTIVATIONS}.")


def parse_epilogue(text: str) -> tuple[Step, ...]:
    """Read `bias+clip(0:6)`. A closing `cast` may be written; it is implied, by the workload's `out`."""
    parts = [part.strip().lower() for part in _PLUS_OUTSIDE_BRACKETS.split(text)]
    if parts[-1] == "cast" or parts in ([""], ["none"]):
        parts.pop()
    return tuple(map(_parse_step, parts))


def _parse_step(text: str) -> Step:
    match = _STEP.fullmatch(text)
    if not match:
        raise Refused(f"cannot read the epilogue step {text!r}. An epilogue looks like bias+relu or bias+clip(0:6).")
    try:
        args = tuple(float(arg) for arg in re.split("[:,]", match[2])) if match[2] else ()
    except ValueError:
        raise Refused(f"the epilogue step {text!r} needs numbers between its brackets.") from None
    return Step(match[1], args)


def _written(name: str, constants: Sequence[str]) -> str:
    return f"{name}({':'.join(constants)})" if constants else name


def _as_float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0] + 0.0


def _shortest(value: float) -> str:
    if value == math.floor(value) and abs(value) < 1e10:
        return str(int(value))
    texts = (f"{value:.{digits}g}" for digits in range(1, 10))
    shortest = next(text for text in texts if abs(float(text)) <= _FLOAT32_MAX and _as_float32(float(text)) == value)
    return shortest.replace("e+", "e")
