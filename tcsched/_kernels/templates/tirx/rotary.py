"""A projection's rotary embedding and its write to the caches, in place on the output that the GEMM has stored.

The GEMM and its weights are therefore those of any dense, and a head's columns may come from several blocks.
"""

import contextlib
import functools
from collections.abc import Sequence

from tcsched._base.sizes import Size, ceil_div
from tcsched._cuda.gpus import WARP
from tcsched._kernels.templates.gemm.problem import Problem
from tcsched._kernels.templates.gemm.rotary import FEW_ROWS, heads_with_work, lanes_of_head
from tcsched._kernels.templates.tirx.builder import (
    KernelBuilder,
    all_of,
    cast,
    divide,
    intrinsic,
    minimum,
    select,
    unsigned,
)
from tcsched._kernels.templates.tirx.last_block import ThreadGroup, when_last
from tcsched._kernels.templates.tirx.ptx import floats, memory, threads
from tcsched._kernels.templates.tirx.ptx.packing import pack, unpack
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._runtime.program import Launch
from tcsched._tvm.aliases import PrimExpr, PrimFunc
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.rotary import CACHES, HALVES, HEADS_FIRST, Rotary

_THREADS = 128
_HALF_BYTES, _FLOAT_BYTES, _SLOT_BYTES = 2, 4, 8
_FLOATS_IN_LOAD = 4


def rotate_if_last(kernel: KernelBuilder, problem: Problem, tile: Tile, group: ThreadGroup) -> None:
    """The thread group calls it once it has stored the output's `tile`. It writes no code unless the problem asks."""
    if (plan := problem.rotary) is None:
        return
    rows = kernel.size(problem.view.extent(Role.ROW))
    rotary, block_m, block_n = plan.rotary, plan.config["block_m"], plan.config["block_n"]
    in_row = kernel.let("head_group", divide(tile.column, plan.tiles * block_n)[0])
    first_head, lanes = kernel.let("first_head", in_row * plan.heads), lanes_of_head(rotary)
    with contextlib.ExitStack() as scopes:
        scopes.enter_context(kernel.when(all_of(rows <= FEW_ROWS, first_head < heads_with_work(rotary))))
        if plan.tiles == 1:
            threads.sync_named(kernel, group.barrier, group.count)
        else:
            counter = plan.first_counter + divide(tile.row, block_m)[0] * plan.groups_in_row + in_row
            all_tiles = ceil_div(rotary.all_heads * rotary.head_dim, block_n)
            tiles = plan.tiles if all_tiles % plan.tiles == 0 else minimum(all_tiles - in_row * plan.tiles, plan.tiles)
            scopes.enter_context(when_last(kernel, group, counter, kernel.let("tiles", tiles)))
        heads, at_once = kernel.let("heads", minimum(rows - tile.row, block_m) * plan.heads), group.count // lanes
        with kernel.loop("trip", kernel.let("trips", divide(heads + (at_once - 1), at_once)[0])) as trip:
            index = kernel.let("index", trip * at_once + divide(group.thread, lanes)[0])
            down, across = divide(index, plan.heads)
            head = kernel.let("head", first_head + across)
            wanted = all_of(index < heads, head < heads_with_work(rotary))
            _Head(kernel, rotary, kernel.let("row", tile.row + down), head, wanted).rotate_and_store(plan.slots)


def rotary_kernel(workload: Matmul, name: str) -> tuple[PrimFunc, Launch]:
    """A thread for each vector of each head."""
    assert workload.rotary
    kernel, rotary, rows = KernelBuilder(name, _THREADS, workload.tuned_keys), workload.rotary, workload.size("m")
    heads, in_block = rows * heads_with_work(rotary), _THREADS // lanes_of_head(rotary)
    index = kernel.let("index", kernel.block * in_block + divide(kernel.thread, lanes_of_head(rotary))[0])
    row, head = (kernel.let("index", each) for each in divide(index, heads_with_work(rotary)))
    _Head(kernel, rotary, row, head, row < kernel.size(rows)).rotate_and_store(workload.cache_slots)
    return kernel.finish([(heads, in_block)], shared_bytes=0)


