"""Tiles of Q, K and V, from global to shared memory by cp.async."""

from collections.abc import Callable

from tcsched._templates.flash.plan import CHUNK_BYTES, line_bytes
from tcsched._templates.flash.rows import BlockRows
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, all_of, cast, total
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.attention.operands import Operand
from tcsched._workloads.attention.workload import VECTOR

_PHASE = 8  # lanes whose 16-byte stores reach shared memory together


class _TileCopy:
    """Neighbouring lanes take neighbouring chunks of a line, and then the block's threads move down together."""

    def __init__(self, kernel: KernelBuilder, lines: int, width: int) -> None:
        self.kernel, self._lines, self._chunks, self._pitch = kernel, lines, width // VECTOR, line_bytes(width)
        self._across = min(_PHASE, 1 << (self._chunks - 1).bit_length())
        # Short lines share a phase. Taken `across` lines apart, they fall in different banks.
        slot, sharing = kernel.thread // self._across, _PHASE // self._across
        line = slot // _PHASE * _PHASE + slot % sharing * self._across + slot % _PHASE // sharing
        self.line, self._chunk = kernel.let("line", line), kernel.let("chunk", kernel.thread % self._across)
        self.byte = self._chunk * CHUNK_BYTES
        self._offset = kernel.let("shared_offset", self.line * self._pitch + self.byte)
        self.downs = range(0, lines, kernel.threads // self._across)

    def request(self, tile: PrimExpr, down: int, source: PrimExpr, skip: PrimExpr = False) -> None:
        """The thread's chunks of one line. With `skip`, they are zeros, and `source` is not read."""
        for chunk in range(0, self._chunks, self._across):
            works = all_of(
                down + self.downs.step <= self._lines or self.line < self._lines - down,
                chunk + self._across <= self._chunks or self._chunk < self._chunks - chunk,
            )
            predicates = {} if works is True else {"works": works}
            text = "@{works} " * len(predicates) + "cp.async.cg.shared.global.L2::128B [{to}], [{source}], 16"
            if skip is not False:
                text, predicates = text + ", {skip}", {**predicates, "skip": skip}
            to = total([tile, self._offset, down * self._pitch + chunk * CHUNK_BYTES])
            ptx.instruction(self.kernel, text + ";", to=to, source=total([source, chunk * CHUNK_BYTES]), **predicates)


def request_queries(rows: BlockRows, q: Operand, tile: PrimExpr) -> None:
    copy = _TileCopy(rows.kernel, rows.plan.block_m, q.width)
    for down in copy.downs:
        source = rows.address(q, *rows.source_of(copy.line + down)) + cast(copy.byte, "int64")
        copy.request(tile, down, rows.kernel.let("q_source", source))


class KeyCopy:
    """One tile of K, or of V, after another. Past the block's last key it writes zeros, so the loop needs no branch."""

    def __init__(self, rows: BlockRows, operand: Operand, key_of_line: Callable[[PrimExpr], PrimExpr]) -> None:
        kernel, self._plan, self._key_of_line = rows.kernel, rows.plan, key_of_line
        self._copy, self._key_bytes = _TileCopy(kernel, rows.plan.block_n, operand.width), 2 * operand.strides[2]
        key = kernel.let("key", rows.first_tile * rows.plan.block_n + key_of_line(self._copy.line))
        source = rows.address(operand, rows.kv_head, key) + cast(self._copy.byte, "int64")
        self._source = kernel.variable(f"{operand.name}_source", source, "int64")
        self._keys_left = kernel.variable("keys_left", rows.end_key - key)

    def request_next(self, tile: PrimExpr) -> None:
        kernel, keys = self._copy.kernel, self._plan.block_n
        for down in self._copy.downs:
            key = self._key_of_line(down)
            skip = self._keys_left <= (key if self._plan.has_ragged_keys else 0)
            self._copy.request(tile, down, total([self._source, key * self._key_bytes]), skip)
        kernel.assign(self._source, total([self._source, keys * self._key_bytes]))
        kernel.assign(self._keys_left, self._keys_left - keys)
