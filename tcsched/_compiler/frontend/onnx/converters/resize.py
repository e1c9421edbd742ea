"""Resize, and Upsample before it. Coordinates are computed in float32, as onnxruntime does, since ties depend on it."""

import functools
import math
from fractions import Fraction

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of
from tcsched._compiler.frontend.ops.arithmetic import clamp
from tcsched._compiler.frontend.ops.compute import as_index
from tcsched._compiler.frontend.ops.resize import Filter, Sampling, resize
from tcsched._compiler.frontend.ops.tensors import as_dtype
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_float, is_static, simplified, size_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr

_NEAREST = {"round_prefer_floor": "half_down", "round_prefer_ceil": "half_up", "floor": "floor", "ceil": "ceil"}
_SMOOTH = {"linear": "linear", "bilinear": "linear", "cubic": "cubic"}
# A scale with a denominator up to this multiplies an extent exactly in float32.
_EXACT_DENOMINATOR = 256

# An axis's new size, and its scale if that is not just the ratio of the sizes.
Target = tuple[Dim, float | None]


def _resize(node: Node) -> Expr:
    x, attributes = node.tensor(0), node.attributes
    shape, dtype = dims_of(x), dtype_of(x)
    axes = [axis_of(axis, len(shape)) for axis in attributes.get("axes") or range(len(shape))]
    transformation = attributes.get("coordinate_transformation_mode", "asymmetric")
    regions = _regions(node, len(axes)) if transformation == "tf_crop_and_resize" else [()] * len(axes)
    is_nearest = attributes["mode"] == "nearest"
    samplings: dict[Filter, dict[int, Sampling]] = {}
    for axis, (size, scale), region in zip(axes, _targets(node, [shape[axis] for axis in axes]), regions, strict=True):
        if same_extent(size, shape[axis]) and scale in (None, 1) and not region:
            continue
        source = functools.partial(_source, transformation, scale)
        step = _step(shape[axis], size, scale) if attributes.get("antialias") else 1.0
        samplings.setdefault(_filter(node, scale), {})[axis] = Sampling(size, source, step, region)
    x = x if is_nearest or is_float(dtype) else as_dtype(x, "float32")
    for kernel, chosen in samplings.items():
        x = resize(x, chosen, kernel)
    if dtype_of(x) == dtype:
        return x
    limits = np.iinfo(dtype)
    return as_dtype(clamp(op.round(x), limits.min, limits.max), dtype)


def _filter(node: Node, scale: float | None) -> Filter:
    attributes = node.attributes
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    outside = attributes["extrapolation_value"] if crops else None
    if attributes["mode"] != "nearest":
        cubic, excludes = attributes.get("cubic_coeff_a", 0.0), bool(attributes.get("exclude_outside"))
        return Filter(_SMOOTH[attributes["mode"]], cubic, excludes, outside)
    # Before opset 11 there is no choice of rounding.
    rounding = attributes.get("nearest_mode", "ceil" if scale is not None and scale < 1 else "floor")
    return Filter(_NEAREST[rounding], extrapolation=outside)


def _regions(node: Node, count: int) -> list[tuple[Expr, ...]]:
    """Where the crop of each axis starts and ends; nothing for an axis that is known to be whole."""
    if (roi := node.tensor(1)) is None or dims_of(roi) != [2 * count]:
        raise ValueError("its input 'roi' must hold a start and an end for each axis")
    ends, known = [emit(op.take(roi, relax.const(at), 0, "clip")) for at in range(2 * count)], node.array(1)
    is_whole = [known is not None and known[axis::count].tolist() == [0, 1] for axis in range(count)]
    return [() if is_whole[axis] else tuple(ends[axis::count]) for axis in range(count)]


def _targets(node: Node, extents: list[Dim]) -> list[Target]:
    index = 1 if node.op == "Upsample" or node.opset < 11 else 2
    sizes = node.value(3)
    if sizes is None or same_extent(size_of(dims_of(node.tensor(3))), 0):
        scales = node.attributes.get("scales", node.array(index))
        if scales is None:
            raise ValueError("its input 'scales' must be a constant: give it sizes instead, or fix the input's shape")
        return [(_scaled(extent, float(scale)), float(scale)) for extent, scale in zip(extents, scales, strict=True)]
    sizes, policy = node.extents(3), node.attributes.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return [(size, None) for size in sizes]
    if not is_static([*sizes, *extents]):
        raise ValueError("it keeps the aspect ratio, which needs fixed sizes")
    ratios = [np.float32(size) / np.float32(extent) for size, extent in zip(sizes, extents, strict=True)]
    scale = {"not_larger": min, "not_smaller": max}[policy](ratios)
    return [(math.floor(scale * np.float32(extent) + 0.5), float(scale)) for extent in extents]


def _scaled(extent: Dim, scale: float) -> Dim:
    if scale <= 0:
        raise ValueError("its scales must be above 0")
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(scale))
    if (exact := Fraction(scale)).denominator <= _EXACT_DENOMINATOR:
        return simplified(extent * exact.numerator // exact.denominator)
    return (extent.astype("float32") * tirx.const(scale, "float32")).astype("int64")


def _step(extent: Dim, size: Dim, scale: float | None) -> float | PrimExpr:
    if scale is not None:
        return 1 / scale
    if is_static([extent, size]):
        return extent / size
    return as_index(extent).astype("float32") / as_index(size).astype("float32")


def _source(
    transformation: str, given: float | None, index: PrimExpr, old: PrimExpr, new: PrimExpr, *region: PrimExpr
) -> PrimExpr:
    """The input's coordinate for an index of the output."""
    number = functools.partial(tirx.const, dtype=str(index.ty.dtype))
    scale, is_single = new / old if given is None else number(given), new < 2
    centre, gaps = (index + 0.5) / scale - 0.5, tirx.max(new - 1, number(1))
    low, high = region or (number(0), number(1))
    return {
        "asymmetric": index / scale,
        "half_pixel": centre,
        "half_pixel_symmetric": old / 2 * (1 - new / (scale * old)) + centre,
        "pytorch_half_pixel": tirx.Select(is_single, number(0), centre),
        "tf_half_pixel_for_nn": (index + 0.5) / scale,
        "align_corners": index * (old - 1) / gaps,
        "tf_crop_and_resize": tirx.Select(
            is_single, (low + high) * (old - 1) / 2, low * (old - 1) + index * (high - low) * (old - 1) / gaps
        ),
    }[transformation]


CONVERTERS = {
    "Resize": Converter(
        _resize,
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
        "keep_aspect_ratio_policy mode nearest_mode",
    ),
    "Upsample": Converter(_resize, "mode scales"),
}
