"""Epilogue steps with their operands still in the graph: how each kind merges with the next, and what it becomes.

An operand is a Relax tensor, or a NumPy array if it is constant.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tcsched._workloads.epilogue import Step

Operand: TypeAlias = Any

_INT8_RANGE = (-128, 127)


class Unfit(Exception):
    """No epilogue does this work as precisely as the model asks."""


class Term:
    def step(self) -> Step:
        raise NotImplementedError

    @property
    def tensor(self) -> Operand | None:
        """What the kernel reads for this step."""
        return None

    @property
    def tensors(self) -> list[Operand]:
        return [] if self.tensor is None else [self.tensor]

    def applied_to(self, dtype: str) -> "Term":
        """This term, where the running value has this dtype."""
        return self

    def merged_with(self, following: "Term") -> "Term | None":
        """One term that does both, if there is one."""
        return None

    def for_float16_output(self) -> list["Term"]:
        """Terms that lose nothing where the kernel's output is float16."""
        return [self]


@dataclass(frozen=True)
class Activation(Term):
    name: str

    def step(self) -> Step:
        return Step(self.name)


@dataclass(frozen=True, eq=False)
class Bias(Term):
    values: Operand
    is_int32: bool = False

    def step(self) -> Step:
        return Step("bias")

    @property
    def tensor(self) -> Operand:
        return self.values

    def applied_to(self, dtype: str) -> Term:
        return replace(self, is_int32=dtype == "int32")

    def merged_with(self, following: Term) -> Term | None:
        if (
            isinstance(following, Bias)
            and following.is_int32 == self.is_int32
            and _known(self.values, following.values)
        ):
            return replace(self, values=np.asarray(self.values + following.values))
        return None

    def for_float16_output(self) -> list[Term]:
        """A bias that float16 cannot hold is added as two, the second being what the first lacks: 22 bits in all."""
        if self.is_int32 or not _known(self.values):
            return [self]
        if not (abs(self.values) <= np.finfo(np.float16).max).all():
            raise Unfit
        high = self.values.astype(np.float16)
        low = (self.values - high).astype(np.float16)
        return [Bias(high), Bias(low)] if low.any() else [Bias(high)]


@dataclass(frozen=True, eq=False)
class Residual(Term):
    values: Operand

    def step(self) -> Step:
        return Step("residual")

    @property
    def tensor(self) -> Operand:
        return self.values


@dataclass(frozen=True, eq=False)
class Scale(Term):
    factor: Operand  # one for each channel, or an array with no axes

    def step(self) -> Step:
        return Step("scale", (float(self.factor),) if self.tensor is None else ())

    @property
    def tensor(self) -> Operand | None:
        return None if _known(self.factor) and self.factor.ndim == 0 else self.factor

    def merged_with(self, following: Term) -> Term | None:
        if not isinstance(following, Scale | Dynamic) or not _known(self.factor):
            return None
        if isinstance(following, Dynamic):
            return following if (self.factor == 1).all() else None
        if _known(following.factor):
            return Scale(np.asarray(self.factor * following.factor))
        return following if (self.factor == 1).all() else None


@dataclass(frozen=True, eq=False)
class Dynamic(Term):
    """A bias or a scale that is a constant for each channel, times a scalar that is known only at run time."""

    name: str
    values: np.ndarray
    factor: Operand

    def step(self) -> Step:
        return Step(self.name)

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
    """It is a step only as a part of Requantize."""

    def step(self) -> Step:
        raise Unfit


@dataclass(frozen=True, eq=False)
class Requantize(Term):
    factor: Operand
    zero_point: float

    def step(self) -> Step:
        return Step("requantize", (self.zero_point,))

    @property
    def tensor(self) -> Operand:
        return self.factor


def merged(terms: Sequence[Term]) -> list[Term]:
    result: list[Term] = []
    for term in terms:
        if result and (both := result[-1].merged_with(term)):
            result[-1] = both
        else:
            result.append(term)
    return result


def for_int8_output(terms: Sequence[Term], channels: object) -> list[Term]:
    """Replace a closing [scale,] round, [zero point,] clip by the step that does them all."""
    rest = list(terms)
    clip = _pop(rest, Clip)
    if clip is None or not _INT8_RANGE[0] <= clip.low <= clip.high <= _INT8_RANGE[1] or not isinstance(channels, int):
        raise Unfit
    bias = _pop(rest, Bias)
    if bias and (bias.is_int32 or not _known(bias.values) or np.ptp(bias.values) != 0):
        raise Unfit
    if _pop(rest, Round) is None:
        raise Unfit
    factor = scale.factor if (scale := _pop(rest, Scale)) else np.array(1.0)
    factor = np.broadcast_to(factor, channels) if _known(factor) else factor
    requantize = Requantize(factor, float(bias.values[0]) if bias else 0.0)
    return [*rest, requantize] if clip == Clip(*_INT8_RANGE) else [*rest, requantize, clip]


def _pop(terms: list[Term], kind: type) -> Any:
    return terms.pop() if terms and isinstance(terms[-1], kind) else None


def _known(*operands: Operand) -> bool:
    return all(isinstance(operand, np.ndarray) for operand in operands)
