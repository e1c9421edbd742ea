"""Tiles of Q, K and V, from global to shared memory by cp.async."""

import itertools
from collections.abc import Callable, Iterator

from tvm import tirx

from tcsched._kernels.templates.attention.block import BlockInfo
from tcsched._kernels.templates.flash.plan import CHUNK_BYTES, line_bytes
from tcsched._kernels.templates.tirx.builder import KernelBuilder, all_of, cast, total
from tcsched._kernels.templates.tirx.ptx import cp_async
from tcsched._kernels.templates.tirx.shared_tiles import PaddedTile
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.attention.operands import Operand
from tcsched._workloads.attention.workload import VECTOR

_PHASE = 8  # lanes whose 16-byte stores reach shared memory together


class _TileCopy:
    """Neighbouring lanes take neighbouring chunks of a line, and then the block's threads move down together."""

    def __init__(self, kernel: KernelBuilder, lines: int, width: int) -> None:
        self.kernel, self._lines, self._chunks, self._tile = (
            kernel,
            lines,
            width // VECTOR,
            PaddedTile(line_bytes(width)),
        )
        self._across = min(_PHASE, 1 << (self._chunks - 1).bit_length())
        # Short lines share a phase. Taken `across` lines apart, they fall in different banks.
        slot, sharing = kernel.thread // self._across, _PHASE // self._across
        line = slot // _PHASE * _PHASE + slot % sharing * self._across + slot % _PHASE // sharing
        self.line, self._chunk = kernel.let("line", line), kernel.let("chunk", kernel.thread % self._across)
        self.byte = self._chunk * CHUNK_BYTES
        self._offset = kernel.let("shared_offset", self._tile.offset(self.line, self.byte))
        self.downs = range(0, lines, kernel.threads // self._across)

    def request(self, tile: PrimExpr, down: int, source: PrimExpr, skip: PrimExpr = None) -> None:
        """The thread's chunks of one line. With `skip`, they are zeros, and `source` is not read."""
        for chunk in range(0, self._chunks, self._across):
            works = all_of(
                down + self.downs.step <= self._lines or self.line < self._lines - down,
                chunk + self._across <= self._chunks or self._chunk < self._chunks - chunk,
            )
            to = self._tile.moved(tile, self._offset, down, chunk * CHUNK_BYTES)
            cp_async.copy(self.kernel, to, total([source, chunk * CHUNK_BYTES]), CHUNK_BYTES, when=works, skip=skip)


def request_queries(block: BlockInfo, q: Operand, tile: PrimExpr) -> None:
    copy = _TileCopy(block.kernel, block.plan.block_m, q.width)
    for down in copy.downs:
        source = block.address(q, *block.source_of(copy.line + down)) + cast(copy.byte, "int64")
        copy.request(tile, down, block.kernel.let("q_source", source))


class KeyCopy:
    """One tile of K, or of V, after another. Past the block's last key it writes zeros, so the loop needs no branch.

    It writes them before the first live key too.
    """

    def __init__(self, block: BlockInfo, operand: Operand, key_of_line: Callable[[PrimExpr], PrimExpr]) -> None:
        self._block, self._plan, self._operand, self._key_of_line = block, block.plan, operand, key_of_line
        self._copy, self._key_bytes = _TileCopy(block.kernel, block.plan.block_n, operand.width), 2 * operand.strides[2]
        (self._source,) = block.kernel.registers(f"{operand.name}_source", 1, "int64")
        (self._keys_left,) = block.kernel.registers("keys_left", 1, "int32")

    def seek(self, tile: PrimExpr) -> None:
        """Make this tile the next."""
        block, kernel = self._block, self._block.kernel
        key = kernel.let("key", tile * self._plan.block_n + self._key_of_line(self._copy.line))
        kernel.assign(self._source, block.address(self._operand, block.kv_head, key) + cast(self._copy.byte, "int64"))
        kernel.assign(self._keys_left, block.keys.end_key - key)

    def requests(self, tile: PrimExpr) -> Iterator[None]:
        """The next tile, which is requested a line at a time as this is iterated."""
        kernel, keys = self._copy.kernel, self._plan.block_n
        for down in self._copy.downs:
            key = self._key_of_line(down)
            skip = self._keys_left <= (key if self._plan.has_ragged_keys else 0)
            if self._plan.workload.starts:
                skip = tirx.Or(skip, self._keys_left - key > self._block.keys.end_key - self._block.first_live)
            self._copy.request(tile, down, total([self._source, key * self._key_bytes]), skip)
            yield
        kernel.assign(self._source, total([self._source, keys * self._key_bytes]))
        kernel.assign(self._keys_left, self._keys_left - keys)


def request_next(*tiles: tuple[KeyCopy, PrimExpr]) -> None:
    """K and V take turns, so that one predicate serves a line of each."""
    for _ in itertools.zip_longest(*(copy.requests(tile) for copy, tile in tiles)):
        pass
