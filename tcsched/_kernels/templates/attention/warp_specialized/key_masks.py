"""A mask that is the same for all of a block's rows. A warp loads it once, and so holds it in few registers."""

from collections.abc import Sequence

from tcsched._base.dtypes import itemsize
from tcsched._cuda.gpus import WARP
from tcsched._kernels.templates.attention.masks import Masks, TileMask, mask_values
from tcsched._kernels.templates.tirx.builder import cast, total, typed, unsigned
from tcsched._kernels.templates.tirx.ptx import memory, reductions, threads
from tcsched._tvm.aliases import PrimExpr


class KeyMasks(Masks):
    """Each lane loads one key of every 32, whatever the alignment. Votes or shuffles then hand each lane its own."""

    def load(self, first_key: PrimExpr, *, at_edge: bool, vector: int) -> TileMask:
        kernel, count = self.kernel, self.plan.block_n
        key = kernel.let("loaded_key", first_key + kernel.thread % WARP)
        keys_left = kernel.let("keys_left", kernel.size(self.workload.size("seq_kv")) - key)
        inside = {
            ahead: (not at_edge and ahead + WARP <= count) or keys_left > ahead for ahead in range(0, count, WARP)
        }
        words = {}
        for (tensor, name), row in self._addresses.items():
            size = itemsize(tensor.dtype)
            start = kernel.let("mask_start", row + cast(key, "int64") * size)
            words[tensor, name] = [
                memory.load_global(kernel, total([start, ahead * size]), size, inside[ahead]) for ahead in inside
            ]
        return TileMask(kernel.let("first_key", first_key + self._thread_key), at_edge, 1, words)

    def _values(self, dtype: str, vectors: Sequence[Sequence[PrimExpr]], length: int) -> list[PrimExpr]:
        kernel, places = self.kernel, [divmod(key, WARP) for key in self._keys]
        loaded = [value for words in vectors for value in mask_values(kernel, dtype, words, length)]
        if dtype != "bool":
            return [threads.shuffle(kernel, loaded[index], self._thread_key + lane) for index, lane in places]
        bits = [kernel.let("bits", reductions.ballot(kernel, one) >> unsigned(self._thread_key)) for one in loaded]
        return [(bits[index] & typed(1 << lane, "uint32")) != typed(0, "uint32") for index, lane in places]
