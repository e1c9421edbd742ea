"""A convolution whose tiles are boxes of output pixels, so that a tile's inputs for one tap are a box too.

TMA loads such a box in one instruction, and its fill is the padding. The GEMM's rows run through one box after another.
Those of a ragged box that lie outside the output are multiplied, but never stored.
"""

import functools
import itertools
import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tcsched._base.sizes import bind, ceil_div
from tcsched._workloads.gemm.access import Axis, Index, Role, make_access
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.gated_views import gated_view, run_of
from tcsched._workloads.gemm.views import GemmView

# The values of the knob `window_copy`.
GATHER, BY_TMA = 1, 2


def loads_windows_by_tma(config: Mapping[str, Any]) -> bool:
    return config.get("window_copy", GATHER) == BY_TMA


def tiled_view(view: GemmView, config: Mapping[str, Any]) -> GemmView:
    """The view whose rows and columns a legal config's tiles divide."""
    if view.workload.gate:
        return view if view.run else gated_view(view, run_of(config))
    if view.pixel_box or not loads_windows_by_tma(config):
        return view
    assert isinstance(view.workload, Conv)
    return boxed_view(view, best_box(view.workload, config["block_m"]))


@functools.lru_cache(maxsize=2048)
def best_box(conv: Conv, rows: int) -> tuple[int, ...]:
    """The images, and the pixels along each axis, of the box of `rows` that covers the output in the fewest tiles.

    Only its outermost side above 1 is not always a power of two, so each warp's 16 or 32 rows are a box as well. Among
    equals the widest is taken, whose inputs lie in the longest runs.
    """
    powers = [1 << bits for bits in range(rows.bit_length()) if rows % (1 << bits) == 0]
    boxes = []
    for rank in range(conv.rank + 1):
        for inner in itertools.product(powers, repeat=rank):
            if rows % math.prod(inner) == 0:
                boxes.append((*[1] * (conv.rank - rank), rows // math.prod(inner), *inner))

    def tiles(box: tuple[int, ...], images: int) -> int:
        return math.prod(map(ceil_div, (images, *conv.output_image), box))

    # A run-time batch may be small, and a box across many images would then be nearly empty.
    fewest_images = 1 if "n" in conv.dynamic else conv.n
    return min(boxes, key=lambda box: (tiles(box, fewest_images), tiles(box, conv.n), box))


def part_of_box(box: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """The box that its first `rows` make. They are all of them, or a power of two that divides them."""
    assert rows == math.prod(box) or rows.bit_count() == 1
    within = [math.gcd(rows, size) for size in itertools.accumulate(reversed(box), operator.mul, initial=1)]
    return tuple(reversed([outer // inner for inner, outer in itertools.pairwise(within)]))


@functools.lru_cache(maxsize=2048)
def boxed_view(view: GemmView, box: tuple[int, ...]) -> GemmView:
    """Of a channels-last forward convolution. Its row axes are the box's place, and then the pixel's in the box."""
    conv = view.workload
    assert isinstance(conv, Conv)
    (group,), pixels, columns, (*taps, channel) = view.axes
    places = [Axis(ceil_div(axis.extent, side)) for axis, side in zip(pixels, box, strict=True)]
    within = [Axis(side) for side in box]
    axes = ((group,), (*places, *within), columns, (*taps, channel))

    def pixel(dim: int, stride: int = 1) -> dict[Axis, int]:
        return {places[dim]: box[dim] * stride, within[dim]: stride}

    window = [
        Index({**pixel(1 + dim, conv.stride[dim]), tap: conv.dilation[dim]}, -conv.pad[dim])
        for dim, tap in enumerate(taps)
    ]
    channels = Index({group: bind(channel.extent, {}), channel: 1})
    a = make_access(view.a.tensor, [Index(pixel(0)), *window, channels], axes)
    b = replace(view.b, sub_axes=tuple(() if role == Role.ROW else view.b.sub_axes[role] for role in Role))
    out_indices = (*(Index(pixel(dim)) for dim in range(len(box))), view.out_indices[-1])
    return replace(view, axes=axes, a=a, b=b, out_indices=out_indices, pixel_box=box)
