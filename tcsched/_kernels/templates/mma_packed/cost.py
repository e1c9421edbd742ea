"""The main loop's instructions and registers, counted from the code that is generated."""

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import bind, ceil_div
from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import MMA_M, MMA_N, QUAD, ROWS_AT_ONCE, STEP_K, WORD_BYTES
from tcsched._kernels.templates.gemm.grid import k_tiles_per_split
from tcsched._kernels.templates.mma.rules import has_norm_inside
from tcsched._kernels.templates.mma_packed.plan import (
    LANE_K,
    QUAD_K,
    block_values,
    loaded_rows,
    masks_values,
    masks_weights,
    packed_bytes,
    packed_workload,
    pairs_a_once,
    runs_per_value,
)
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.norm import LAYER
from tcsched._workloads.gemm.packed import FLOAT, PACKED, PackedDense
from tcsched._workloads.gemm.views import GemmView

_PAIRS = STEP_K // 2
_MMAS_IN_STEP = 2
# As benchmarks.sass reads them, rounded up.
_ZERO_POINT_INSTRUCTIONS = 3
_MASK_INSTRUCTIONS = 16  # for a step's masks
_LOOP_INSTRUCTIONS = 18
_REFILL_INSTRUCTIONS = 12
_COPY_INSTRUCTIONS = 3
_VALUE_COPY_INSTRUCTIONS = 8
_UNALIGNED_COPY_INSTRUCTIONS = 6
_UNALIGNED_LOAD_INSTRUCTIONS = 13
_NORM_INSTRUCTIONS = 48  # for a vector of x
_NORM_WEIGHT_INSTRUCTIONS = 12  # more, to multiply by the weight in float32
_LAYER_NORM_INSTRUCTIONS = 20  # more, for the mean and the bias


def _arithmetic_instructions(workload: PackedDense) -> float:
    """For each weight, those that the format itself asks for."""
    operations = 1 + (workload.zero_point == FLOAT) + workload.offset
    # A pair is picked and centred. In float32 each weight is converted and computed alone, and the pair converted back.
    for_pair = 2 + (operations if workload.dequantize == "float16" else 3 + 2 * operations)
    return (1 + _PAIRS * for_pair) / STEP_K


def widening_instructions(view: GemmView, config: Config) -> float:
    """For each of a lane's weights: all but the MMAs, the loads of A and the copies."""
    workload, lines, block_k = packed_workload(view), _lines(config), config["block_k"]
    for_step = _PAIRS * _rows(view, config) / lines  # to pair A's values as the weights are
    if pairs_a_once(view, config):
        for_step *= (_PAIRS + 2) / _PAIRS / config["warps_n"]  # with a load and a store
    if masks_weights(workload):
        for_step += _PAIRS + _MASK_INSTRUCTIONS / lines
    values = block_values(workload, block_k)
    for_value = len(values) + _ZERO_POINT_INSTRUCTIONS * (workload.zero_point == PACKED)
    for_run = 1 + for_value / runs_per_value(workload, block_k)
    if masks_values(workload, block_k):
        for_run += sum(each.is_float for each in values) + 2 / lines
    return _arithmetic_instructions(workload) + for_step / STEP_K + for_run / LANE_K + _norm_instructions(view, config)


def _norm_instructions(view: GemmView, config: Config) -> float:
    """For each weight, over all the warps. Those that have no row of x branch past them."""
    if not ((norm := view.workload.norm) and has_norm_inside(view, config)):
        return 0
    in_float32 = not norm.rounded or norm.offset or norm.float32_weight
    each = _NORM_INSTRUCTIONS + _NORM_WEIGHT_INSTRUCTIONS * in_float32 + _LAYER_NORM_INSTRUCTIONS * (norm.kind == LAYER)
    x_bytes = min(view.shape[Role.ROW], config["block_m"]) * config["block_k"] * itemsize(norm.x_dtype)
    return each * ceil_div(x_bytes, WARP * VECTOR_BYTES) * WARP / (config["block_n"] * config["block_k"])


def loop_instructions(view: GemmView, config: Config) -> float:
    """All of the main loop's, for each of a lane's weights."""
    workload, lines = packed_workload(view), _lines(config)
    unaligned = sum(each.alignment < WORD_BYTES for each in block_values(workload, config["block_k"]))
    for_tile = _LOOP_INSTRUCTIONS + _UNALIGNED_LOAD_INSTRUCTIONS * unaligned
    if bind(k_tiles_per_split(view, config), {}) >= config["stages"]:  # or else all copies come before the loop
        for_tile += _copy_instructions(view, config)
    for_step = _MMAS_IN_STEP * (config["block_m"] // config["warps_m"] // MMA_M) + _rows(view, config) / lines
    return widening_instructions(view, config) + for_step / STEP_K + for_tile / (lines * config["block_k"] // QUAD)


def _copy_instructions(view: GemmView, config: Config) -> int:
    workload, block_k, threads = packed_workload(view), config["block_k"], WARP * config["warps_m"] * config["warps_n"]
    tile_bytes = config["block_m"] * block_k * view.a.itemsize, config["block_n"] * packed_bytes(workload, block_k)
    count = _REFILL_INSTRUCTIONS + _COPY_INSTRUCTIONS * sum(ceil_div(n, VECTOR_BYTES * threads) for n in tile_bytes)
    for values in block_values(workload, block_k):
        each = _VALUE_COPY_INSTRUCTIONS + _UNALIGNED_COPY_INSTRUCTIONS * bool(values.row_bytes % WORD_BYTES)
        count += each * ceil_div(config["block_n"] * values.vectors, threads)
    return count


def added_registers(workload: PackedDense, config: Config) -> int:
    """A step has twice `mma`'s fragments of A. Each line has two runs of weights and their values, in B's place."""
    warp_m = config["block_m"] // config["warps_m"]
    return 2 * 4 * warp_m // MMA_M + _lines(config) * (2 * _run_registers(workload) - 2)


def k_tile_registers(view: GemmView, config: Config) -> int:
    """Those that a lane loads from one stage."""
    run_of_a = LANE_K * view.a.itemsize // WORD_BYTES
    for_run = _rows(view, config) * run_of_a + _lines(config) * _run_registers(packed_workload(view))
    return for_run * config["block_k"] // QUAD_K


def _run_registers(workload: PackedDense) -> int:
    return packed_bytes(workload, LANE_K) // WORD_BYTES + len(workload.weight_tensors) - 1


def _lines(config: Config) -> int:
    """The lines of the weights that a lane reads."""
    return config["block_n"] // config["warps_n"] // MMA_N


def _rows(view: GemmView, config: Config) -> int:
    """The rows of A that a lane reads."""
    return ceil_div(loaded_rows(view, config), ROWS_AT_ONCE)
