"""Who merges the partial results of split keys: a tile's last block if they are few, and otherwise a second launch.

Over a cache it is always the last block, since launches are much of what a decoding step costs.
"""

from dataclasses import dataclass

from tcsched._base.sizes import ceil_div
from tcsched._kernels.hardware import MOST_REDUCTION_ROUNDS, PARTIAL_SUMS_IN_FLIGHT
from tcsched._kernels.templates.attention.plan import AttentionPlan
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES
from tcsched._workloads.gemm.access import VECTOR_BYTES

VECTOR_LENGTH = VECTOR_BYTES // PARTIAL_SUM_BYTES


@dataclass(frozen=True)
class LastBlockMerge:
    """The threads that stored a tile take its vectors in turn, row by row."""

    vectors_at_once: int  # of one thread
    rounds: int  # how often a thread waits for its loads, at the typical extents


def parts_at_once(plan: AttentionPlan) -> int:
    """Of one vector. Each comes with a maximum and a sum, which leaves registers for half as many as a GEMM takes."""
    return max(count for count in range(1, PARTIAL_SUMS_IN_FLIGHT // 2 + 1) if plan.split_k % count == 0)


def last_block_merge(plan: AttentionPlan, threads: int) -> LastBlockMerge | None:
    if plan.split_k == 1:
        return None
    workload, parts = plan.workload, parts_at_once(plan)
    rows = min(workload.seq_q * workload.group, plan.block_m)
    needed = ceil_div(rows * workload.value_dim // VECTOR_LENGTH, threads)
    at_once = min(PARTIAL_SUMS_IN_FLIGHT // parts, needed, PARTIAL_SUMS_IN_FLIGHT // 4)
    rounds = ceil_div(needed, at_once) * (plan.split_k // parts)
    return LastBlockMerge(at_once, rounds) if rounds <= MOST_REDUCTION_ROUNDS or workload.key_bounds else None
