"""What TMA asks of a GEMM, and how stages and staging buffers lie in shared memory. It needs no TVM."""

import functools
from dataclasses import dataclass

from tcsched._gpus import WARP
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES, Config
from tcsched._templates.gemm.copies import copy_kind
from tcsched._templates.gemm.tma import check_tma, is_plain
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.views import GemmView

WARPGROUP_WARPS = 4
WARPGROUP = WARPGROUP_WARPS * WARP
LINE_BYTES = 128  # of a K tile: the widest swizzle
SWIZZLE_ALIGNMENT = 1024  # its pattern repeats every eight lines, and is tied to the address
BARRIER_BYTES = 8
FEWEST_STAGING_BUFFERS = 2  # of a warp: one is filled while TMA stores the other
_NARROWEST_LINE_BYTES = 32


def check_view(view: GemmView, template: str, *, int8_needs_k_major: bool = True) -> str | None:
    """Why the producer cannot load this GEMM's operands, or TMA cannot store its output."""
    if view.workload.dynamic:
        return f"{template}'s tensor maps are fixed when it is built, so it cannot read extents at run time."
    for access, role in view.operands:
        kind = copy_kind(access, role)
        if kind.transposes and int8_needs_k_major:
            return f"int8 {template} needs K contiguous, and in {access.tensor.name} it is not."
        if role == Role.ROW and gathers(view):
            if kind.along != Role.REDUCTION or not kind.is_async or kind.vector * access.itemsize < VECTOR_BYTES:
                return f"{template} gathers {VECTOR_BYTES} bytes at a time, and {access.tensor.name} allows less."
        elif reason := check_tma(access, (role, Role.REDUCTION)):
            return reason
    if not view.out.is_contiguous_along(Role.COLUMN):
        return f"{template} stores whole lines with TMA, and the output has a single column."
    return check_tma(view.out, (Role.COLUMN, Role.ROW))


def gathers(view: GemmView) -> bool:
    """Whether A needs a cp.async producer, as a convolution's windows do."""
    return not is_plain(view.a, (Role.ROW, Role.REDUCTION))


def stage_bytes(view: GemmView, config: Config) -> int:
    return (config["block_m"] + config["block_n"]) * config["block_k"] * view.a.itemsize


def stored_itemsize(view: GemmView, config: Config) -> int:
    return view.out.itemsize if config["split_k"] == 1 else PARTIAL_SUM_BYTES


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
