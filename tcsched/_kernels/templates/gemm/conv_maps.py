"""Which convolutions TMA can load a box of pixels at a time, and the tensor maps of their images. It needs no TVM.

A stride splits a dimension in two: x = stride × position + phase. A tap reads one phase, at consecutive positions, so
no map has element strides. The width's phases lie side by side with the channels, and share their dimension.
"""

import functools
from collections.abc import Sequence
from typing import TypeAlias

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import Size, known_factor, product
from tcsched._kernels.hardware import LINE_BYTES
from tcsched._kernels.templates.gemm.tma import is_plain
from tcsched._runtime.kernel import Config
from tcsched._runtime.launch_limits import MAX_TMA_BOX, MAX_TMA_RANK
from tcsched._runtime.program import TensorMap
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.pixel_boxes import BY_TMA, GATHER, tiled_view
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.records import MAX_EXTENT, TensorSpec

# A map's dimension: its kind, and for a position or a phase its axis, of which the batch is the first.
Dimension: TypeAlias = tuple[str, int]
CHANNEL, GROUP = ("channel", 0), ("group", 0)
POSITION, PHASE = "position", "phase"


def check_window_copy(view: GemmView, config: Config) -> str | None:
    if config.get("window_copy", GATHER) == GATHER:
        return None
    if config["window_copy"] != BY_TMA:
        return f"window_copy must be {GATHER}, to gather a convolution's windows, or {BY_TMA}, to load them by TMA."
    if reason := why_not_by_tma(view):
        return f"window_copy={BY_TMA} {reason}"
    if config["block_m"] > MAX_TMA_BOX:
        return f"block_m={config['block_m']} must be at most {MAX_TMA_BOX} here, the most rows that a TMA box has."
    if (rows := tiled_view(view, config).shape[Role.ROW]) > MAX_EXTENT:
        return f"its boxes of pixels have {rows:,} rows, and the limit is {MAX_EXTENT:,}."
    return None


@functools.lru_cache(maxsize=2048)
def why_not_by_tma(view: GemmView) -> str | None:
    conv = view.workload
    if not isinstance(conv, Conv) or conv.transposed or not conv.channels_last:
        return "is for channels-last convolutions that are not transposed."
    if not view.pixel_box and is_plain(view.a, (Role.ROW, Role.REDUCTION)):
        return "is for a convolution's windows, and this one's input is a plain matrix."
    if conv.ci // conv.groups % (line := LINE_BYTES // view.a.itemsize):
        return f"needs a multiple of {line} input channels in each group, so that a K tile is one tap's."
    if any(known_factor(size) % stride for size, stride in zip(conv.image_sizes, conv.stride, strict=True)):
        return "needs an image whose size is fixed and a multiple of the stride, along each axis that has one."
    if (rank := max(len(input_dimensions(conv)), len(output_dimensions(conv)))) > MAX_TMA_RANK:
        return f"would need a tensor map of {rank} dimensions, and TMA takes {MAX_TMA_RANK}."
    return None


def input_dimensions(conv: Conv) -> dict[Dimension, Size]:
    """Innermost first, each with its extent. A K tile never crosses a group, so groups share the channels' one."""
    dimensions: dict[Dimension, Size] = {CHANNEL: conv.ci * conv.stride[-1]}
    for axis in range(conv.rank, 0, -1):
        stride = conv.stride[axis - 1]
        if stride > 1 and axis < conv.rank:
            dimensions[PHASE, axis] = stride
        dimensions[POSITION, axis] = conv.image_sizes[axis - 1] // stride
    return {**dimensions, (POSITION, 0): conv.size("n")}


def output_dimensions(conv: Conv) -> dict[Dimension, Size]:
    """Groups have a dimension of their own, so that a box is clipped at its group's last channel."""
    sizes = (conv.size("n"), *conv.output_sizes)
    return {
        CHANNEL: conv.co // conv.groups,
        **({GROUP: conv.groups} if conv.groups > 1 else {}),
        **{(POSITION, axis): sizes[axis] for axis in range(conv.rank, -1, -1)},
    }


def image_map(
    tensor: TensorSpec, dimensions: dict[Dimension, Size], line_bytes: int, pixels: Sequence[int]
) -> TensorMap:
    """A map whose box has a swizzled line for each pixel."""
    extents, size = tuple(dimensions.values()), itemsize(tensor.dtype)
    box = {CHANNEL: line_bytes // size, **{(POSITION, axis): side for axis, side in enumerate(pixels)}}
    return TensorMap(
        tensor=tensor.name,
        dtype=tensor.dtype,
        dims=extents,
        stride_bytes=tuple(product(extents[:dim]) * size for dim in range(1, len(extents))),
        box=tuple(box.get(dimension, 1) for dimension in dimensions),
        swizzle_bytes=line_bytes,
    )
