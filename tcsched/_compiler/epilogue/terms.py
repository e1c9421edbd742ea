"""Epilogue steps with their operands still in the graph: how each kind merges with the next, and what it becomes.

An operand is a Relax tensor, a NumPy array if it is constant, or a DeferredArray if it is stored apart.
Two terms merge only where one gives what both would, to the last bit, so `(y + c) - c` stays two steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tcsched._compiler.graph.deferred import DeferredArray, is_weight
from tcsched._workloads.epilogue import Step

Operand: TypeAlias = Any

_FLOAT32 = np.finfo(np.float32)
_SPLIT_BIAS_ERROR = 2.0**-22


class Unfit(Exception):
    """No epilogue does this work as precisely as the model asks."""


class Term:
    name: str  # of the step

    def step(self) -> Step:
        return Step(self.name)

    @property
    def tensors(self) -> list[Operand]:
        """What the kernel reads for this step."""
        return []

    def applied_to(self, dtype: str) -> "Term":
        """This term, where the running value has this dtype."""
        return self

    def merged_with(self, following: "Term") -> "Term | None":
        """One term that does both, if there is one."""
        return None

    def for_float16_output(self, following: Sequence["Term"]) -> list["Term"]:
        """Terms that lose nothing where the kernel's output is float16."""
        return [self]

    @property
    def may_magnify(self) -> bool:
        """Whether an error that is too small for float16 could show after this term."""
        return False


@dataclass(frozen=True)
class Activation(Term):
    name: str


@dataclass(frozen=True, eq=False)
class Bias(Term):
    name = "bias"
    values: Operand
    is_int32: bool = False

    @property
    def tensors(self) -> list[Operand]:
        return [self.values]

    def applied_to(self, dtype: str) -> Term:
        return replace(self, is_int32=dtype == "int32")

    def merged_with(self, following: Term) -> Term | None:
        if not (isinstance(following, Bias) and self.is_int32 and following.is_int32):
            return None
        if not (is_weight(self.values) and is_weight(following.values)):
            return None
        if are_known(self.values, following.values):
            return replace(self, values=np.asarray(self.values + following.values))
        return replace(self, values=self.values.astype(np.int32) + following.values.astype(np.int32))

    def is_cancelled_by(self, following: Term) -> bool:
        """Adding a large constant and taking it away again is a way to round."""
        if not isinstance(following, Bias) or not are_known(self.values, following.values):
            return False
        return bool((abs(self.values + following.values) < abs(self.values) / 2).all())

    def for_float16_output(self, following: Sequence[Term]) -> list[Term]:
        """A bias that float16 cannot hold is added as two, the second being what the first lacks: 22 bits in all."""
        if not self.is_int32 and isinstance(self.values, DeferredArray) and not self.values.is_exactly("float16"):
            return self._split_at_loading(following)
        if self.is_int32 or not are_known(self.values):
            return [self]
        if not (abs(self.values) <= np.finfo(np.float16).max).all():
            raise Unfit
        high = self.values.astype(np.float16)
        low = (self.values - high).astype(np.float16)
        # Among float16's subnormal numbers the two hold fewer bits.
        is_coarse = (abs(self.values - high - low) > _SPLIT_BIAS_ERROR * abs(self.values)).any()
        rounds_twice = low.any() and following and self.is_cancelled_by(following[0])
        if rounds_twice or (is_coarse and any(term.may_magnify for term in following)):
            raise Unfit
        return [Bias(high), Bias(low)] if low.any() else [Bias(high)]

    def _split_at_loading(self, following: Sequence[Term]) -> list[Term]:
        """Whatever its values are, so some of them may be among float16's subnormal numbers."""
        if any(term.may_magnify for term in following):
            raise Unfit
        high = self.values.narrowed()
        return [Bias(high), Bias(np.where(np.isfinite(high), self.values - high, 0).astype(np.float16))]


@dataclass(frozen=True, eq=False)
class Residual(Term):
    name = "residual"
    values: Operand

    @property
    def tensors(self) -> list[Operand]:
        return [self.values]


