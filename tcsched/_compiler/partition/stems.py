"""Laying out a network's first convolution for 16-byte copies, which three-channel pixels are too ragged for.

The kernel that makes the input channels last writes any padding for free. Space-to-depth would align the pixels too,
but it multiplies some outside the window by zeros, so an infinity would reach outputs that it should not.
"""

from dataclasses import replace

import numpy as np
from tvm import relax

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import round_up
from tcsched._compiler.graph.exprs import as_constant
from tcsched._compiler.graph.layouts import transposed_from
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.partition.match import Match
from tcsched._workloads.gemm.access import VECTOR_BYTES
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.legality import why_illegal

_CHANNELS, _PADDED_CHANNELS = 3, 4


def with_aligned_stem(graph: Graph, match: Match[GemmWorkload]) -> Match[GemmWorkload]:
    """A stem gets a fourth channel of zeros, and where that is not enough, windows whose rows start on a vector."""
    conv, (x, w) = match.workload, match.inputs
    if not isinstance(conv, Conv) or (conv.ci, conv.groups) != (_CHANNELS, 1) or why_illegal(conv):
        return match
    weight = graph.weight(w)
    if weight is None or not transposed_from(graph, x) or conv.stride[-1] % _PADDED_CHANNELS == 0:
        return match
    stem = _with_aligned_rows(replace(conv, ci=_PADDED_CHANNELS))
    widths = {"N": (0, 0), "C": (0, _PADDED_CHANNELS - _CHANNELS)}
    for axis, letter in enumerate(conv.spatial):
        before = conv.pad[axis] - stem.pad[axis]
        widths[letter] = before, stem.image[axis] - conv.image[axis] - before
    x = relax.op.nn.pad(x, [width for letter in conv.layout for width in widths[letter]])
    gained = [(0, new - old) for new, old in zip(stem.inputs[1].shape_at({}), weight.shape, strict=True)]
    return replace(match, workload=stem, inputs=(x, as_constant(np.pad(weight, gained))))


def _with_aligned_rows(conv: Conv) -> Conv:
    """The same convolution of an image that holds its own padding, if its windows move by whole vectors."""
    pixels = VECTOR_BYTES // (conv.ci * itemsize(conv.dtype))
    is_static = set(conv.dynamic) <= {"n"}
    if conv.transposed or not is_static or conv.stride[-1] % pixels or conv.dilation[-1] > 1:
        return conv
    *others, width = (size + conv.pad[axis] + conv.pad[conv.rank + axis] for axis, size in enumerate(conv.image))
    image = (*others, round_up(width, pixels))
    aligned = replace(conv, image=image, pad=(), kernel_pitch=round_up(conv.kernel[-1], pixels))
    return aligned if aligned.output_image == conv.output_image else conv
