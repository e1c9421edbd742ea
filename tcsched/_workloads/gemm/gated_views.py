"""The order in which a gated GEMM takes its columns, so that one thread has both factors of an output.

Each warp's share of a tile is a run of columns from the first half, and then the run that faces it in the second. Only
the addressing follows this order: the weight and the biases stay as the model has them.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tcsched._base.sizes import bind, ceil_div
from tcsched._workloads.gemm.access import Axis, Index
from tcsched._workloads.gemm.views import GemmView


def run_of(config: Mapping[str, Any]) -> int:
    return max(1, config["block_n"] // config["warps_n"] // 2)


@functools.lru_cache(maxsize=2048)
def gated_view(view: GemmView, run: int) -> GemmView:
    """If the runs do not divide a half, the last two have columns that are multiplied, but never stored."""
    batch, rows, _, reduction = view.axes
    groups, within = Axis(ceil_div(bind(view.workload.output_shape[-1], {}), run)), Axis(run)
    return replace(
        view,
        axes=(batch, rows, (groups, Axis(2), within), reduction),
        b=view.b.with_halves_interleaved(run),
        out_indices=(*view.out_indices[:-1], Index({groups: run, within: 1})),
        run=run,
    )
