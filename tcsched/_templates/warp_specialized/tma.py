"""TMA's instructions. Each moves one box of a tensor map, and one thread issues it."""

from collections.abc import Mapping

from tcsched._templates.gemm.tma import TmaLayout
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, typed
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Role


class TmaTensor:
    """A tensor, in boxes of `lines` swizzled lines. A box is named by the GEMM's indices at its corner."""

    def __init__(self, kernel: KernelBuilder, layout: TmaLayout, line_bytes: int, lines: int) -> None:
        self.kernel, self._roles = kernel, layout.roles
        self._map = kernel.tensor_map(layout.tensor_map(line_bytes, lines))
        self.box_bytes = line_bytes * lines

    def prefetch_map(self) -> None:
        ptx.instruction(self.kernel, "prefetch.tensormap [{map}];", map=self._map)

    def prefetch(self, corner: Mapping[Role, PrimExpr]) -> None:
        self._copy("L2.global [{map}, {corner}];", corner, opcode="cp.async.bulk.prefetch")

    def load(self, corner: Mapping[Role, PrimExpr], to: PrimExpr, barrier: PrimExpr) -> None:
        text = "shared::cluster.global.mbarrier::complete_tx::bytes [{to}], [{map}, {corner}], [{barrier}];"
        self._copy(text, corner, to=to, barrier=barrier)

    def store(self, corner: Mapping[Role, PrimExpr], source: PrimExpr) -> None:
        self._copy("global.shared::cta.bulk_group [{map}, {corner}], [{source}];", corner, source=source)

    def _copy(
        self, text: str, corner: Mapping[Role, PrimExpr], opcode: str = "cp.async.bulk", **operands: PrimExpr
    ) -> None:
        coordinates = [typed(corner[role], "int32") for role in self._roles]
        text = f"{opcode}.tensor.{len(coordinates)}d.{text}"
        ptx.instruction(self.kernel, text, map=self._map, corner=coordinates, **operands)
