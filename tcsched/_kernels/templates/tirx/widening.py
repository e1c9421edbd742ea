"""Widening packed integers to the float16 weights that the workload defines.

The last bit of float16's mantissa is worth 1 from 1024 on, so an unsigned integer that is written there gives 1024 plus
that integer. Subtracting 1024 plus the zero point is then exact. A signed integer is first made unsigned, by flipping
its top bit, and its zero point moves with it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tcsched._kernels.templates.tirx.builder import KernelBuilder, intrinsic, typed
from tcsched._kernels.templates.tirx.ptx import floats, halves
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.packed import FLOAT, OFFSETS, PACKED, SCALES, ZERO_POINTS, PackedDense

# From 64 on, the bit that is worth 1 lies four places higher, so a byte's upper four bits need no shift.
_LOW_BIAS, _HIGH_BIAS = 1024, 64
_BOTH_HALVES = 0x10001


@dataclass(frozen=True)
class Pair:
    """Which two of a step's eight weights one word of a fragment holds."""

    low: int
    high: int

    def taken_from(self, words: Sequence[PrimExpr]) -> PrimExpr:
        """Those two of eight float16 values. They are neighbours in a word, or in like halves of two."""
        if self.high == self.low + 1:
            return words[self.low // 2]
        return halves.permute_bytes(words[self.low // 2], words[self.high // 2], 0x7632 if self.low % 2 else 0x5410)


def pairs_of(workload: PackedDense) -> list[Pair]:
    """One mask takes two 4-bit fields that lie 16 bits apart. Bytes can be picked in any order."""
    if workload.bits == 4:
        return [Pair(first, first + 4) for first in range(4)]
    return [Pair(first, first + 1) for first in range(0, 8, 2)]


class Widening:
    """For weights that share a scale. `values` has the loaded word of each weight tensor after `w`, by its name."""

    def __init__(self, kernel: KernelBuilder, workload: PackedDense, values: Mapping[str, PrimExpr]) -> None:
        self.kernel, self.workload = kernel, workload
        self._sign_bit = -workload.integers[0]
        self._in_float32 = workload.dequantize == "float32"
        self._biased_zero = self._biased_zero_points(values.get(ZERO_POINTS))
        names = [name for name in values if name != ZERO_POINTS or workload.zero_point == FLOAT]
        self._operands = {name: self._operand(values[name]) for name in names}

    def widen(self, words: Sequence[PrimExpr]) -> list[PrimExpr]:
        """A step's eight weights as four words, in the order of `pairs_of`."""
        centred = [halves.subtract(self.kernel, word, self._biased_zero[bias]) for word, bias in self._biased(words)]
        if not self._in_float32:
            return [self._dequantized_halves(word) for word in centred]
        values = floats.from_halves(self.kernel, centred, 2 * len(centred))
        return floats.to_halves(self.kernel, [self._dequantized_float(value) for value in values])

    def widen_in_order(self, words: Sequence[PrimExpr]) -> list[PrimExpr]:
        """As `widen`, in the order of K."""
        widened = self.widen(words)
        held = [weight for pair in pairs_of(self.workload) for weight in (pair.low, pair.high)]
        return [Pair(held.index(k), held.index(k + 1)).taken_from(widened) for k in range(0, len(held), 2)]

    def _biased(self, words: Sequence[PrimExpr]) -> list[tuple[PrimExpr, int]]:
        """Each pair of integers plus a bias as float16 values, with that bias."""
        if self.workload.bits == 8:
            unsigned_words = [word ^ typed(self._sign_bit * 0x01010101, "uint32") for word in words]
            exponent = _bits_of(_LOW_BIAS) >> 8
            selectors = 0x4140, 0x4342
            return [
                (halves.permute_bytes(word, exponent, each), _LOW_BIAS) for word in unsigned_words for each in selectors
            ]
        (word,) = words
        return [
            (self._biased_nibbles(shifted, position, bias), bias)
            for shifted in (word, word >> typed(8, "uint32"))
            for position, bias in ((0, _LOW_BIAS), (4, _HIGH_BIAS))
        ]

    def _biased_nibbles(self, word: PrimExpr, position: int, bias: int) -> PrimExpr:
        flipped = _bits_of(bias) | self._sign_bit << position
        return halves.mask_and_flip(self.kernel, word, (0xF << position) * _BOTH_HALVES, flipped * _BOTH_HALVES)

    def _biased_zero_points(self, loaded: PrimExpr) -> dict[int, PrimExpr]:
        """What to subtract from a biased pair, for each bias. A zero point that is a float is subtracted later."""
        kernel, zero_point = self.kernel, self.workload.zero_point
        if zero_point != PACKED:
            whole = self._sign_bit + (zero_point if isinstance(zero_point, int) else 0)
            return {bias: _bits_of(bias + whole) * _BOTH_HALVES for bias in (_LOW_BIAS, _HIGH_BIAS)}
        field = halves.mask_and_flip(kernel, loaded, 2**self.workload.bits - 1, _bits_of(_LOW_BIAS) | self._sign_bit)
        low = halves.broadcast_low(kernel, field)
        return {
            _LOW_BIAS: low,
            _HIGH_BIAS: halves.subtract(kernel, low, _bits_of(_LOW_BIAS - _HIGH_BIAS) * _BOTH_HALVES),
        }

    def _operand(self, word: PrimExpr) -> PrimExpr:
        if not self._in_float32:
            return halves.broadcast_low(self.kernel, word)
        if self.workload.scale_dtype == "float32":
            return intrinsic("float32", "__uint_as_float", word)
        return floats.from_halves(self.kernel, [word], 1)[0]

    def _dequantized_halves(self, word: PrimExpr) -> PrimExpr:
        for name, operation in ((ZERO_POINTS, halves.subtract), (SCALES, halves.multiply), (OFFSETS, halves.add)):
            if name in self._operands:
                word = operation(self.kernel, word, self._operands[name])
        return word

    def _dequantized_float(self, value: PrimExpr) -> PrimExpr:
        for name, operation in ((ZERO_POINTS, floats.subtract), (SCALES, floats.multiply), (OFFSETS, floats.add)):
            if name in self._operands:
                value = operation(value, self._operands[name])
        return value


def _bits_of(number: int) -> int:
    return int(np.float16(number).view(np.uint16))
