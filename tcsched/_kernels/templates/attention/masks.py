"""What happens to the scores before the softmax: the soft cap, the mask, the diagonal, the window and the last key."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import product
from tcsched._kernels.templates.attention.block import BlockInfo
from tcsched._kernels.templates.tirx.builder import KernelBuilder, all_of, cast, select, total, typed
from tcsched._kernels.templates.tirx.ptx import floats, memory
from tcsched._kernels.templates.tirx.ptx.packing import unpack
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.attention.workload import SMALL_SOFT_CAP, Attention
from tcsched._workloads.records import TensorSpec


@dataclass(frozen=True, eq=False)
class TileMask:
    """A thread's loads of the mask for one tile of keys. Nothing waits for them until the mask is applied."""

    first_key: PrimExpr  # the thread's own
    at_edge: bool
    vector: int
    words: Mapping[tuple[TensorSpec, int], list[list[PrimExpr]]]  # of each vector, by tensor and row


class Masks:
    """For a thread that holds the scores of some `rows` of the block, each under a name of the template's choice.

    In each of them, its i-th score is that of the key `thread_key + keys[i]` of the tile.
    """

    def __init__(
        self, block: BlockInfo, rows: Mapping[int, PrimExpr], thread_key: PrimExpr, keys: Sequence[int]
    ) -> None:
        self.kernel, self.plan, self.workload = block.kernel, block.plan, block.plan.workload
        self._thread_key, self._keys = self.kernel.let("thread_key", thread_key), keys
        self._visible = {name: block.visible_keys(row) for name, row in rows.items()}
        self._mask_row = {name: name if self.plan.has_mask_rows else min(rows) for name in rows}
        self._addresses = {
            (tensor, name): mask_row_address(block, tensor, rows[name])
            for tensor in self.workload.masks
            for name in dict.fromkeys(self._mask_row.values())
        }

    def load(self, first_key: PrimExpr, *, at_edge: bool, vector: int) -> TileMask:
        """For the tile that starts at `first_key`.

        The mask of `vector` keys is loaded at once. Those must be neighbours, and aligned in every row of the mask.
        """
        first_key = self.kernel.let("first_key", first_key + self._thread_key)
        vector = vector if "k" in self.workload.mask_axes else 1
        words = {
            (tensor, name): self._load(itemsize(tensor.dtype), address, first_key, at_edge, vector)
            for (tensor, name), address in self._addresses.items()
        }
        return TileMask(first_key, at_edge, vector, words)

    def apply(self, scores: Mapping[int, Sequence[PrimExpr]], tile: TileMask) -> None:
        """To the registers of each row."""
        kernel, workload, barred = self.kernel, self.workload, floats.constant(-math.inf)
        first_key, at_edge = tile.first_key, tile.at_edge
        loaded = {
            (tensor.name, name): self._values(tensor.dtype, vectors, tile.vector)
            for (tensor, name), vectors in tile.words.items()
        }
        scale = floats.constant(self.plan.softmax_scale)
        for name, row in scores.items():
            first, end = (kernel.let("bound", bound - first_key) if at_edge else bound for bound in self._visible[name])
            for index, (score, key) in enumerate(zip(row, self._keys, strict=True)):
                value = _tanh_of_score(kernel, workload, score) if workload.soft_cap else score
                mask = loaded["mask", self._mask_row[name]][index] if loaded else None
                if workload.adds_mask:
                    value = floats.fma(value, scale, mask)
                elif self.plan.scales_scores_first:
                    value = floats.multiply(value, scale)
                if workload.masked_fill:
                    value = select(loaded["filled", self._mask_row[name]][index], mask, value, "float32")
                if workload.mask == "bool":
                    value = select(mask, value, barred, "float32")
                if at_edge:
                    value = select(
                        all_of(end > key, not self.plan.has_first_keys or first <= key), value, barred, "float32"
                    )
                if value is not score:
                    kernel.assign(score, value)

    def _values(self, dtype: str, vectors: Sequence[Sequence[PrimExpr]], length: int) -> list[PrimExpr]:
        """For each of the thread's keys. A mask without that axis has one value for them all."""
        values = [value for words in vectors for value in mask_values(self.kernel, dtype, words, length)]
        return values * (len(self._keys) // len(values))

    def _load(self, size: int, row: PrimExpr, first_key: PrimExpr, at_edge: bool, vector: int) -> list[list[PrimExpr]]:
        kernel = self.kernel
        if "k" not in self.workload.mask_axes:
            return [memory.load_global(kernel, row, size, True)]
        start = kernel.let("mask_start", row + cast(first_key, "int64") * size)
        keys_left = kernel.let("keys_left", kernel.size(self.workload.size("seq_kv")) - first_key)
        return [
            memory.load_global(kernel, total([start, key * size]), vector * size, not at_edge or keys_left > key)
            for key in self._keys[::vector]
        ]


def mask_row_address(block: BlockInfo, tensor: TensorSpec, row: PrimExpr) -> PrimExpr:
    shape = tensor.shape
    strides = tuple(0 if shape[axis] == 1 else product(shape[axis + 1 :]) for axis in range(3))
    offset = block.offset(strides, *block.source_of(row))
    return block.kernel.let("mask_row", block.kernel.address_of(tensor.name) + offset * itemsize(tensor.dtype))


def load_mask(kernel: KernelBuilder, dtype: str, address: PrimExpr, count: int, inside: PrimExpr) -> list[PrimExpr]:
    """For each of `count` neighbouring keys: a predicate, or a float32. Unless `inside`, they are false or zero."""
    return mask_values(kernel, dtype, memory.load_global(kernel, address, count * itemsize(dtype), inside), count)


def mask_values(kernel: KernelBuilder, dtype: str, words: Sequence[PrimExpr], count: int) -> list[PrimExpr]:
    if dtype == "bool":
        return [(words[i // 4] & typed(0xFF << i % 4 * 8, "uint32")) != typed(0, "uint32") for i in range(count)]
    if dtype == "float16":
        return floats.from_halves(kernel, words, count)
    return unpack(words, "float32", count)


def _tanh_of_score(kernel: KernelBuilder, workload: Attention, score: PrimExpr) -> PrimExpr:
    """tanh(scale × score / cap). The hardware's own tanh is good to 2⁻¹¹, which a cap of 50 would make 2% of a weight.

    1 − 2 / (e²ˣ + 1) takes five instructions, and is off by at most 2⁻²¹. Only a large cap needs a relative error.
    """
    factor = workload.score_scale / workload.soft_cap
    if workload.soft_cap > SMALL_SOFT_CAP:
        return floats.tanh(floats.multiply(score, floats.constant(factor)))
    power = floats.approximate(kernel, "ex2", floats.multiply(score, floats.constant(2 * factor / math.log(2))))
    reciprocal = floats.approximate(kernel, "rcp", floats.add(power, floats.constant(1)))
    return floats.fma(reciprocal, floats.constant(-2), floats.constant(1))
