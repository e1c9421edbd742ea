"""What attention kernels ask of the hardware. Each template adds its own traits.

To the cost model a block is a GEMM over the keys. Its B is a tile of K beside one of V, which gives the bytes and the
multiply-accumulates of both matmuls, and its A is the probabilities, which warps compute instead of loading.
"""

from collections.abc import Sequence

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import CACHE_LINE_BYTES
from tcsched._kernels.templates.attention.plan import AttentionPlan
from tcsched._kernels.templates.attention.split_keys import last_block_merge
from tcsched._kernels.templates.gemm.cost import gemm_traits
from tcsched._workloads.attention.workload import SMALL_SOFT_CAP, Attention
from tcsched._workloads.gemm.access import VECTOR_BYTES
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.views import view_of

_SCORE_INSTRUCTIONS = 4.5  # maximum, FMA, ex2, sum, and half a conversion
_ROW_INSTRUCTIONS = 14  # of each of a row's four lanes, for each tile of keys
_SOFT_CAP_INSTRUCTIONS, _LARGE_SOFT_CAP_INSTRUCTIONS = 5, 16
_SOFT_CAP_SPECIALS = 2  # an exponential and a reciprocal
_MASK_LOAD_INSTRUCTIONS = 4  # a load touches eight rows, and takes that much longer than most
# Maximums, selects and conversions run on 16 lanes at a time, as all arithmetic does on an A100, and ex2 on fewer.
_CYCLES_AN_INSTRUCTION = 2


def traits(
    workload: Attention,
    gpu: Gpu,
    plans: Sequence[AttentionPlan],
    *,
    columns: int,
    warps: Sequence[int],
    stages: Sequence[int],
    share_of_peak: float,
) -> Kernels:
    """`columns` are those of K and V together, with any padding."""
    gemm = Matmul(m=workload.seq_q * workload.group, n=columns, k=1)
    tilings = [
        {
            "block_m": plan.block_m,
            "block_n": columns,
            "block_k": plan.block_n,
            "warps_m": warps_m,
            "warps_n": 1,
            # A GEMM refills a stage a trip after it has read it. Here that starts at once, so is a trip further ahead.
            "stages": count + 1,
            "split_k": plan.split_k,
        }
        for plan, warps_m, count in zip(plans, warps, stages, strict=True)
    ]
    q, k, v = workload.operand_bytes
    mask = sum(tensor.nbytes_at(workload.extents) for tensor in workload.masks)
    merges = [last_block_merge(plan, WARP * count) for plan, count in zip(plans, warps, strict=True)]
    is_packed = all(operand.strides[2] == operand.width for operand in workload.operands[1:])
    return gemm_traits(view_of(gemm), gpu, tilings, share_of_peak=share_of_peak).with_values(
        batch=workload.b * workload.kv_heads,
        depth=[_key_tiles_awaited(plan, gpu) * plan.block_n for plan in plans],
        operand_bytes=[[q + mask], [k + v]],
        output_bytes=itemsize(workload.out) * workload.value_dim / columns,
        group_rows=1,
        vector_bytes=VECTOR_BYTES,
        run_bytes=CACHE_LINE_BYTES if is_packed else min(workload.head_dim + workload.value_dim, CACHE_LINE_BYTES),
        is_async=1,
        is_gathered=0,
        reduction_rounds=[merge.rounds if merge else 0 for merge in merges],
    )


def _key_tiles_awaited(plan: AttentionPlan, gpu: Gpu) -> float:
    """For each block. Short blocks make up for long ones, but no SM is done sooner than the longest."""
    blocks_an_sm = ceil_div(plan.tiles.count * plan.split_k, gpu.sms)
    return max(plan.key_tiles_visited, plan.most_key_tiles / blocks_an_sm)


def softmax_instructions(plan: AttentionPlan) -> float:
    """For a score, where the output is rescaled for each tile of keys."""
    return _SCORE_INSTRUCTIONS + (plan.workload.value_dim + 4 * _ROW_INSTRUCTIONS) / plan.block_n


def cycles_a_score(plan: AttentionPlan, softmax: float, mask_vector: int) -> float:
    """Of a warp's scheduler. `softmax` is the instructions that a score takes with no mask and no cap."""
    workload = plan.workload
    loads = _MASK_LOAD_INSTRUCTIONS / mask_vector if plan.has_mask_rows else 0
    masking = len(workload.masks) * (1 + loads) + (workload.nan_rows == "zero")
    capping = _LARGE_SOFT_CAP_INSTRUCTIONS if workload.soft_cap > SMALL_SOFT_CAP else _SOFT_CAP_INSTRUCTIONS
    instructions = softmax + 2 * plan.scales_scores_first + masking + bool(workload.soft_cap) * capping
    return _CYCLES_AN_INSTRUCTION * instructions


def specials_a_score(workload: Attention) -> int:
    return 1 + bool(workload.soft_cap) * _SOFT_CAP_SPECIALS
