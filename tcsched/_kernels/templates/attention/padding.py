"""Skipping the tiles of keys that a padding mask hides wholly, where that changes no value.

The mask alone cannot tell. A probability of zero times an infinite value is NaN, a NaN score plus −∞ is NaN, and
−10000 hides nothing from a row whose other scores are as low. So a block first takes the visible tiles. It then reads
the hidden keys and values, multiplies nothing, and takes them after all unless every one of their products is zero.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from tvm import tirx

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import WARP
from tcsched._kernels.templates.attention.block import BlockInfo
from tcsched._kernels.templates.attention.masks import load_mask, mask_row_address
from tcsched._kernels.templates.tirx.builder import (
    KernelBuilder,
    all_of,
    cast,
    divide,
    intrinsic,
    minimum,
    select,
    typed,
    unsigned,
)
from tcsched._kernels.templates.tirx.ptx import floats, memory, reductions, threads
from tcsched._kernels.templates.tirx.ptx.inline import result_of
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.attention.operands import Operand
from tcsched._workloads.attention.workload import VECTOR
from tcsched._workloads.gemm.access import VECTOR_BYTES

_BITS = 32
_WIDE_HEAD = 128  # beyond this, the output leaves registers for fewer loads in flight
_HIDING = -1000.0  # a real mask at or below this is worth trying to skip. It decides no value
_VANISHING = -128.0  # a score this far below its row's maximum has a probability of zero: ex2 flushes from −88 on
_ROUNDING_MARGIN = 1 + 2.0**-8  # for a score's float32 sum, and for the bound's own products
_HALF_INFINITY = 0x7C00


class HiddenKeys:
    """A word has a bit for each of up to 32 segments of the block's tiles. A segment is one tile, or 2, 4 and so on.

    Every warp reads the mask for itself, and finds the same words.
    """

    def __init__(self, block: BlockInfo) -> None:
        self.kernel, self.plan, self.block, kernel = block.kernel, block.plan, block, block.kernel
        self._in_flight = 4 if self.plan.workload.value_dim > _WIDE_HEAD else 8
        self._last_tile = kernel.variable("last_tile", block.keys.end - block.keys.first - 1)
        spare_bits = _leading_zeros(unsigned(self._last_tile) | typed(_BITS - 1, "uint32"))
        self._shift = kernel.variable("segment_shift", _leading_zeros(typed(_BITS - 1, "uint32")) - spare_bits)
        self.to_take = kernel.variable("to_take", 0, "uint32")
        self._greatest_mask = kernel.variable("greatest_mask", floats.constant(-math.inf), "float32")  # that hides
        self._scan()
        up_to_last = typed(2**_BITS - 1, "uint32") >> unsigned(_BITS - 1 - (self._last_tile >> self._shift))
        self._hidden = kernel.variable(
            "hidden", select(self._last_tile < 0, 0, up_to_last & ~self.to_take, "uint32"), "uint32"
        )
        if self.plan.workload.adds_mask:
            # With no key in sight, a finite mask hides nothing.
            with kernel.when(
                all_of(self.to_take == typed(0, "uint32"), self._greatest_mask > floats.constant(-math.inf))
            ):
                self.reveal(unless=False)

    @contextlib.contextmanager
    def runs(self, segments: PrimExpr) -> Iterator[tuple[PrimExpr, PrimExpr]]:
        """A loop over each run of neighbouring segments, which gives the run's first tile and its end."""
        kernel, keys, one = self.kernel, self.block.keys, typed(1, "uint32")
        left = kernel.variable("segments_left", segments, "uint32")
        with kernel.loop("run", kernel.variable("runs", intrinsic("int32", "__popc", left & ~(left << one)))):
            # Adding one carries through the lowest run of ones, to the bit after it.
            carried = kernel.variable("carried", (left | (left - one)) + one, "uint32")
            first, end = (keys.first + (_trailing_zeros(word) << self._shift) for word in (left, carried))
            bounds = kernel.variable("run_first", first), kernel.variable("run_end", minimum(end, keys.end))
            kernel.assign(left, left & carried)
            yield bounds

    @property
    def are_left(self) -> PrimExpr:
        return self._hidden != typed(0, "uint32")

    def decide(self, row_maxima: Sequence[PrimExpr], scratch: PrimExpr) -> None:
        """Once the visible tiles are done, leave in `to_take` the hidden ones, or none if they would add only zeros.

        All of the block's threads call this.
        """
        vanishes = self.vanish(row_maxima, scratch, self.kernel.threads, lambda: threads.sync_block(self.kernel))
        self.reveal(unless=reductions.in_every_thread(self.kernel, vanishes))

    def vanish(
        self, row_maxima: Sequence[PrimExpr], scratch: PrimExpr, readers: int, sync: Callable[[], None]
    ) -> PrimExpr:
        """Whether the hidden tiles add only zeros, as far as this one of the block's first `readers` threads can tell.

        A real mask takes 8 bytes a warp at `scratch`, after their barrier `sync`.
        """
        self._readers, self._sync = readers, sync
        kernel, workload = self.kernel, self.plan.workload
        q, k, v = workload.operands
        thread = pinned(kernel, kernel.thread)
        greatest = {x.name: kernel.variable("magnitudes", 0, "uint32") for x in workload.operands}
        with self.runs(self._hidden) as (first, end):
            first_key = kernel.let("first_key", first * self.plan.block_n)
            keys = kernel.variable("keys", minimum(end * self.plan.block_n, self.block.keys.end_key) - first_key)
            for operand in (k, v) if workload.adds_mask else (v,):  # a boolean mask replaces the score
                self._read(
                    thread, operand, keys, lambda key: (self.block.kv_head, first_key + key), greatest[operand.name]
                )
        vanishes = [_greater_half(greatest["v"]) < typed(_HALF_INFINITY, "uint32")]
        if workload.adds_mask:
            self._read(thread, q, self.plan.block_m, self.block.source_of, greatest["q"])
            factor = abs(workload.score_scale) * workload.head_dim * _ROUNDING_MARGIN
            bound = floats.multiply(*self._across_block(thread, [greatest["q"], greatest["k"]], scratch))
            with np.errstate(over="ignore"):
                highest = floats.add(floats.multiply(bound, floats.constant(factor)), self._greatest_mask)
            # A query or a key that is not finite makes this +∞ or NaN, and either fails the comparison.
            lowest_maximum = functools.reduce(floats.minimum, row_maxima)
            vanishes.append(floats.subtract(highest, lowest_maximum) < _VANISHING)
        return all_of(*vanishes)

    def reveal(self, *, unless: PrimExpr) -> None:
        self.kernel.assign(self.to_take, select(unless, 0, self._hidden, "uint32"))
        self.kernel.assign(self._hidden, 0)

    def _scan(self) -> None:
        """A lane that is past the last key reads that key again."""
        kernel, (mask, *_), keys = self.kernel, self.plan.workload.masks, self.block.keys
        first_key = kernel.let("first_key", keys.first * self.plan.block_n)
        start = kernel.let("mask_start", mask_row_address(self.block, mask, 0) + _bytes(first_key, mask.dtype))
        count = kernel.variable("keys", keys.end_key - first_key)
        with kernel.loop("scan", ceil_div(count, WARP * self._in_flight)) as trip:
            own = trip * (WARP * self._in_flight) + kernel.thread % WARP
            places = [kernel.variable("key", minimum(own + WARP * i, count - 1)) for i in range(self._in_flight)]
            values = [load_mask(kernel, mask.dtype, start + _bytes(key, mask.dtype), 1, True)[0] for key in places]
            for key, value in zip(places, values, strict=True):
                hides = tirx.Not(value) if mask.dtype == "bool" else value <= _HIDING
                bit = typed(1, "uint32") << unsigned(divide(key, self.plan.block_n)[0] >> self._shift)
                kernel.assign(self.to_take, select(hides, self.to_take, self.to_take | bit, "uint32"))
                if mask.dtype != "bool":
                    raised = floats.maximum(self._greatest_mask, value)
                    kernel.assign(self._greatest_mask, select(hides, raised, self._greatest_mask, "float32"))
        kernel.assign(self.to_take, reductions.across_warp(kernel, "or.b32", self.to_take))
        if mask.dtype != "bool":  # of negative floats, the greatest has the least bits
            bits = reductions.across_warp(
                kernel, "min.u32", intrinsic("uint32", "__float_as_uint", self._greatest_mask)
            )
            kernel.assign(self._greatest_mask, intrinsic("float32", "__uint_as_float", bits))

    def _read(
        self,
        thread: PrimExpr,
        operand: Operand,
        lines: PrimExpr,
        head_and_position: Callable[[PrimExpr], tuple[PrimExpr, PrimExpr]],
        greatest: PrimExpr,
    ) -> None:
        """Raise `greatest`, a pair of float16, to the magnitudes in this thread's share of the lines.

        A thread that is past the last line or chunk reads that one again.
        """
        kernel, chunks = self.kernel, operand.width // VECTOR
        across = 1 << (chunks - 1).bit_length()
        step, (line, chunk) = self._readers // across, divide(thread, across)
        byte = kernel.let("byte", cast(minimum(chunk, chunks - 1) * VECTOR_BYTES, "int64"))
        with kernel.loop("lines", ceil_div(lines, step * self._in_flight)) as trip:
            words = []
            for index in range(self._in_flight):
                own = kernel.variable("line", minimum((trip * self._in_flight + index) * step + line, lines - 1))
                address = self.block.address(operand, *head_and_position(own)) + byte
                words += memory.load_global(kernel, address, VECTOR_BYTES, True)
            for word in words:
                floats.raise_magnitudes(kernel, greatest, word)

    def _across_block(self, thread: PrimExpr, pairs: Sequence[PrimExpr], scratch: PrimExpr) -> list[PrimExpr]:
        """The greatest of each among the block's threads, as a float32. Magnitudes, and NaN, order as their bits do."""
        kernel, size = self.kernel, 4 * len(pairs)
        warp, lane = divide(thread, WARP)
        own = [reductions.across_warp(kernel, "max.u32", _greater_half(pair)) for pair in pairs]
        self._sync()
        memory.store(kernel, "shared", scratch + warp * size, own, size, lane == 0)
        self._sync()
        words = memory.load_shared(kernel, scratch + lane % (self._readers // WARP) * size, size)
        return [floats.from_halves(kernel, [reductions.across_warp(kernel, "max.u32", word)], 1)[0] for word in words]


def pinned(kernel: KernelBuilder, index: PrimExpr) -> PrimExpr:
    """NVRTC cannot move what follows from this copy out of a loop, where it would hold registers all the while."""
    return result_of(kernel, "pinned", "int32", "mov.b32 {result}, {index};", index=index)


def _bytes(count: PrimExpr, dtype: str) -> PrimExpr:
    return cast(count, "int64") * itemsize(dtype)


def _greater_half(word: PrimExpr) -> PrimExpr:
    return intrinsic("uint32", "max", word >> typed(16, "uint32"), word & typed(0xFFFF, "uint32"))


def _leading_zeros(word: PrimExpr) -> PrimExpr:
    return intrinsic("int32", "__clz", word)


def _trailing_zeros(word: PrimExpr) -> PrimExpr:
    """Zero has 32."""
    return _leading_zeros(intrinsic("uint32", "__brev", word))
