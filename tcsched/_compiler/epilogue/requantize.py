"""The terms that quantize an int8 GEMM's result, in the fewest steps that round as the graph does."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._compiler.epilogue.terms import (
    Bias,
    Clip,
    Divide,
    Operand,
    Round,
    RunTimeScaled,
    Scale,
    Term,
    Unfit,
    are_known,
    is_normal,
)
from tcsched._workloads.epilogue import Step

_INT8_RANGE = (-128, 127)
_TIES = 256


@dataclass(frozen=True, eq=False)
class Requantize(Term):
    factor: Operand
    zero_point: float

    def step(self) -> Step:
        return Step("requantize", (self.zero_point,))

    @property
    def tensors(self) -> list[Operand]:
        return [self.factor]


def without_first_division(terms: Sequence[Term]) -> list[Term]:
    """Quantize an int32 accumulator with a product, in place of its scale and a division, if that keeps every tie."""
    start = next((index for index, term in enumerate(terms) if isinstance(term, Scale | RunTimeScaled)), len(terms))
    head, rest = list(terms[:start]), list(terms[start:])
    scale, clip, division = (_pop(rest, kind, 0) for kind in (Scale, Clip, Divide))
    if not (scale and division and are_known(scale.factor) and _rounds_to_8_bits(rest)):
        return list(terms)
    replacement = [scale, clip, division.as_scale] if clip else [Scale(np.asarray(scale.factor / division.divisor))]
    factors = [term.factor for term in replacement if isinstance(term, Scale)]
    if all(map(is_normal, factors)) and _keeps_ties(scale.factor, clip or Clip(), division.divisor, factors):
        return [*head, *replacement, *rest]
    return list(terms)


def _rounds_to_8_bits(terms: Sequence[Term]) -> bool:
    """Whether they start with round, [zero point,] clip, and so hide all ties but the first `_TIES` of each sign."""
    rest = list(terms)
    rounding, bias, clip = (_pop(rest, kind, 0) for kind in (Round, Bias, Clip))
    if not (rounding and clip) or (bias and not are_known(bias.values)):
        return False
    return all(np.all(abs(bound - (bias.values if bias else 0)) < _TIES) for bound in (clip.low, clip.high))


def _keeps_ties(unit: np.ndarray, clip: Clip, divisor: np.ndarray, factors: Sequence[np.ndarray]) -> bool:
    """Whether `factors` round each accumulator as the graph does, wherever its product with `unit` is exact.

    The two can differ only at the accumulator nearest to a tie. Where that product is not exact, the graph's own result
    depends on the order of its sum.
    """
    ties = np.arange(0.5, _TIES)[:, None]  # of one sign, since rounding is symmetric
    accumulators = np.rint(ties * divisor / unit)
    real = accumulators * unit
    bounds = np.array([bound for bound in (clip.low, clip.high) if math.isfinite(bound)], np.float32)[:, None]
    with np.errstate(over="ignore"):
        product = functools.reduce(np.multiply, map(np.float32, factors), np.float32(accumulators))
        differs = np.rint(product) != np.rint(np.float32(real) / np.float32(divisor))
        bounds_differ = np.rint(bounds * np.float32(factors[-1])) != np.rint(bounds / np.float32(divisor))
        return not (differs & (np.float32(real) == real)).any() and not bounds_differ.any()


def for_int8_output(terms: Sequence[Term], channels: object) -> list[Term]:
    """Replace a closing [scale,] round, [zero point,] clip by the step that does them all."""
    rest = list(terms)
    clip = _pop(rest, Clip)
    if clip is None or not _INT8_RANGE[0] <= clip.low <= clip.high <= _INT8_RANGE[1] or not isinstance(channels, int):
        raise Unfit
    bias = _pop(rest, Bias)
    if bias and (bias.is_int32 or not are_known(bias.values) or np.ptp(bias.values) != 0):
        raise Unfit
    if _pop(rest, Round) is None:
        raise Unfit
    factor = scale.factor if (scale := _pop(rest, Scale)) else np.array(1.0)
    factor = np.broadcast_to(factor, channels) if are_known(factor) else factor
    requantize = Requantize(factor, float(bias.values[0]) if bias else 0.0)
    return [*rest, requantize] if clip == Clip(*_INT8_RANGE) else [*rest, requantize, clip]


def _pop(terms: list[Term], kind: type, index: int = -1) -> Any:
    return terms.pop(index) if terms and isinstance(terms[index], kind) else None
