"""Pooling."""

import functools
from collections.abc import Callable

from tvm import tirx
from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters.convolution import WINDOW, padding, per_axis, spans
from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.node import Converter, Node, in_float32
from tcsched._compiler.frontend.ops import arithmetic, pooling
from tcsched._compiler.frontend.ops.compute import clamped, compute
from tcsched._compiler.frontend.ops.indexing import scatter_elements
from tcsched._compiler.frontend.ops.reductions import reduce
from tcsched._compiler.frontend.ops.tensors import expanded, like
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, simplified, size_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor


def _pool_windows(node: Node) -> list[pooling.Window]:
    return _windows(node, dims_of(node.tensor(0))[2:], node.attributes["kernel_shape"])


def _windows(node: Node, image: list[Dim], kernel: list[int]) -> list[pooling.Window]:
    strides, dilations = (per_axis(node, key, len(image)) for key in ("strides", "dilations"))
    windows = []
    by_axis = zip(image, kernel, spans(node, kernel), strides, padding(node, image, kernel), dilations, strict=True)
    for extent, taps, span, stride, (before, after), dilation in by_axis:
        last = (extent + before + after - span) // stride
        if node.attributes.get("ceil_mode"):
            # A window that would start in the padding at the end is left out.
            latest = extent + before + min(after - span + stride - 1, -1) if isinstance(after, int) else extent - 1
            last = latest // stride
        if isinstance(last, int) and last < 0:
            raise ValueError("its kernel is larger than its padded input")
        windows.append(pooling.Window(simplified(last + 1), taps, stride, before, after, dilation))
    return windows


def _max_pool(node: Node) -> list[Expr]:
    x, windows = node.tensor(0), _pool_windows(node)
    result = pooling.max_pool(x, windows)
    if not node.uses(1):
        return [result]
    _, channels, *image = dims_of(x)

    def in_whole_tensor(index: list[PrimExpr], offsets: Tensor) -> PrimExpr:
        offset = offsets(*index)
        if node.attributes.get("storage_order"):
            along = [offset // size_of(image[axis + 1 :]) % extent for axis, extent in enumerate(image)]
            offset = sum(at * size_of(image[:axis]) for axis, at in enumerate(along))
        return (index[0] * channels + index[1]) * size_of(image) + offset

    offsets = pooling.max_pool_indices(x, result, windows)
    return [result, compute("pool_offsets", dims_of(result), in_whole_tensor, offsets)]


def average_pool(node: Node) -> Expr:
    """As in PyTorch and onnxruntime, the taps that a ceil mode puts beyond the padding are not counted.

    ONNX's reference counts them. PyTorch has no dilated pool to settle that case, so it is refused.
    """
    x, windows, counts_padding = node.tensor(0), _pool_windows(node), bool(node.attributes["count_include_pad"])
    for extent, window in zip(dims_of(x)[2:], windows, strict=True):
        last_tap = (window.size - 1) * window.stride - window.before + (window.kernel - 1) * window.dilation
        is_disputed = counts_padding and window.dilation > 1 and node.attributes.get("ceil_mode")
        if is_disputed and not node.relations.proves_not_negative(extent + window.after - 1 - last_tap):
            raise ValueError("ONNX and onnxruntime disagree on the average of a dilated window that passes the padding")
    return pooling.average_pool(x, windows, counts_padding)


def global_pool(kind: str, node: Node, x: Expr | None = None) -> Expr:
    x = node.tensor(0) if x is None else x
    return reduce(kind, x, range(2, x.ty.ndim), keep=True)


def _lp(add_up: Callable[[Node, Expr], Expr], attributes: str) -> Converter:
    @in_float32
    def convert(node: Node) -> Expr:
        x, p = node.tensor(0), node.attributes["p"]
        total = add_up(node, arithmetic.power(emit(op.abs(x)), like(x, p)))
        return arithmetic.power(total, like(x, 1 / p))

    return Converter(convert, attributes)


def _max_unpool(node: Node) -> Expr:
    x, indices, kernel = node.tensor(0), node.tensor(1), node.attributes["kernel_shape"]
    shape, rank = dims_of(x), len(kernel)
    pads = per_axis(node, "pads", 2 * rank, 0)
    for axis, (taps, stride) in enumerate(zip(kernel, per_axis(node, "strides", rank), strict=True)):
        shape[axis + 2] = simplified((shape[axis + 2] - 1) * stride + taps - pads[axis] - pads[axis + rank])
    shape = shape if node.value(2) is None else node.extents(2)
    zeros = expanded(like(x, 0), [size_of(shape)])
    indices, x = (reshape(node, each, [size_of(dims_of(x))]) for each in (indices, x))
    return reshape(node, scatter_elements(zeros, indices, x, 0), shape)


@in_float32
def _columns_to_image(node: Node) -> Expr:
    """Each pixel adds up the taps of the windows that cover it."""
    image, kernel = node.argument("image_shape", 1) or [], node.argument("block_shape", 2) or []
    windows = _windows(node.as_op("Col2Im", [], auto_pad="NOTSET"), image, kernel)
    batch, rows, _ = dims_of(node.tensor(0))
    channels, counts = simplified(rows // size_of(kernel)), [window.size for window in windows]
    columns = reshape(node, node.tensor(0), [batch, channels, *kernel, *counts])

    def term(index: list[PrimExpr], columns: Tensor) -> PrimExpr:
        pixel, taps, numbers, covers = index[2 : 2 + len(image)], index[2 + len(image) :], [], []
        for at, tap, window in zip(pixel, taps, windows, strict=True):
            start = at + window.before - tap * window.dilation
            numbers.append(clamped(start // window.stride, window.size))
            covers.append(tirx.EQ(numbers[-1] * window.stride, start))
        return tirx.Select(tirx.all(*covers), columns(*index[:2], *taps, *numbers), tirx.const(0, columns.dtype))

    return compute("col2im", [batch, channels, *image], term, columns, over=kernel)


CONVERTERS = {
    "AveragePool": Converter(average_pool, f"{WINDOW} ceil_mode count_include_pad"),
    "Col2Im": Converter(_columns_to_image, "dilations pads strides"),
    "GlobalAveragePool": Converter(functools.partial(global_pool, "mean")),
    "GlobalLpPool": _lp(functools.partial(global_pool, "sum"), "p"),
    "GlobalMaxPool": Converter(functools.partial(global_pool, "max")),
    "LpPool": _lp(lambda node, x: pooling.sum_pool(x, _pool_windows(node)), f"{WINDOW} ceil_mode p"),
    "MaxPool": Converter(_max_pool, f"{WINDOW} ceil_mode storage_order"),
    "MaxUnpool": Converter(_max_unpool, "kernel_shape pads strides"),
}
