"""Reading an image at coordinates that are data."""

import functools
import itertools
import operator

from tvm import tirx
from tvm.relax import op

from tcsched._compiler.frontend.onnx.node import Converter, Node, in_float32
from tcsched._compiler.frontend.ops.checks import checked_indices
from tcsched._compiler.frontend.ops.compute import as_index, clamped, compute
from tcsched._compiler.frontend.ops.resize import Filter, taps_around
from tcsched._compiler.frontend.ops.tensors import as_dtype, like
from tcsched._compiler.graph.checks import with_images_checked
from tcsched._compiler.graph.exprs import at_least_float32, dims_of, dtype_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor

_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}


@in_float32
def _grid_sample(node: Node) -> Expr:
    x, grid = node.tensors()
    mode, dtype = _MODES[node.attributes["mode"]], dtype_of(x)
    outside, aligned = node.attributes["padding_mode"], bool(node.attributes["align_corners"])
    if outside not in ("zeros", "border", "reflection"):
        raise ValueError(f"there is no padding_mode {outside!r}")
    real = at_least_float32(dtype)
    batch, channels, *image = dims_of(x)
    grid = as_dtype(node.fitted(grid, [batch, *dims_of(grid)[1:-1], len(image)]), real)

    def element(index: list[PrimExpr], x: Tensor, grid: Tensor) -> PrimExpr:
        taps = []
        for axis, extent in enumerate(image):
            given, size = grid(index[0], *index[2:], len(image) - 1 - axis), as_index(extent).astype(real)
            at = (given + 1) / 2 * (size - 1) if aligned else ((given + 1) * size - 1) / 2
            nearest = [(tirx.nearbyint(at).astype("int64"), at)]
            around = nearest if mode == "nearest" else taps_around(at, extent, Filter(mode))
            taps.append([(*_pixel(place, extent, outside, aligned), weight) for place, weight in around])
        terms = []
        for corner in itertools.product(*taps):
            places, inside, weights = zip(*corner, strict=True)
            value = x(*index[:2], *places)
            value = value if mode == "nearest" else functools.reduce(operator.mul, weights, value.astype(real))
            terms.append(tirx.Select(tirx.all(*inside), value, tirx.const(0, value.ty.dtype)))
        return functools.reduce(operator.add, terms)

    result = compute("grid_sample", [batch, channels, *dims_of(grid)[1:-1]], element, x, grid)
    return as_dtype(result, dtype)


def _pixel(place: PrimExpr, extent: Dim, outside: str, aligned: bool) -> tuple[PrimExpr, PrimExpr]:
    """The pixel that stands for one that may lie outside, and whether it counts."""
    if outside == "reflection":
        period = tirx.max(as_index(2 * extent - 2 * aligned), as_index(1))
        place = tirx.min(place % period, period - (not aligned) - place % period)
    inside = tirx.all(place >= 0, place < extent) if outside == "zeros" else tirx.const(True, "bool")
    return clamped(place, extent), inside


@in_float32
def _roi_align(node: Node) -> Expr:
    """Relax's operator takes each region as its image's index and its corners, and shifts none by half a pixel."""
    (x, regions, images), attributes = node.tensors(), node.attributes
    images = checked_indices(images, dims_of(x)[0], from_end=False)
    transformation = attributes.get("coordinate_transformation_mode", "output_half_pixel")
    aligned = {"half_pixel": True, "output_half_pixel": False}[transformation]
    corners = regions * like(regions, attributes["spatial_scale"]) - like(regions, 0.5 * aligned)
    regions = op.concat([op.astype(op.expand_dims(images, 1), dtype_of(regions)), corners], 1)
    size = attributes["output_height"], attributes["output_width"]
    return op.vision.roi_align(x, regions, size, 1.0, sample_ratio=attributes["sampling_ratio"], aligned=aligned)


@in_float32
def _roi_pool(node: Node) -> Expr:
    x, regions = node.tensors()
    regions = with_images_checked(regions, lambda at: checked_indices(at, dims_of(x)[0], from_end=False))
    return op.vision.roi_pool(x, regions, tuple(node.attributes["pooled_shape"]), node.attributes["spatial_scale"])


CONVERTERS = {
    "GridSample": Converter(_grid_sample, "align_corners mode padding_mode"),
    "MaxRoiPool": Converter(_roi_pool, "pooled_shape spatial_scale"),
    # Relax's "max" mode is not ONNX's.
    "RoiAlign": Converter(
        _roi_align, "coordinate_transformation_mode output_height output_width sampling_ratio spatial_scale"
    ),
}
