"""Copying an operand from global to shared memory, one K tile after another, with no division on the way."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

from tcsched._base.sizes import known_factor
from tcsched._kernels.hardware import WORD_BYTES
from tcsched._kernels.templates.gemm.copies import CopyKind, CopyPlan
from tcsched._kernels.templates.tirx.builder import KernelBuilder, all_of, intrinsic, minimum, select, total, typed
from tcsched._kernels.templates.tirx.iterators import GemmIndex, Offset, TensorIterator, is_before_edge, is_within
from tcsched._kernels.templates.tirx.ptx import cp_async, memory
from tcsched._kernels.templates.tirx.ptx.packing import join_words
from tcsched._kernels.templates.tirx.shared_tiles import SwizzledTile
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES, Access, Role
from tcsched._workloads.gemm.views import GemmView

K = Role.REDUCTION


class _KIterator:
    """An offset that steps along K, adding sub-axis by sub-axis with carries."""

    def __init__(self, iterator: TensorIterator, start: Offset, k: PrimExpr, block_k: int) -> None:
        self.kernel, self.iterator, self.block_k = iterator.kernel, iterator, block_k
        values = [self.kernel.let("k_sub_axis", value) for value in iterator.split(K, k)]
        self._inner_sub_axes = [self.kernel.variable("k_sub_axis", value) for value in values[1:]]
        at = start + iterator.of_sub_axes(K, values)
        self._address = self.kernel.variable(f"{iterator.access.tensor.name}_pointer", at.nbytes, "int64")
        stepping = [
            any(sub_axis.steps[slot] for sub_axis in iterator.access.sub_axes[K]) for slot in range(1, len(at.terms))
        ]
        self._coordinates = [
            self.kernel.variable("k_coordinate", value) if steps else self.kernel.let("k_coordinate", value)
            for value, steps in zip(at.coordinates, stepping, strict=True)
        ]
        self._changes = [True, *stepping]

    @property
    def offset(self) -> Offset:
        return Offset.of([self._address, *self._coordinates])

    def advance(self) -> None:
        sub_axes, increments = self.iterator.access.sub_axes[K], self.iterator.split(K, self.block_k)
        offset = self.offset + self.iterator.of_sub_axes(K, increments)
        carry: PrimExpr = 0
        for level in range(len(sub_axes) - 1, 0, -1):
            if not any(increments[level:]):  # a K tile is whole runs of this sub-axis
                continue
            extent, register = known_factor(sub_axes[level].extent), self._inner_sub_axes[level - 1]
            value = self.kernel.let("sub_axis", total([register, increments[level], carry]))
            wraps = self.kernel.let("wraps", value >= extent)
            self.kernel.assign(register, select(wraps, value - extent, value))
            carry = select(wraps, 1, 0)
            jump = self.iterator.moved(sub_axes[level - 1], 1) + self.iterator.moved(sub_axes[level], -extent)
            jumps = [select(wraps, by, 0) if by else 0 for by in jump.coordinates]
            offset += Offset.of([select(wraps, jump.nbytes, 0, "int64"), *jumps])
        registers, values = [self._address, *self._coordinates], [offset.nbytes, *offset.coordinates]
        for register, value in itertools.compress(zip(registers, values, strict=True), self._changes):
            self.kernel.assign(register, value)


class StageCopy(Protocol):
    """What a multistage pipeline asks of the copy of one part of its stages."""

    kind: CopyKind
    nbytes: int

    def requests(self, stage: PrimExpr, k_tile: PrimExpr) -> list[Callable[[], None]]: ...
    def clear_beyond_edge(self, stage: PrimExpr) -> None: ...
    def advance(self) -> None: ...
    def store_shared(self, stage: PrimExpr) -> None: ...


class OperandCopy:
    """One thread's part in the copy. For each K tile: run `requests`, then `advance`, then `store_shared`.

    What lies outside the tensor or past the reduction's end arrives as zeros. `order` says which row or column of
    the tile each line of shared memory holds; it may only permute the bits of its argument.
    """

    def __init__(
        self,
        kernel: KernelBuilder,
        view: GemmView,
        operand: tuple[Access, Role],
        plan: CopyPlan,
        tile: Tile,
        thread: PrimExpr,
        order: Callable[[PrimExpr], PrimExpr] = lambda line: line,
        chunk_bytes: int = VECTOR_BYTES,
    ) -> None:
        self.kernel, self.view, self.plan, self.order = kernel, view, plan, order
        self.access, self.role = operand
        self.kind = plan.kind
        self._extent, self._block_k = self._own_and_k(*plan.tile)
        self._covered = self._extent * (tile.cluster if self.role == Role.ROW else 1)
        line_bytes = (self._block_k if self.kind.k_major else self._extent) * self.access.itemsize
        self.shared_tile = SwizzledTile(line_bytes, chunk_bytes)
        self.nbytes = self._extent * self._block_k * self.access.itemsize
        self._works = True if plan.working_threads == plan.threads else thread < plan.working_threads

        own, k = (kernel.let("in_tile", index) for index in self._own_and_k(*self._first_patch(thread)))
        self._first = own, k
        self._shared_offset = kernel.let("copy_offset", self.shared_tile.offset(*self._line_and_byte(own, k)))
        self._own = GemmIndex(kernel.let("own_index", tile.start(self.role) + self._ordered(own)))
        self._iterator = TensorIterator(kernel, self.access, tile.batch)
        # Whether a patch lies at a constant distance from the thread's first. A gate's runs are powers of two.
        self._has_fixed_steps = len(self.access.sub_axes[self.role]) <= 1 or bool(view.run)
        self._start_reduction(tile, k)
        for patch in self._patches():
            for across, along in self._vectors(patch):
                self._own_part(self._own_and_k(across, along)[0])  # named here, outside the main loop
        self._k_tile: PrimExpr = 0
        self._is_edge_cleared = False
        self._loaded: dict[tuple[int, int], list[PrimExpr]] = {}

    def requests(self, stage: PrimExpr, k_tile: PrimExpr) -> list[Callable[[], None]]:
        """The reads of the next K tile, whose number is `k_tile`. The caller may spread them among other work."""
        self._k_tile = k_tile
        if self.kind.is_async:
            return [functools.partial(self._copy_async, stage, *patch) for patch in self._patches()]
        return [functools.partial(self._load, *at) for patch in self._patches() for at in self._vectors(patch)]

    def clear_beyond_edge(self, stage: PrimExpr) -> None:
        """Call it for the one stage that no request has filled yet, if the block has no other tile.

        What lies beyond a run-time edge then stays zero, and later copies leave it alone. Their guard never changes,
        where a reason to zero-fill has to be combined with K's on each trip.
        """
        self._is_edge_cleared = self.kind.is_async and not isinstance(self.view.extent(self.role), int)
        zeros = [typed(0, "uint32")] * (self._vector_bytes // WORD_BYTES)
        for patch in self._patches() if self._is_edge_cleared else ():
            is_beyond = all_of(self._works, select(self._source(*patch)[1], 0, 1) == 1)
            address = self._shared_address(stage, *patch)
            memory.store(self.kernel, "shared", address, zeros, self._vector_bytes, is_beyond)

    def advance(self) -> None:
        for k_iterator in self._k_iterators.values():
            k_iterator.advance()

    def store_shared(self, stage: PrimExpr) -> None:
        """Store what passed through registers. Called as late as possible, it hides the loads' latency."""
        if self.kind.is_async:
            return
        for patch in self._patches():
            pieces = [word for at in self._vectors(patch) for word in self._loaded[at]]
            words = [self.kernel.let("word", word) for word in join_words(pieces, self._vector_bytes)]
            if self.kind.transposes:
                for index, word in enumerate(_transposed_bytes(words)):
                    address = self._shared_address(stage, patch[0], patch[1] + index)
                    memory.store(self.kernel, "shared", address, [word], WORD_BYTES, self._works)
            else:
                memory.store(
                    self.kernel, "shared", self._shared_address(stage, *patch), words, VECTOR_BYTES, self._works
                )

    def own_vectors(self) -> list[tuple[PrimExpr, PrimExpr, PrimExpr]]:
        """The place in the tile of each vector that this thread copies by cp.async, and whether it does."""
        own, k = self._first
        places = (self._own_and_k(*patch) for patch in self._patches())
        return [(total([own, down]), total([k, along]), self._works) for down, along in places]

    def own_addresses(self, stage: PrimExpr) -> dict[tuple[int, int], PrimExpr]:
        """Of those vectors, by their distance from the first in lines and along K."""
        return {self._own_and_k(*patch): self._shared_address(stage, *patch) for patch in self._patches()}

    @property
    def _vector_bytes(self) -> int:
        return self.kind.vector * self.access.itemsize

    def _own_and_k(self, across: PrimExpr, along: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        return (across, along) if self.kind.along == K else (along, across)

    def _line_and_byte(self, own: PrimExpr, k: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        line, element = (own, k) if self.kind.k_major else (k, own)
        return line, element * self.access.itemsize

    def _ordered(self, own: PrimExpr) -> PrimExpr:
        return self.order(own) if self.kind.along == K else own

    def _first_patch(self, thread: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        # Neighbouring threads read neighbouring vectors. A transposing copy first takes four lines, which lie in
        # different banks once they are transposed.
        near = min(WORD_BYTES, self.plan.grid[0]) if self.kind.transposes else 1
        along = thread // near % self.plan.grid[1]
        across = thread // (near * self.plan.grid[1]) * near + thread % near
        return across * self.plan.patch[0], along * self.plan.patch[1]

    def _patches(self) -> list[tuple[int, int]]:
        steps = (range(0, self.plan.tile[i], self.plan.patch[i] * self.plan.grid[i]) for i in range(2))
        return [(across, along) for across, along in itertools.product(*steps)]

    def _vectors(self, patch: tuple[int, int]) -> list[tuple[int, int]]:
        return [
            (patch[0] + across, patch[1] + along)
            for across in range(self.plan.patch[0])
            for along in range(0, self.plan.patch[1], self.kind.vector)
        ]

    def _start_reduction(self, tile: Tile, k: PrimExpr) -> None:
        iterator, sub_axes = self._iterator, self.access.sub_axes[K]
        start = iterator.start
        if self._has_fixed_steps:
            start += iterator.part(self.role, self._own)
        # While no K tile straddles a carry, the block's threads share their sub-axes, and one iterator does for all.
        self._one_k_iterator = len(sub_axes) <= 1 or known_factor(sub_axes[-1].extent) % self._block_k == 0
        if self._one_k_iterator:
            start += iterator.moved(sub_axes[-1], k) if sub_axes else iterator.of_sub_axes(K, [])
            self._k_iterators = {0: _KIterator(iterator, start, tile.k_start, self._block_k)}
        else:
            ks = sorted({self._own_and_k(*at)[1] for patch in self._patches() for at in self._vectors(patch)})
            self._k_iterators = {at: _KIterator(iterator, start, tile.k_start + k + at, self._block_k) for at in ks}
        self._ragged_k = known_factor(self.view.extent(K)) % self._block_k != 0
        self._k_room = self.kernel.let("k_room", tile.k_end - tile.k_start - (k if self._ragged_k else 0))

    def _own_part(self, own: int) -> Offset:
        if not self._has_fixed_steps:
            return self._iterator.part(self.role, self._own + self._ordered(own))
        return self._iterator.of_sub_axes(self.role, self._iterator.split(self.role, self._ordered(own)))

    def _source(self, across: int, along: int) -> tuple[Offset, PrimExpr, PrimExpr]:
        """Where a vector is, and whether it lies before the edge of the operand's own index, and before K's."""
        own, k = self._own_and_k(across, along)
        offset = self._k_iterators[0 if self._one_k_iterator else k].offset + self._own_part(own)
        if self._one_k_iterator and self.access.sub_axes[K]:
            offset += self._iterator.moved(self.access.sub_axes[K][-1], k)
        own_inside = is_before_edge(self.kernel, self.view, self.role, self._own + self._ordered(own), self._covered)
        k_inside = self._k_tile * self._block_k + (k if self._ragged_k else 0) < self._k_room
        return offset, own_inside, k_inside

    def _shared_address(self, stage: PrimExpr, across: int, along: int) -> PrimExpr:
        return self.shared_tile.moved(stage, self._shared_offset, *self._line_and_byte(*self._own_and_k(across, along)))

    def _copy_async(self, stage: PrimExpr, across: int, along: int) -> None:
        offset, own_inside, k_inside = self._source(across, along)
        inside = all_of(self._is_edge_cleared or own_inside, k_inside, self._iterator.inside(offset))
        copies = all_of(self._works, not self._is_edge_cleared or own_inside)
        to = self._shared_address(stage, across, along)
        copy = functools.partial(cp_async.copy, self.kernel, to, offset.nbytes, self._vector_bytes)
        if self.kind.zero_fills:
            copy(read_bytes=select(inside, self._bytes_before_mask(offset), 0), when=copies)
        else:
            copy(skip=select(inside, 0, 1) == 1, when=copies)

    def _bytes_before_mask(self, offset: Offset) -> PrimExpr:
        along = self.access.sub_axes[self.kind.along][-1]
        masks = zip(offset.coordinates, self.access.bounds, along.steps[1:], strict=True)
        room = [self.kernel.size(bound.limit) - at for at, bound, step in masks if bound.is_mask and step]
        return functools.reduce(minimum, room, self.kind.vector) * self.access.itemsize

    def _load(self, across: int, along: int) -> None:
        offset, *within_edges = self._source(across, along)
        masked = self.kind.vector > 1
        inside = all_of(self._works, *within_edges, self._iterator.inside(offset, ignoring_masks=masked))
        words = memory.load_global(self.kernel, offset.nbytes, self._vector_bytes, inside)
        for slot, bound in enumerate(self.access.bounds):
            if masked and bound.is_mask:
                words = self._masked(words, offset.coordinates[slot], slot)
        self._loaded[across, along] = words

    def _masked(self, words: list[PrimExpr], coordinate: PrimExpr, slot: int) -> list[PrimExpr]:
        step, size = known_factor(self.access.sub_axes[self.kind.along][-1].steps[slot + 1]), self.access.itemsize
        limit, ones = self.access.bounds[slot].limit, 2 ** (8 * size) - 1
        keep = [select(is_within(coordinate + i * step, limit), ones, 0, "uint32") for i in range(self.kind.vector)]
        masks = join_words([typed(mask, "uint32") for mask in keep], size)
        # The mask is named now, since the iterator will have moved on by the time that the word is stored.
        return [word & self.kernel.let("mask", mask) for word, mask in zip(words, masks, strict=True)]


def _transposed_bytes(words: Sequence[PrimExpr]) -> list[PrimExpr]:
    """Four words as a 4×4 matrix of bytes, transposed."""

    def permute(low: PrimExpr, high: PrimExpr, selector: int) -> PrimExpr:
        return intrinsic("uint32", "__byte_perm", low, high, selector)

    pairs = [(permute(words[0], words[1], pick), permute(words[2], words[3], pick)) for pick in (0x5140, 0x7362)]
    return [permute(first, second, pick) for first, second in pairs for pick in (0x5410, 0x7632)]
