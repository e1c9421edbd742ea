"""Building reductions. A row that is too long for one block is reduced chunk by chunk, then across the chunks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tcsched._compiler.fallback.ir.indices import ZERO, Index, as_value, ceil_div, index, less, minimum, variable
from tcsched._compiler.fallback.ir.tensors import (
    Body,
    Elementwise,
    Indices,
    Loop,
    Read,
    Reduction,
    Tensor,
    Window,
    combine,
    flatten,
    identity_of,
    mapped,
    placeholder,
    reshaped,
    size_of,
    unflatten,
)
from tcsched._compiler.fallback.ir.values import TRUE, Value, all_of, apply, constant, itemsize, select, widened

LONGEST_ROW = 16384  # that one block keeps in registers
_LONGEST_COLUMN = 1024
_ROW_CHUNK, _SHORTEST_CHUNK, _COLUMN_CHUNK = 4096, 256, 128
_ROWS_THAT_FILL_A_GPU, _COLUMNS_OF_A_BLOCK = 256, 64
_SECTOR_BYTES = 32


def reduce(combiner: str, extents: Indices, count: int, term: Body, serial: bool = False) -> Tensor:
    """`term` over the last `count` axes. If `serial`, one thread takes all of an element's terms."""
    kept = len(extents) - count
    dtype = term(lambda tensor, *_: placeholder(tensor.dtype), tuple(map(variable, extents))).dtype
    if not serial:
        total = over_axes(combiner, Elementwise(extents, dtype, term), range(kept, len(extents)))
        return reshaped(total, extents[:kept])
    loop = Loop(
        extents[kept:],
        lambda *_: [identity_of(combiner, dtype)],
        lambda read, at, tap, totals: [combine(combiner, totals[0], term(read, at + tap))],
    )
    return Window(extents[:kept], dtype, loop)


def _in_one_stage(combiner: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    kept = tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)
    total = Reduction(kept, x.dtype, combiner, x.shape, tuple(axes), lambda read, at: read(x, at))
    return reshaped(total, _with_ones(x.shape, axes))


def _with_ones(shape: Indices, axes: Sequence[int]) -> Indices:
    return tuple(index(1) if axis in axes else extent for axis, extent in enumerate(shape))


@dataclass(frozen=True)
class _Chunks:
    """A tensor seen as (leading axes, chunk, element of the chunk, trailing axes)."""

    whole: Tensor
    axes: tuple[int, ...]  # those that the chunks divide
    length: int
    later_axes: tuple[int, ...]  # trailing axes that only the second stage reduces

    @property
    def leading(self) -> list[int]:
        return [axis for axis in range(self.axes[-1]) if axis not in self.axes]

    @property
    def total(self) -> Index:
        return size_of([self.whole.shape[axis] for axis in self.axes])

    @property
    def shape(self) -> Indices:
        shape = self.whole.shape
        chunks = (ceil_div(self.total, self.length), index(self.length))
        return (*(shape[axis] for axis in self.leading), *chunks, *shape[self.axes[-1] + 1 :])

    def first_stage(self, combiner: str, function: Callable[..., Value], *statistics: Tensor) -> Tensor:
        """Of `function(element, *statistics of its chunk)`, with the chunk's axis kept as 1."""
        split, whole = len(self.leading), self.whole

        def term(read: Read, at: Indices) -> Value:
            position = flatten(at[split : split + 2], self.shape[split : split + 2])
            divided = unflatten(position, [whole.shape[axis] for axis in self.axes])
            by_axis = dict(zip((*self.leading, *self.axes), at[:split] + divided, strict=True))
            inside = TRUE if self.total.is_multiple_of(self.length) else less(position, self.total)
            element = read(whole, (*(by_axis[axis] for axis in sorted(by_axis)), *at[split + 2 :]), all_of(inside))
            of_chunk = (*at[: split + 1], ZERO, *at[split + 2 :])
            result = function(widened(element), *(read(each, of_chunk) for each in statistics))
            return select(inside, result, identity_of(combiner, result.dtype))

        dtype = function(widened(placeholder(whole.dtype)), *(placeholder(each.dtype) for each in statistics)).dtype
        return _in_one_stage(combiner, Elementwise(self.shape, dtype, term), [split + 1])

    def second_stage(self, combiner: str, partial: Tensor) -> Tensor:
        split = len(self.leading)
        later = [axis - self.axes[-1] + split + 1 for axis in self.later_axes]
        return _in_one_stage(combiner, partial, [split, split + 1, *later])

    def result(self, total: Tensor) -> Tensor:
        return reshaped(total, _with_ones(self.whole.shape, self.axes + self.later_axes))

    def counts(self, like: Tensor) -> Tensor:
        """How many elements each chunk has."""

        def count(_: Read, at: Indices) -> Value:
            return as_value(minimum(self.total - at[len(self.leading)] * self.length, self.length), like.dtype)

        return Elementwise(like.shape, like.dtype, count)


