"""Resize, and Upsample before it. Coordinates are computed in float32, as onnxruntime does, since ties depend on it."""

import functools
import math
from fractions import Fraction

import numpy as np
from tvm import tirx
from tvm.relax import op

from tcsched._frontend.onnx.node import Converter, Node, axis_of
from tcsched._frontend.ops.compute import as_index
from tcsched._frontend.ops.resize import Filter, Sampling, resize
from tcsched._frontend.ops.tensors import like
from tcsched._frontend.values import same_extent
from tcsched._graph.exprs import dims_of, dtype_of, is_float, is_static, simplified, size_of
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
    regions = _regions(node, len(axes)) if transformation == "tf_crop_and_resize" else [(0.0, 1.0)] * len(axes)
    is_nearest = attributes["mode"] == "nearest"
    samplings: dict[Filter, dict[int, Sampling]] = {}
    for axis, (size, scale), region in zip(axes, _targets(node, [shape[axis] for axis in axes]), regions, strict=True):
        if same_extent(size, shape[axis]) and scale in (None, 1) and region == (0, 1):
            continue
        source = functools.partial(_source, transformation, scale, region)
        step = _step(shape[axis], size, scale) if attributes.get("antialias") else 1.0
        samplings.setdefault(_filter(node, scale), {})[axis] = Sampling(size, source, step)
    x = x if is_nearest or is_float(dtype) else node.cast(x, "float32")
    for kernel, chosen in samplings.items():
        x = resize(node.builder, x, chosen, kernel)
    if dtype_of(x) == dtype:
        return x
    limits = np.iinfo(dtype)
    return node.cast(op.minimum(op.maximum(op.round(x), like(x, limits.min)), like(x, limits.max)), dtype)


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


def _regions(node: Node, count: int) -> list[tuple[float, float]]:
    if (roi := node.array(1)) is None:
        raise ValueError("its input 'roi' must be a constant")
    return list(zip(roi[:count].tolist(), roi[count:].tolist(), strict=True))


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
    return (
        extent / size
        if is_static([extent, size])
        else as_index(extent).astype("float32") / as_index(size).astype("float32")
    )


def _source(
    transformation: str, given: float | None, region: tuple[float, float], index: PrimExpr, old: PrimExpr, new: PrimExpr
) -> PrimExpr:
    """The input's coordinate for an index of the output."""
    number = functools.partial(tirx.const, dtype=str(index.ty.dtype))
    scale, is_single = new / old if given is None else number(given), new < 2
    centre, gaps = (index + 0.5) / scale - 0.5, tirx.max(new - 1, number(1))
    low, high = map(number, region)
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
