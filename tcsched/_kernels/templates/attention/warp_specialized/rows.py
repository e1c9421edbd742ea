"""What a consumer's lane keeps of its rows while it works on one tile of queries."""

from typing import Generic, TypeVar

from tcsched._kernels.hardware import MMA_M, MMA_N
from tcsched._kernels.templates.attention.block import BlockInfo
from tcsched._kernels.templates.attention.masks import Masks, TileMask
from tcsched._kernels.templates.attention.output import write_row
from tcsched._kernels.templates.attention.rows import WarpRows, by_row
from tcsched._kernels.templates.attention.softmax import RowSoftmax
from tcsched._kernels.templates.attention.warp_specialized.key_masks import KeyMasks
from tcsched._kernels.templates.attention.warp_specialized.plan import SpecializedPlan
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._tvm.aliases import PrimExpr

_Softmax = TypeVar("_Softmax", bound=RowSoftmax)


class ConsumerRows(WarpRows, Generic[_Softmax]):
    def __init__(self, info: BlockInfo, plan: SpecializedPlan, softmax: type[_Softmax]) -> None:
        super().__init__(info.kernel, plan.warp_rows)
        self._info, self._plan = info, plan
        keys = [first + index for first in range(0, plan.block_n, MMA_N) for index in (0, 1)]
        self._masks = (KeyMasks if plan.has_key_mask else Masks)(info, self.of_lane, 2 * self.in_quad, keys)
        self.softmax = {down: softmax(self.kernel, plan) for down in self.of_lane}

    @property
    def maxima(self) -> list[PrimExpr]:
        return [softmax.maximum for softmax in self.softmax.values()]

    def request_mask(self, tile: PrimExpr, at_edge: bool) -> TileMask:
        """Its latency passes while the scores are computed."""
        return self._masks.load(tile * self._plan.block_n, at_edge=at_edge, vector=self._plan.mask_vector)

    def masked(self, scores: Accumulator, mask: TileMask) -> dict[int, list[PrimExpr]]:
        rows = by_row(scores)
        self._masks.apply(rows, mask)
        return rows

    def write(self, output: Accumulator, row_tile: int = 0) -> None:
        """One tile of the warp's rows, without the columns that pad V."""
        for lower, values in by_row(output).items():
            down, width = row_tile * MMA_M + lower, self._plan.workload.value_dim
            write_row(self._info, self.of_lane[down], self.in_quad, self.softmax[down], values[: width // 4])
