"""The terms that quantize a kernel's result, in the fewest steps that round as the graph does."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tcsched._compiler.epilogue.terms import (
    Activation,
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
    merged,
)
from tcsched._compiler.graph.deferred import is_weight
from tcsched._workloads.epilogue import Step

_INT8_RANGE = (-128, 127)
_TIES = 256
_APPROXIMATE = ("gelu", "gelu_tanh", "silu")  # in a kernel, each has a relative error of up to four ulps


@dataclass(frozen=True, eq=False)
class Requantize(Term):
    factor: Operand
    zero_point: float

    def step(self) -> Step:
        return Step("requantize", (self.zero_point,))

    @property
    def tensors(self) -> list[Operand]:
        return [self.factor]


class Quantization(NamedTuple):
    """clip(round(value × factor) + zero_point, low, high)"""

    factor: Operand
    zero_point: int
    low: int
    high: int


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


def without_last_division(terms: Sequence[Term]) -> list[Term]:
    """Quantize an approximate activation's result with one product, which errs by less than the activation does."""
    ends = (at + 1 for at, term in enumerate(terms) if isinstance(term, Activation) and term.name in _APPROXIMATE)
    if not (start := max(ends, default=0)):
        return list(terms)
    rest = list(terms[start:])
    scale, division = _pop(rest, Scale, 0) or Scale(np.array(1.0)), _pop(rest, Divide, 0)
    if not (division and are_known(scale.factor) and _rounds_to_8_bits(rest)):
        return list(terms)
    factor = np.asarray(scale.factor / division.divisor)
    # Each activation passes a large value on unchanged, and that may be an exact tie.
    ties = np.arange(0.5, _TIES)[:, None]
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.float32(ties / factor)
        is_tie = values * scale.factor == ties * division.divisor
        differs = is_tie & (np.rint(values * np.float32(factor)) != np.rint(ties))
    return [*terms[:start], Scale(factor), *rest] if is_normal(factor) and not differs.any() else list(terms)


def as_one_quantization(terms: Sequence[Term], channels: int) -> Quantization:
    """For a value that is approximate, so that its factors may be merged. Raises Unfit for any other terms."""
    rest = merged(terms)
    factor, before = _leading_factor(rest), _pop(rest, Clip, 0) or Clip()
    if are_known(factor) and not is_normal(factor):
        raise Unfit
    requantize, *after = for_int8_output(rest, channels)
    # PyTorch scales and clamps, and then quantizes by 1.
    if not (isinstance(requantize, Requantize) and are_known(requantize.factor) and (requantize.factor == 1).all()):
        raise Unfit
    zero_point = requantize.zero_point
    shifted = Clip(np.rint(before.low) + zero_point, np.rint(before.high) + zero_point)
    clip = shifted.merged_with(after[0] if after else Clip(*_INT8_RANGE))
    if not isinstance(clip, Clip) or any(each not in range(-128, 128) for each in (zero_point, clip.low, clip.high)):
        raise Unfit
    return Quantization(factor, int(zero_point), int(clip.low), int(clip.high))


def _leading_factor(terms: list[Term]) -> Operand:
    """Take off the scales and divisions by weights that come first, and give their product."""
    factor: Operand = np.array(1.0)
    while terms and isinstance(term := terms[0], Scale | Divide):
        own = (term.as_scale if isinstance(term, Divide) else term).factor
        if not is_weight(own):
            break
        factor = np.asarray(own * factor) if are_known(own, factor) else np.multiply(own, factor)
        terms.pop(0)
    return factor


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