def _chunks_of(x: Tensor, axes: Sequence[int]) -> _Chunks | None:
    """None if one stage will do."""
    reduced = tuple(axis for axis in sorted(axes) if x.shape[axis] != 1)
    kept = [axis for axis, extent in enumerate(x.shape) if axis not in reduced and extent != 1]
    trailing = tuple(axis for axis in reduced if not kept or axis > kept[-1])
    length = size_of([x.shape[axis] for axis in reduced])
    if length.static is None and _fill_a_gpu([x.shape[axis] for axis in kept], length, trailing == reduced):
        return None
    run = size_of([x.shape[axis] for axis in trailing])
    if trailing == reduced or (trailing and (run.high > _COLUMN_CHUNK or (run * itemsize(x.dtype)).is_multiple_of(32))):
        return _Chunks(x, reduced, _row_chunk(x.shape[reduced[-1]], length), ()) if length.high > LONGEST_ROW else None
    # A row is a column, or short runs that would waste most of each sector. Whole lines of channels are read instead.
    if length.high <= (_LONGEST_COLUMN if not trailing else _SECTOR_BYTES):
        return None
    return _Chunks(x, reduced[: len(reduced) - len(trailing)], _COLUMN_CHUNK, trailing)


def _fill_a_gpu(kept: Sequence[Index], length: Index, is_contiguous: bool) -> bool:
    """Whether rows of a dynamic length are so many that sharing one among blocks would gain nothing.

    A sequence is usually far below its bound, and comes with many rows. An image may be large in a batch of one.
    """
    if is_contiguous and all(len(monomial) == 1 for monomial in length.terms):
        return size_of(kept).high >= _ROWS_THAT_FILL_A_GPU
    certain = math.prod(extent.static or 1 for extent in kept)
    return certain >= _ROWS_THAT_FILL_A_GPU * (1 if is_contiguous else _COLUMNS_OF_A_BLOCK)


def _row_chunk(innermost: Index, length: Index) -> int:
    """The innermost axis, if it will do: then the first stage can join a kernel that has those rows, such as a norm."""
    is_worth_a_warp = innermost.static is not None and _SHORTEST_CHUNK <= innermost.constant <= LONGEST_ROW
    return innermost.constant if is_worth_a_warp and length.low <= innermost.constant * LONGEST_ROW else _ROW_CHUNK


def _wide(x: Tensor) -> Tensor:
    return mapped(widened(placeholder(x.dtype)).dtype, widened, x)


def over_axes(combiner: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The reduced axes are kept as 1. Half precision gives float32, here and below."""
    if chunks := _chunks_of(x, axes):
        return chunks.result(chunks.second_stage(combiner, chunks.first_stage(combiner, lambda element: element)))
    return _in_one_stage(combiner, _wide(x), axes)


def _averaged(total: Tensor, count: Index) -> Tensor:
    return mapped(total.dtype, lambda each: each / as_value(count, each.dtype), total)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _averaged(over_axes("add", x, axes), size_of([x.shape[axis] for axis in axes]))


def _squared_distance(x: Value, centre: Value) -> Value:
    return (widened(x) - centre) * (widened(x) - centre)


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Mean and variance. Squares are taken about a mean, so that nothing cancels."""
    count = size_of([x.shape[axis] for axis in axes])
    if not (chunks := _chunks_of(x, axes)):
        centre = mean(x, axes)
        return centre, _averaged(_in_one_stage("add", mapped(centre.dtype, _squared_distance, x, centre), axes), count)
    sums = chunks.first_stage("add", lambda element: element)
    counts, dtype = chunks.counts(sums), sums.dtype
    squares = chunks.first_stage("add", lambda each, total, n: _squared_distance(each, total / n), sums, counts)
    centre = _averaged(chunks.second_stage("add", sums), count)
    operands = squares, sums, counts, centre
    recentred = mapped(dtype, lambda own, total, n, of_all: own + n * _squared_distance(total / n, of_all), *operands)
    return chunks.result(centre), chunks.result(_averaged(chunks.second_stage("add", recentred), count))


def _exp_below(x: Value, peak: Value) -> Value:
    return apply("exp", widened(x) - peak)


def softmax_statistics(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The maximum, and the sum of exp(x − maximum)."""
    if not (chunks := _chunks_of(x, axes)):
        peak = over_axes("maximum", x, axes)
        return peak, _in_one_stage("add", mapped(peak.dtype, _exp_below, x, peak), axes)

    def within_chunk(element: Value, peak: Value) -> Value:
        """A chunk that is all −inf adds nothing, where subtracting its maximum would give NaN."""
        return _exp_below(element, select(apply("equal", peak, float("-inf")), constant(0, peak.dtype), peak))

    peaks = chunks.first_stage("maximum", lambda element: element)
    sums = chunks.first_stage("add", within_chunk, peaks)
    peak = chunks.second_stage("maximum", peaks)
    rescaled = mapped(peak.dtype, lambda total, own, of_all: total * _exp_below(own, of_all), sums, peaks, peak)
    return chunks.result(peak), chunks.result(chunks.second_stage("add", rescaled))
