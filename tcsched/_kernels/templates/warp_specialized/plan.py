"""What TMA asks of a GEMM, and how stages and staging buffers lie in shared memory. It needs no TVM."""

import functools
import itertools
from dataclasses import dataclass

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.hardware import BARRIER_BYTES, LINE_BYTES, MAX_MMA_N, SWIZZLE_ALIGNMENT
from tcsched._kernels.templates.checks import check_stage_count
from tcsched._kernels.templates.gemm.copies import copy_kind
from tcsched._kernels.templates.gemm.grid import cluster_size
from tcsched._kernels.templates.gemm.tma import check_tma, is_plain
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES, Config
from tcsched._workloads.gemm.access import VECTOR_BYTES, Access, Role
from tcsched._workloads.gemm.gated_views import run_of
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.views import GemmView, view_of

PAIR = 2  # of blocks. Larger clusters do not fill every GPC, and so leave SMs idle

_FEWEST_STAGING_BUFFERS = 2  # of a warp: one is filled while TMA stores the other
_NARROWEST_LINE_BYTES = 32
_MAX_STAGES = 16
_GATHER_OVERHEAD = 48  # registers
_LINES_A_PASS = 16  # that a gathering producer's threads cover at once


def check_view(view: GemmView, template: str, *, int8_needs_k_major: bool = True) -> str | None:
    """Why the producer cannot load this GEMM's operands, or TMA cannot store its output."""
    for access, role in view.operands:
        kind = copy_kind(access, role)
        if kind.transposes and int8_needs_k_major:
            return f"int8 {template} needs K contiguous, and in {access.tensor.name} it is not."
        if role == Role.ROW and gathers(view):
            if kind.along != Role.REDUCTION or not kind.is_async or kind.vector * access.itemsize < VECTOR_BYTES:
                return f"{template} gathers {VECTOR_BYTES} bytes at a time, and {access.tensor.name} allows less."
        elif reason := check_tma(access, (role, Role.REDUCTION)):
            return reason
    half_row_bytes = view.shape[Role.COLUMN] // 2 * view.b.itemsize
    if view.workload.gate and not is_k_major(view.b, Role.COLUMN) and half_row_bytes % VECTOR_BYTES:
        return f"the second half of each row of w starts at no multiple of {VECTOR_BYTES} bytes, which TMA needs."
    if not output_matrix(view).is_contiguous_along(Role.COLUMN):
        return f"{template} stores whole lines with TMA, and the output has a single column."
    return check_tma(output_matrix(view), (Role.COLUMN, Role.ROW))


def output_matrix(view: GemmView) -> Access:
    """The output, by its own rows and columns. A gated GEMM has twice as many columns."""
    workload = view.workload
    return view_of(workload.one_half).out if isinstance(workload, Matmul) and workload.gate else view.out


def check_block_k(view: GemmView, config: Config) -> str | None:
    if config["block_k"] * view.a.itemsize != LINE_BYTES:
        return f"block_k={config['block_k']} must be {LINE_BYTES // view.a.itemsize}, to fill a swizzled line."
    return None


def check_stages(view: GemmView, config: Config) -> str | None:
    """B's tile must be whole TMA boxes, and so must each warp's columns of the output."""
    step = (32 if view.out.itemsize == 1 else 16) * config["warps_n"]
    if not is_k_major(view.b, Role.COLUMN):
        step = LINE_BYTES // view.b.itemsize * (config["warps_n"] if view.run else 1)
    step *= len(view.run_starts)
    if config["block_n"] % step or config["block_n"] > MAX_MMA_N:
        return f"block_n={config['block_n']} must be a multiple of {step} here, up to {MAX_MMA_N}."
    return check_stage_count(config["stages"], _MAX_STAGES)


def check_cluster(config: Config) -> str | None:
    if cluster_size(config) not in (1, PAIR):
        return f"cluster_m={config['cluster_m']} must be 1 or {PAIR}."
    if cluster_size(config) > 1 and config["split_k"] > 1:
        return f"cluster_m={PAIR} needs split_k=1: clusters are for many tiles, and split-K is for few."
    return None


def has_tiles_for_cluster(view: GemmView, config: Config) -> bool:
    return view.shape[Role.ROW] > config["block_m"] * (cluster_size(config) - 1)


def is_k_major(access: Access, role: Role) -> bool:
    """An operand lies in shared memory as it does in global memory, even in int8."""
    return copy_kind(access, role).along == Role.REDUCTION


