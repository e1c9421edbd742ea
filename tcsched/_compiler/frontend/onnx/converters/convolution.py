"""Convolutions, and the padding that they share with pooling."""

from collections.abc import Sequence

from tvm.relax import op

from tcsched._compiler.frontend.onnx.node import Converter, Node
from tcsched._compiler.frontend.ops.padding import pad
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, is_static, simplified
from tcsched._tvm.aliases import Dim, Expr

WINDOW = "auto_pad dilations kernel_shape pads strides"


def per_axis(node: Node, key: str, rank: int, default: int = 1) -> list[int]:
    return list(node.attributes.get(key) or [default] * rank)


def spans(node: Node, kernel: Sequence[Dim]) -> list[Dim]:
    """How far a window reaches along each axis."""
    return [(taps - 1) * step + 1 for taps, step in zip(kernel, per_axis(node, "dilations", len(kernel)), strict=True)]


def padding(node: Node, image: Sequence[Dim], kernel: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """What goes before and after each spatial axis."""
    rank, mode = len(image), node.attributes["auto_pad"]
    if mode in ("NOTSET", "VALID", ""):
        pads = [0] * 2 * rank if mode == "VALID" else per_axis(node, "pads", 2 * rank, 0)
        return list(zip(pads[:rank], pads[rank:], strict=True))
    axes = zip(image, spans(node, kernel), per_axis(node, "strides", rank), strict=True)
    totals = [node.relations.at_least_zero(span - 1 - (extent - 1) % stride) for extent, span, stride in axes]
    return _halved(totals, more_at_end={"SAME_UPPER": True, "SAME_LOWER": False}[mode])


def _halved(totals: Sequence[Dim], *, more_at_end: bool) -> list[tuple[Dim, Dim]]:
    pairs = [(simplified(total // 2), simplified(total - total // 2)) for total in totals]
    return pairs if more_at_end else [(more, less) for less, more in pairs]


def _flat(widths: Sequence[tuple[Dim, Dim]]) -> list[Dim]:
    return [pair[side] for side in (0, 1) for pair in widths]


def _operands(node: Node) -> tuple[Expr, Expr, dict[str, object]]:
    x, weight = node.tensor(0), node.tensor(1)
    rank, kernel = x.ty.ndim - 2, dims_of(weight)[2:]
    if not 1 <= rank <= 3:
        raise ValueError("it must have one, two or three spatial axes")
    if list(node.attributes.get("kernel_shape", kernel)) != kernel:
        raise ValueError("its kernel_shape is not that of its weights")
    strides, dilations = (per_axis(node, key, rank) for key in ("strides", "dilations"))
    return x, weight, {"strides": strides, "dilation": dilations, "groups": node.attributes["group"]}


def _with_bias(node: Node, result: Expr) -> Expr:
    result, bias = emit(result), node.tensor(2)
    if any(isinstance(extent, int) and extent < 0 for extent in dims_of(result)):
        raise ValueError("its kernel is larger than its padded input")
    return result if bias is None else emit(result + op.reshape(bias, [1, -1] + [1] * (result.ty.ndim - 2)))


def convolve(node: Node) -> Expr:
    x, weight, options = _operands(node)
    widths = padding(node, dims_of(x)[2:], dims_of(weight)[2:])
    for extent, pair, span in zip(dims_of(x)[2:], widths, spans(node, dims_of(weight)[2:]), strict=True):
        if not isinstance(extent, int):
            node.relations.require_not_negative(extent + sum(pair) - span)
    if not is_static(_flat(widths)) or min(_flat(widths)) < 0:
        x, widths = pad(x, [(0, 0), (0, 0), *widths]), [(0, 0)] * len(widths)
    return _with_bias(node, getattr(op.nn, f"conv{len(widths)}d")(x, weight, padding=_flat(widths), **options))


def _transposed(node: Node) -> Expr:
    x, weight, options = _operands(node)
    image, mode = dims_of(x)[2:], node.attributes["auto_pad"]
    rank = len(image)
    strides, extras = per_axis(node, "strides", rank), per_axis(node, "output_padding", rank, 0)
    axes = zip(image, strides, spans(node, dims_of(weight)[2:]), extras, strict=True)
    whole = [(extent - 1) * stride + span + extra for extent, stride, span, extra in axes]
    if "output_shape" in node.attributes or mode.startswith("SAME"):
        stretched = [extent * stride for extent, stride in zip(image, strides, strict=True)]
        wanted = node.attributes.get("output_shape", stretched)[-rank:]
        totals = [simplified(own - size) for own, size in zip(whole, wanted, strict=True)]
        if not is_static(totals):
            raise ValueError("it has an output_shape, so its input's image must be fixed")
        extras = [extra - min(total, 0) for extra, total in zip(extras, totals, strict=True)]
        widths = _halved([max(total, 0) for total in totals], more_at_end=mode == "SAME_UPPER")
    else:
        widths = padding(node, image, dims_of(weight)[2:])
    # TVM takes an output padding only below the stride. More of it cancels the padding at the end, and then is zeros.
    beyond = [0 if extra < stride else extra for extra, stride in zip(extras, strides, strict=True)]
    zeros = [(0, max(extra - after, 0)) for (_, after), extra in zip(widths, beyond, strict=True)]
    widths = [(before, max(after - extra, 0)) for (before, after), extra in zip(widths, beyond, strict=True)]
    extras = [extra - taken for extra, taken in zip(extras, beyond, strict=True)]
    convolution = getattr(op.nn, f"conv{rank}d_transpose")
    result = emit(convolution(x, weight, padding=_flat(widths), output_padding=extras, **options))
    return _with_bias(node, pad(result, [(0, 0), (0, 0), *zeros]))


CONVERTERS = {
    "Conv": Converter(convolve, f"{WINDOW} group"),
    "ConvTranspose": Converter(_transposed, f"{WINDOW} group output_padding output_shape"),
}
