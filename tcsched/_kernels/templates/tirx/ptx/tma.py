"""TMA's instructions. Each moves one box of a tensor map, and one thread issues it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tcsched._base.dtypes import itemsize
from tcsched._kernels.templates.tirx.builder import KernelBuilder, typed
from tcsched._kernels.templates.tirx.ptx.inline import instruction
from tcsched._runtime.program import TensorMap
from tcsched._tvm.aliases import PrimExpr

Corner = Mapping[Any, PrimExpr]  # a box's first index along each axis


class TmaTensor:
    """A tensor in global memory. `axes` are the caller's names for the map's dimensions, innermost first."""

    def __init__(self, kernel: KernelBuilder, tensor_map: TensorMap, axes: Sequence[Any]) -> None:
        self.kernel, self._axes, self._map = kernel, axes, kernel.tensor_map(tensor_map)
        self.box_bytes = math.prod(tensor_map.box) * itemsize(tensor_map.dtype)

    def prefetch_map(self) -> None:
        instruction(self.kernel, "prefetch.tensormap [{map}];", map=self._map)

    def prefetch(self, corner: Corner) -> None:
        self._copy("L2.global [{map}, {corner}];", corner, opcode="cp.async.bulk.prefetch")

    def load(self, corner: Corner, to: PrimExpr, barrier: PrimExpr) -> None:
        text = "shared::cluster.global.mbarrier::complete_tx::bytes [{to}], [{map}, {corner}], [{barrier}];"
        self._copy(text, corner, to=to, barrier=barrier)

    def multicast(self, corner: Corner, to: PrimExpr, barrier: PrimExpr, blocks: int) -> None:
        """As `load`, into each of a cluster's blocks. The box and the barrier have the same place in all of them."""
        text = "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        text += "[{to}], [{map}, {corner}], [{barrier}], {mask};"
        self._copy(text, corner, to=to, barrier=barrier, mask=typed(2**blocks - 1, "uint16"))

    def load_for_pair(self, corner: Corner, to: PrimExpr, barrier: PrimExpr) -> None:
        """As `load`, but the barrier may be in the other block of a pair."""
        text = (
            "cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes [{to}], [{map}, {corner}], [{barrier}];"
        )
        self._copy(text, corner, to=to, barrier=barrier)

    def store(self, corner: Corner, source: PrimExpr) -> None:
        self._copy("global.shared::cta.bulk_group [{map}, {corner}], [{source}];", corner, source=source)

    def coordinates(self, corner: Corner) -> Corner:
        """The corner along the map's own axes, for a subclass whose callers name it by others."""
        return corner

    def _copy(self, text: str, corner: Corner, opcode: str = "cp.async.bulk", **operands: PrimExpr) -> None:
        corner = self.coordinates(corner)
        coordinates = [typed(corner[axis], "int32") for axis in self._axes]
        text = f"{opcode}.tensor.{len(coordinates)}d.{text}"
        instruction(self.kernel, text, map=self._map, corner=coordinates, **operands)


def commit_stores(kernel: KernelBuilder) -> None:
    instruction(kernel, "cp.async.bulk.commit_group;")


def wait_until_read(kernel: KernelBuilder, still_reading: int) -> None:
    """Wait until the stores have read their shared memory. They need not have reached global memory by then."""
    instruction(kernel, f"cp.async.bulk.wait_group.read {still_reading};")


def wait_until_written(kernel: KernelBuilder) -> None:
    """Wait until all of this thread's stores have reached global memory, where ordinary loads see them."""
    instruction(kernel, "cp.async.bulk.wait_group 0;")