class _Head:
    """One lane's vector of one head of one row. Every lane of the warp runs its code, since it has shuffles."""

    def __init__(self, kernel: KernelBuilder, rotary: Rotary, row: PrimExpr, head: PrimExpr, wanted: PrimExpr) -> None:
        self.kernel, self.rotary, self.row, self.head = kernel, rotary, cast(row, "int64"), head
        self.column = kernel.let("column", kernel.thread % lanes_of_head(rotary) * rotary.vector)
        self.exists = kernel.let("exists", all_of(wanted, self.column < rotary.head_dim))
        self.is_query_or_key = kernel.let("is_query_or_key", all_of(self.exists, head < rotary.rotated_heads))
        self.rotates = kernel.let("rotates", all_of(self.is_query_or_key, self.column < rotary.rotary_dim))

    def rotate_and_store(self, slots: Size) -> None:
        """All loads come first, so that they are in flight together."""
        kernel, rotary, nbytes = self.kernel, self.rotary, self.rotary.vector * _HALF_BYTES
        start = (self.row * rotary.all_heads + cast(self.head, "int64")) * rotary.head_dim
        address = kernel.let("address", self._address("out", start, _HALF_BYTES))
        words = memory.load_from_l2(kernel, address, nbytes, self.exists)
        cos, sin = (self._load_floats(name, self.row * rotary.rotary_dim, self.rotates) for name in ("cos", "sin"))
        slot = self._load_slot(slots) if rotary.cache else None
        if rotary.head_norm is None:
            values = floats.from_halves(kernel, words, rotary.vector)
        else:
            start = select(self.head < rotary.heads, 0, rotary.head_dim, "int64")
            weights = self._load_floats("head_norm_weight", start, self.is_query_or_key)
            values = self._normalized(floats.from_halves(kernel, words, rotary.vector), weights, rotary.head_norm)
        words = pack(kernel, [value.astype("float16") for value in self._rotated(values, cos, sin)], "float16")
        memory.store(kernel, "global", address, words, nbytes, self.is_query_or_key)
        if slot is not None:
            self._store_in_cache(slot, words, nbytes)

    def _normalized(self, values: Sequence[PrimExpr], weights: Sequence[PrimExpr], epsilon: float) -> list[PrimExpr]:
        kernel = self.kernel
        squares = functools.reduce(lambda total, value: floats.fma(value, value, total), values, floats.constant(0))
        for bit in range(lanes_of_head(self.rotary).bit_length() - 1):
            squares = kernel.let("squares", squares)
            squares = floats.add(squares, threads.shuffle(kernel, squares, 1 << bit, "bfly"))
        variance = floats.fma(squares, floats.constant(1 / self.rotary.head_dim), floats.constant(epsilon))
        scale = kernel.let("scale", intrinsic("float32", "rsqrtf", variance))
        scaled = (floats.multiply(floats.multiply(x, scale), w) for x, w in zip(values, weights, strict=True))
        return self._where("normalized", self.is_query_or_key, list(scaled), values)

    def _rotated(self, values: Sequence[PrimExpr], cos: Sequence[PrimExpr], sin: Sequence[PrimExpr]) -> list[PrimExpr]:
        kernel, rotary = self.kernel, self.rotary
        if rotary.pairs == HALVES:
            is_first, distance = self.column < rotary.rotary_dim // 2, rotary.rotary_dim // 2 // rotary.vector
            lane = kernel.let("partner", (kernel.thread + select(is_first, distance, WARP - distance)) % WARP)
            partners = [threads.shuffle(kernel, value, lane) for value in values]
            signs = [kernel.let("sign", select(is_first, -1.0, 1.0, "float32"))] * len(values)
        else:
            partners = [values[index ^ 1] for index in range(len(values))]
            signs = [floats.constant(sign) for sign in rotary.signs[: len(values)]]
        rotated = [
            floats.fma(own, cosine, floats.multiply(partner, floats.multiply(sign, sine)))
            for own, cosine, partner, sign, sine in zip(values, cos, partners, signs, sin, strict=True)
        ]
        return self._where("rotated", self.rotates, rotated, values)

    def _store_in_cache(self, slot: PrimExpr, words: Sequence[PrimExpr], nbytes: int) -> None:
        kernel, rotary = self.kernel, self.rotary
        is_key = self.head < rotary.rotated_heads
        head = cast(self.head - select(is_key, rotary.heads, rotary.rotated_heads), "int64")
        if rotary.cache_layout == HEADS_FIRST:
            sequence, position = (cast(each, "int64") for each in divide(slot, rotary.cache[1]))
            line = (sequence * rotary.heads_kv + head) * rotary.cache[1] + position
        else:
            line = cast(slot, "int64") * rotary.heads_kv + head
        start = kernel.let("start", line * rotary.head_dim)
        of_key, of_value = (self._address(name, start, _HALF_BYTES) for name in CACHES)
        address = select(is_key, of_key, of_value, "int64")
        memory.store(
            kernel, "global", address, words, nbytes, all_of(self.exists, self.head >= rotary.heads, slot >= 0)
        )

    def _load_slot(self, slots: Size) -> PrimExpr:
        """As an int32, which is -1 if the slot is outside the cache."""
        address = self.kernel.address_of("slots") + self.row * _SLOT_BYTES
        low, high = memory.load_global(self.kernel, address, _SLOT_BYTES, self.exists)
        is_inside = all_of(high == 0, low < unsigned(self.kernel.size_from_host("slot_count", slots)))
        return self.kernel.let("slot", select(is_inside, low, -1))

    def _load_floats(self, tensor: str, start: PrimExpr, inside: PrimExpr) -> list[PrimExpr]:
        count, values = min(self.rotary.vector, _FLOATS_IN_LOAD), []
        for first in range(0, self.rotary.vector, count):
            address = self._address(tensor, start, _FLOAT_BYTES) + first * _FLOAT_BYTES
            values += unpack(memory.load_global(self.kernel, address, count * _FLOAT_BYTES, inside), "float32", count)
        return values

    def _address(self, tensor: str, start: PrimExpr, itemsize: int) -> PrimExpr:
        """Of this lane's vector, in a head that starts at the element `start`."""
        return self.kernel.address_of(tensor) + (start + cast(self.column, "int64")) * itemsize

    def _where(
        self, name: str, condition: PrimExpr, if_true: Sequence[PrimExpr], if_false: Sequence[PrimExpr]
    ) -> list[PrimExpr]:
        pairs = zip(if_true, if_false, strict=True)
        return [self.kernel.let(name, select(condition, one, other, "float32")) for one, other in pairs]