@dataclass(frozen=True, eq=False)
class NormalizedResidual(Term):
    name = "normalized_residual"
    operands: tuple[Operand, ...]  # the norm's input, each row's mean and inverse deviation, and the weight

    @property
    def tensors(self) -> list[Operand]:
        return list(self.operands)


@dataclass(frozen=True, eq=False)
class QuantizedResidual(Residual):
    scale: float
    zero_point: float

    def step(self) -> Step:
        return Step("quantized_residual", (self.scale, self.zero_point))


@dataclass(frozen=True, eq=False)
class Multiply(Term):
    """By a tensor of the output's shape, as an activated gate is by its up projection."""

    name = "multiply"
    may_magnify = True
    values: Operand

    @property
    def tensors(self) -> list[Operand]:
        return [self.values]


@dataclass(frozen=True, eq=False)
class Scale(Term):
    factor: Operand  # one for each channel, or an array with no axes

    def step(self) -> Step:
        return Step("scale", () if self.tensors else (float(self.factor),))

    @property
    def tensors(self) -> list[Operand]:
        return [] if are_known(self.factor) and self.factor.ndim == 0 else [self.factor]

    def merged_with(self, following: Term) -> Term | None:
        if not isinstance(following, Scale | RunTimeScaled) or not are_known(self.factor):
            return None
        if (self.factor == 1).all():
            return following
        if isinstance(following, RunTimeScaled) or not are_known(following.factor):
            return None
        product = np.asarray(self.factor * following.factor)
        is_exact = is_power_of_two(self.factor) or is_power_of_two(following.factor)
        return Scale(product) if is_exact and is_normal(product) else None

    @property
    def may_magnify(self) -> bool:
        return not are_known(self.factor) or bool((abs(self.factor) > 1).any())


@dataclass(frozen=True, eq=False)
class Divide(Term):
    """A product with the reciprocal may be off in its last bit, as 41 × (1 / 41) is."""

    divisor: np.ndarray  # one for each channel, or an array with no axes

    def step(self) -> Step:
        if self.divisor.ndim:
            raise Unfit
        return Step("divide", (float(self.divisor),))

    @property
    def as_scale(self) -> Scale:
        return Scale(np.asarray(1 / self.divisor))

    def for_float16_output(self, following: Sequence[Term]) -> list[Term]:
        is_rounded = any(isinstance(term, Round) for term in following)
        return [self] if is_rounded or not is_normal(1 / self.divisor) else [self.as_scale]

    @property
    def may_magnify(self) -> bool:
        return self.as_scale.may_magnify


@dataclass(frozen=True, eq=False)
class RunTimeScaled(Term):
    """A bias or a scale that is a constant for each channel, times a scalar that is known only at run time."""

    may_magnify = True
    name: str
    values: Operand
    factor: Operand

    @property
    def tensors(self) -> list[Operand]:
        return [self.values, self.factor]


@dataclass(frozen=True)
class Clip(Term):
    low: float = -math.inf
    high: float = math.inf

    def step(self) -> Step:
        return Step("relu") if self == Clip(low=0) else Step("clip", (self.low, self.high))

    def merged_with(self, following: Term) -> Term | None:
        if not isinstance(following, Clip):
            return None
        low, high = max(following.low, self.low), min(following.high, self.high)
        return Clip(low, high) if low <= high else None


class Round(Term):
    name = "round"

    @property
    def may_magnify(self) -> bool:
        return True


def merged(terms: Sequence[Term]) -> list[Term]:
    result: list[Term] = []
    for term in terms:
        if result and (both := result[-1].merged_with(term)):
            result[-1] = both
        else:
            result.append(term)
    return result


def is_power_of_two(values: np.ndarray) -> bool:
    """Whether multiplying by each value, or by its reciprocal, is exact in float32."""
    return bool((abs(np.frexp(values)[0]) == 0.5).all()) and is_normal(values) and is_normal(1 / values)


def is_normal(values: np.ndarray) -> bool:
    return bool(((abs(values) >= _FLOAT32.tiny) & (abs(values) <= _FLOAT32.max)).all())


def are_known(*operands: Operand) -> bool:
    return all(isinstance(operand, np.ndarray) for operand in operands)
