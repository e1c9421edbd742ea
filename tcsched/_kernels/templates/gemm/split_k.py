"""Who adds split-K's partial sums: a tile's last block if they are few or the tiles many, or else a second launch."""

import math
from dataclasses import dataclass

from tcsched._base.sizes import ceil_div, known_factor
from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import MOST_REDUCTION_ROUNDS, PARTIAL_SUMS_IN_FLIGHT
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES, Config
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.pixel_boxes import tiled_view
from tcsched._workloads.gemm.views import GemmView

_LEAST_WIDE_COLUMNS, _MOST_DEPTH_OVER_COLUMNS = 512, 8


@dataclass(frozen=True)
class LastBlockReduction:
    """The `warps_m` × `warps_n` warps that stored a tile take its vectors in turn, row by row."""

    length: int  # of a vector. A gate takes one of half the usual length from each half
    vectors_at_once: int  # of one thread
    rounds: int  # how often a thread waits for its loads, at the typical extents


def last_block_reduction(view: GemmView, config: Config) -> LastBlockReduction | None:
    split = config["split_k"]
    if split == 1:
        return None
    view = tiled_view(view, config)
    columns = math.gcd(VECTOR_BYTES // PARTIAL_SUM_BYTES, known_factor(view.extent(Role.COLUMN)))
    length = columns // len(view.run_starts)
    in_row, threads = config["block_n"] // columns, WARP * config["warps_m"] * config["warps_n"]
    needed = ceil_div(min(view.shape[Role.ROW], config["block_m"]) * in_row, threads)
    # It divides a thread's share of the whole tile, so that no trip runs on into the next tile.
    share, most = config["block_m"] * in_row // threads, max(min(PARTIAL_SUMS_IN_FLIGHT // split, needed), 1)
    at_once = max(count for count in range(1, most + 1) if share % count == 0)
    rounds = ceil_div(needed, at_once) * ceil_div(split, PARTIAL_SUMS_IN_FLIGHT)
    return LastBlockReduction(length, at_once, rounds) if rounds <= MOST_REDUCTION_ROUNDS or _is_wide(view) else None


def _is_wide(view: GemmView) -> bool:
    """A second launch gains by spreading the sum over all the SMs, which matters if few tiles have many parts each.

    A wide dense has tiles enough at any number of rows. So its launches, and a layer's, do not depend on that number.
    """
    _, _, columns, depth = view.shape
    return view.workload.op == "dense" and columns >= max(_LEAST_WIDE_COLUMNS, depth / _MOST_DEPTH_OVER_COLUMNS)
