"""FlashAttention-4's softmax, which leaves a row's maximum as it is until a score is far above it."""

import functools
from collections.abc import Sequence

from tcsched._kernels.templates.attention.softmax import RowSoftmax
from tcsched._kernels.templates.tirx.ptx import float_pairs, floats
from tcsched._tvm.aliases import PrimExpr

_GREATEST_EXPONENT = 8  # so a probability may reach 256, which float16 holds with no loss of precision


class LazySoftmax(RowSoftmax):
    """Any maximum gives the same result, if nothing overflows. While it stands, the output needs no rescaling."""

    def greatest(self, scores: Sequence[PrimExpr]) -> PrimExpr:
        """Of this lane's part of the row."""
        return self.kernel.let("greatest", functools.reduce(floats.maximum, scores))

    def is_outgrown_by(self, greatest: PrimExpr) -> PrimExpr:
        (exponent,) = self._exponents([greatest], self.maximum)
        return exponent > _GREATEST_EXPONENT

    def raise_to(self, greatest: PrimExpr) -> PrimExpr:
        """The whole warp calls this. The result is for `rescale`."""
        return self._add(self._maximum_with(greatest), floats.constant(0))

    def exponentiate(self, scores: Sequence[PrimExpr]) -> None:
        """Turn scores into probabilities, in their registers. Blackwell does float32 arithmetic in pairs."""
        kernel = self.kernel
        pairs: list[float_pairs.Pair] = [scores[index : index + 2] for index in range(0, len(scores), 2)]
        if self.plan.scales_scores_first:
            exponents = self._exponents(scores, self.maximum)
        else:
            factor, shift = [self._factor(self.maximum)] * 2, [kernel.let("shift", -self.maximum)] * 2
            exponents = [value for pair in pairs for value in float_pairs.fma(kernel, pair, factor, shift)]
        for score, exponent in zip(scores, exponents, strict=True):
            kernel.assign(score, floats.approximate(kernel, "ex2", exponent))
        sums = functools.reduce(functools.partial(float_pairs.add, kernel), pairs)
        kernel.assign(self.sum, floats.add(self.sum, floats.add(*sums)))
        self._hide_nan(scores)