def gathers(view: GemmView) -> bool:
    """Whether A needs a cp.async producer, as a convolution's windows do unless its tiles are boxes of pixels."""
    return not view.pixel_box and not is_plain(view.a, (Role.ROW, Role.REDUCTION))


def gather_registers(view: GemmView, config: Config) -> int:
    """A gathering producer holds an offset and coordinates for each of its lines."""
    return config["block_m"] // _LINES_A_PASS * (2 + len(view.a.bounds)) + _GATHER_OVERHEAD if gathers(view) else 0


def stored_itemsize(view: GemmView, config: Config) -> int:
    return view.out.itemsize if config["split_k"] == 1 else PARTIAL_SUM_BYTES


def stored_columns(view: GemmView, config: Config) -> int:
    """Of each warp that runs the epilogue."""
    return run_of(config) if view.workload.gate and config["split_k"] == 1 else config["block_n"] // config["warps_n"]


def staged_residual(view: GemmView, config: Config) -> str | None:
    """The residual that TMA loads into the staging buffers, where the output then overwrites it."""
    if config["split_k"] > 1:
        return None
    out = view.workload.output
    return next(
        (one.name for one in view.workload.inputs[2:] if (one.shape, one.dtype) == (out.shape, out.dtype)), None
    )


@dataclass(frozen=True)
class Box:
    """The part of a warp's share of the tile that one staging buffer holds, and one TMA instruction moves."""

    down: int
    left: int
    columns: int


@functools.lru_cache(maxsize=1024)
def boxes_of(columns: int, itemsize: int, row_starts: range) -> tuple[Box, ...]:
    """Lines as wide as a swizzle allows. What is left of an odd width takes one box for each narrower swizzle."""
    boxes, left, line_bytes = [], 0, LINE_BYTES
    while line_bytes >= _NARROWEST_LINE_BYTES:
        width = line_bytes // itemsize
        while left + width <= columns:
            boxes += [Box(down, left, width) for down in row_starts]
            left += width
        line_bytes //= 2
    return tuple(boxes)


@dataclass(frozen=True)
class SharedLayout:
    """The stages come first, then the staging buffers of each of the epilogue's warps, then the mbarriers."""

    warps: int
    buffer_rows: int
    buffers: int  # of each warp
    boxes: tuple[Box, ...]  # of each warp
    # Where each part starts.
    staging: int
    pipeline_barriers: int
    own_barriers: int
    residual_barriers: int
    own_words: int
    nbytes: int  # with the room to align the start


def shared_bytes_each(gpu: Gpu, blocks_per_sm: int) -> int:
    """The driver keeps some for itself with each block."""
    return gpu.shared_bytes_per_sm // blocks_per_sm - (gpu.shared_bytes_per_sm - gpu.shared_bytes_per_block)


def lay_out(
    view: GemmView,
    config: Config,
    gpu: Gpu,
    *,
    b_columns: int,
    warps: int,
    buffer_rows: int,
    boxes: tuple[Box, ...],
    own_barriers: int,
    own_bytes: int = 0,
) -> SharedLayout:
    """A block has its share of an SM to itself, so a residual gets as many staging buffers as there is room for."""
    blocks = config.get("blocks_per_sm", 1)
    staging = config["stages"] * (config["block_m"] + b_columns) * config["block_k"] * view.a.itemsize
    buffer_for_each_warp = warps * buffer_rows * LINE_BYTES
    barrier_counts = (2 * config["stages"], own_barriers, warps)
    fixed_bytes = SWIZZLE_ALIGNMENT + staging + sum(barrier_counts) * BARRIER_BYTES + own_bytes
    buffers = _FEWEST_STAGING_BUFFERS
    if staged_residual(view, config):
        buffers = max(buffers, min((shared_bytes_each(gpu, blocks) - fixed_bytes) // buffer_for_each_warp, len(boxes)))
    pipeline = staging + buffers * buffer_for_each_warp
    own, residual, words = (pipeline + count * BARRIER_BYTES for count in itertools.accumulate(barrier_counts))
    # One more block on an SM would leave another SM idle, or wait for the first one's tensor memory. So a small block
    # asks for too much for that.
    nbytes = max(fixed_bytes + buffers * buffer_for_each_warp, gpu.shared_bytes_per_sm // (blocks + 1))
    return SharedLayout(warps, buffer_rows, buffers, boxes, staging, pipeline, own, residual, words, nbytes)
