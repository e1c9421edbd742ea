"""The online softmax: a row's running maximum, and the sum and the output that are kept relative to it."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tcsched._kernels.templates.attention.plan import AttentionPlan
from tcsched._kernels.templates.tirx.builder import KernelBuilder, select
from tcsched._kernels.templates.tirx.ptx import floats
from tcsched._tvm.aliases import PrimExpr

_LOG2_E = math.log2(math.e)
_HUGE = 2.0**26  # up to here, rounding moves a maximum by at most 2, and so the greatest probability by a factor of 4


class RowSoftmax:
    """Each of a quad's lanes has the row's maximum, and its own part of the sum.

    The maximum is of the scaled scores. It is in base 2 unless the plan scales the scores first: times log2(e), a mask
    of finfo.min would overflow. It starts finite, so that a row with no keys yet never computes ∞ − ∞.
    """

    def __init__(self, kernel: KernelBuilder, plan: AttentionPlan) -> None:
        self.kernel, self.plan = kernel, plan
        self.maximum = kernel.variable("row_maximum", floats.constant(float(np.finfo(np.float32).min)), "float32")
        self.sum = kernel.variable("row_sum", 0, "float32")

    def take(self, scores: Sequence[PrimExpr]) -> PrimExpr:
        """Turn a tile's scores into probabilities, in their registers. The result is for `rescale`."""
        maximum = self._maximum_with(functools.reduce(floats.maximum, scores))
        for score, exponent in zip(scores, self._exponents(scores, maximum), strict=True):
            self.kernel.assign(score, floats.approximate(self.kernel, "ex2", exponent))
        decay = self._add(maximum, functools.reduce(floats.add, scores))
        self._hide_nan(scores)
        return decay

    def rescale(self, output: Sequence[PrimExpr], decay: PrimExpr) -> None:
        """Bring the output to the new maximum, before the tile's values are added to it."""
        for register in output:
            self.kernel.assign(register, floats.multiply(register, decay))

    def merge(self, output: Sequence[PrimExpr], parts: Sequence[tuple[PrimExpr, PrimExpr, Sequence[PrimExpr]]]) -> None:
        """Take in the maximum, the sum and the output of other blocks' keys."""
        kernel = self.kernel
        maximum = self._raise_maximum(functools.reduce(floats.maximum, (part[0] for part in parts)))
        self.rescale(output, self._add(maximum, floats.constant(0)))
        for own_maximum, own_sum, own_output in parts:
            weight = floats.approximate(kernel, "ex2", _exponent(self.plan, own_maximum, maximum))
            kernel.assign(self.sum, floats.fma(own_sum, weight, self.sum))
            for register, value in zip(output, own_output, strict=True):
                kernel.assign(register, floats.fma(value, self._for_output(weight), register))

    def whole_sum(self) -> PrimExpr:
        return floats.across_quad(self.kernel, floats.add, self.sum)

    def normalized(self, output: Sequence[PrimExpr], whole_sum: PrimExpr) -> list[PrimExpr]:
        """A row with no keys has a sum and an output of zero, which would give NaN."""
        factor = floats.approximate(self.kernel, "rcp", whole_sum)
        if self._zeroes_nan:
            factor = self.kernel.let(
                "factor", select(floats.maximum(whole_sum, floats.constant(0)) == 0, 0, factor, "float32")
            )
        elif self.plan.workload.empty_rows == "zero":
            factor = self.kernel.let("factor", select(whole_sum == 0, 0, factor, "float32"))
        return [self.kernel.let("result", floats.multiply(value, factor)) for value in output]

    def _maximum_with(self, lanes_greatest: PrimExpr) -> PrimExpr:
        greatest = floats.across_quad(self.kernel, floats.maximum, lanes_greatest)
        if self.plan.scales_scores_first:
            return self._raise_maximum(greatest)
        factor = self._factor(floats.multiply(greatest, floats.constant(self._scale)))
        return self._raise_maximum(floats.multiply(greatest, factor))

    def _exponents(self, scores: Sequence[PrimExpr], maximum: PrimExpr) -> list[PrimExpr]:
        if self.plan.scales_scores_first:
            return [_exponent(self.plan, score, maximum) for score in scores]
        factor, shift = self._factor(maximum), self.kernel.let("shift", -maximum)
        return [floats.fma(score, factor, shift) for score in scores]

    def _hide_nan(self, probabilities: Sequence[PrimExpr]) -> None:
        for probability in probabilities if self._zeroes_nan else ():
            self.kernel.assign(probability, self._for_output(probability))

    @property
    def _zeroes_nan(self) -> bool:
        return self.plan.workload.nan_rows == "zero"

    def _for_output(self, weight: PrimExpr) -> PrimExpr:
        """With nan_rows=zero, only the sum remembers a NaN score. The output is NaN only if a value is."""
        return floats.maximum(weight, floats.constant(0)) if self._zeroes_nan else weight

    @property
    def _scale(self) -> float:
        return float(np.float32(self.plan.softmax_scale * _LOG2_E))

    def _factor(self, maximum: PrimExpr) -> PrimExpr:
        """What a row's scores are multiplied by.

        An FMA does not round score × scale, so the greatest score's exponent is its maximum's rounding error, which
        for a huge one overflows. Such a row takes the next power of two, whose products are exact. That moves only
        scores within a few ulps of the greatest, and saves every other row a subtraction for each score.
        """
        exact = floats.constant(2.0 ** math.ceil(math.log2(self._scale)))
        is_huge = floats.absolute(maximum) > _HUGE
        return self.kernel.let("factor", select(is_huge, exact, floats.constant(self._scale), "float32"))

    def _raise_maximum(self, candidate: PrimExpr) -> PrimExpr:
        return self.kernel.let("maximum", floats.maximum(self.maximum, candidate))

    def _add(self, maximum: PrimExpr, to_sum: PrimExpr) -> PrimExpr:
        """Bring the sum to the new maximum, and give the factor that does so for the output."""
        kernel = self.kernel
        decay = floats.approximate(kernel, "ex2", _exponent(self.plan, self.maximum, maximum))
        kernel.assign(self.maximum, maximum)
        kernel.assign(self.sum, floats.fma(self.sum, decay, to_sum))
        return kernel.let("decay", self._for_output(decay))


def _exponent(plan: AttentionPlan, value: PrimExpr, maximum: PrimExpr) -> PrimExpr:
    difference = floats.subtract(value, maximum)
    return floats.multiply(difference, floats.constant(_LOG2_E)) if plan.scales_scores_first else difference
