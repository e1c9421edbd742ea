"""Padding with a constant, or with the tensor's own values."""

from collections.abc import Sequence

from tvm import relax, tirx

from tcsched._compiler.frontend.ops.compute import as_index, clamped, compute
from tcsched._compiler.frontend.ops.tensors import expanded, scalar
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_float, is_static, simplified, size_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor


def pad(x: Expr, widths: Sequence[tuple[Dim, Dim]], mode: str = "constant", value: float | Expr = 0) -> Expr:
    """`widths` has what goes before and after each axis; a negative one crops.

    `mode` is "constant", "reflect", "edge" or "wrap". `value` is a number, or a tensor with no axes.
    """
    extents, dtype = dims_of(x), dtype_of(x)
    changed = [axis for axis, pair in enumerate(widths) if not all(same_extent(width, 0) for width in pair)]
    if not changed:
        return x
    flat, is_number = [width for pair in widths for width in pair], isinstance(value, int | float)
    fill = scalar(value, dtype) if is_number else value
    shape = [simplified(extent + before + after) for extent, (before, after) in zip(extents, widths, strict=True)]
    if same_extent(size_of(extents), 0):
        return expanded(fill, shape)
    # Relax holds the value as a float.
    is_plain = is_number and dtype != "bool" and (value == 0 or (is_float(dtype) and abs(value) < 2**15))
    if mode == "constant" and is_plain and is_static(flat) and min(flat) >= 0:
        return emit(relax.op.nn.pad(x, flat, "constant", float(value)))

    def element(index: list[PrimExpr], x: Tensor, *fill: Tensor) -> PrimExpr:
        source, inside = list(index), []
        for axis in changed:
            at, extent = index[axis] - widths[axis][0], as_index(extents[axis])
            source[axis] = _SOURCES[mode](at, extent)
            inside += [at >= 0, at < extent]
        return tirx.if_then_else(tirx.all(*inside), x(*source), fill[0]()) if fill else x(*source)

    return compute(f"pad_{mode}", shape, element, *([x, fill] if mode == "constant" else [x]))


def _reflected(index: PrimExpr, extent: PrimExpr) -> PrimExpr:
    period = tirx.max(2 * extent - 2, as_index(1))
    return tirx.min(index % period, period - index % period)


_SOURCES = {"constant": clamped, "edge": clamped, "reflect": _reflected, "wrap": tirx.floormod}
