"""Matmuls and convolutions that are not on tensor cores. Only the accumulator is wider than the operands."""

import functools
from collections.abc import Sequence

from tcsched._compiler.fallback.ir.indices import ONE, Index, in_range, index, less
from tcsched._compiler.fallback.ir.reductions import over_axes, reduce
from tcsched._compiler.fallback.ir.tensors import (
    Body,
    Elementwise,
    Gemm,
    Indices,
    Read,
    Tensor,
    broadcast,
    reshaped,
    size_of,
)
from tcsched._compiler.fallback.ir.values import TRUE, Value, all_of, cast, constant, is_float, itemsize, select
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall, replaced
from tcsched._compiler.fallback.operators.pooling import spatial_axes
from tcsched._compiler.graph.exprs import CONVOLUTIONS

_THINNEST_TILE = 8  # With fewer rows or columns than this, staging in shared memory saves nothing.
_SHORTEST_ROW = 32


def _accumulator(call: OperatorCall) -> str:
    dtypes = [call.dtype, *(arg.dtype for arg in call.args)]
    kind = "float" if any(map(is_float, dtypes)) else "int"
    return f"{kind}{64 if max(map(itemsize, dtypes)) == 8 else 32}"


def _is_thin(shape: Indices, axes: Sequence[int]) -> bool:
    return size_of([shape[axis] for axis in axes]).high < _THINNEST_TILE


def _product(a: Body, b: Body) -> Body:
    return lambda read, point: a(read, point) * b(read, point)


def _matmul(call: OperatorCall) -> Tensor:
    (left, right), dtype = call.args, _accumulator(call)
    batch = call.shape[: len(call.shape) - (len(left.shape) > 1) - (len(right.shape) > 1)]
    left = left if len(left.shape) > 1 else reshaped(left, (ONE, *left.shape))
    right = right if len(right.shape) > 1 else reshaped(right, (*right.shape, ONE))
    shape, depth, rank = (*batch, left.shape[-2], right.shape[-1]), left.shape[-1], len(batch)

    def a(read: Read, point: Indices) -> Value:
        return cast(read(left, broadcast((*point[:-2], point[-1]), left.shape)), dtype)

    def b(read: Read, point: Indices) -> Value:
        return cast(read(right, broadcast((*point[:rank], point[-1], point[-2]), right.shape)), dtype)

    of_right = (ONE,) * (len(shape) - len(right.shape)) + right.shape
    rows, columns = (*(axis for axis in range(rank) if of_right[axis] == 1), rank), (rank + 1,)
    if not _is_thin(shape, rows) and not _is_thin(shape, columns):
        return call.result(Gemm(shape, dtype, (depth,), rows, columns, a, b))
    if _is_thin(shape, columns) or _is_contiguous_along_depth(right):
        return call.result(reduce("add", (*shape, depth), 1, _product(a, b), serial=depth.high < _SHORTEST_ROW))
    product, depth_first = _product(a, b), (*shape[:-1], depth, shape[-1])
    terms = Elementwise(depth_first, dtype, lambda read, at: product(read, (*at[:-2], at[-1], at[-2])))
    return call.result(over_axes("add", terms, [rank + 1]))


def _is_contiguous_along_depth(right: Tensor) -> bool:
    """Whether it is a transpose, as the weight of a linear layer is."""
    probe = right.probe
    return any(at and at[-1] == probe.point[-2] for _, at in probe.reads)


def _convolution(transposed: bool, call: OperatorCall) -> Tensor:
    (image, weight), attrs, dtype = call.args, call.attrs, _accumulator(call)
    layout, kernel_layout, out_layout = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    strides, dilation, padding = (list(map(int, each)) for each in (attrs.strides, attrs.dilation, attrs.padding))
    letters = [layout[axis] for axis in spatial_axes(layout)]
    spatial_axes(kernel_layout + out_layout)
    groups, channel = int(attrs.groups), out_layout.index("C")
    inputs, outputs = image.shape[layout.index("C")] // groups, call.shape[channel] // groups
    # The loops: the result's axes, with its channels as group and O; then the taps and I, in the image's order.
    shape = replaced(call.shape, channel, index(groups), outputs)
    summed = layout.replace("N", "").replace("C", "I").lower()
    names = out_layout.replace("C", "GO") + summed
    depth = tuple(inputs if name == "i" else weight.shape[kernel_layout.index(name.upper())] for name in summed)

    def source(number: int, at: Index, tap: Index) -> tuple[Index, Value]:
        if not transposed:
            return at * strides[number] + tap * dilation[number] - padding[number], TRUE
        position, phase = divmod(at + padding[number] - tap * dilation[number], strides[number])
        return position, less(phase, 1)

    def a(read: Read, point: Indices) -> Value:
        at, guards = dict(zip(names, point, strict=True)), []
        at["C"] = at["G"] * inputs + at["i"]
        for number, letter in enumerate(letters):
            at[letter], in_phase = source(number, at[letter], at[letter.lower()])
            guards += [in_phase, in_range(at[letter], image.shape[layout.index(letter)])]
        element = cast(read(image, [at[letter] for letter in layout], all_of(*guards)), dtype)
        return select(all_of(*guards), element, constant(0, dtype))

    def b(read: Read, point: Indices) -> Value:
        at = dict(zip(names, point, strict=True))
        at["o"] = at["O"]
        grouped, per_group = ("i", inputs) if transposed else ("o", outputs)
        at[grouped] += at["G"] * per_group
        return cast(read(weight, [at[letter] for letter in kernel_layout.lower()]), dtype)

    pixels, filters = tuple(axis for axis in range(len(shape)) if names[axis] not in "GO"), (channel + 1,)
    if _is_thin(shape, filters):
        return call.result(reduce("add", shape + depth, len(depth), _product(a, b), serial=True))
    if out_layout.endswith("C"):
        return call.result(Gemm(shape, dtype, depth, pixels, filters, a, b))
    return call.result(Gemm(shape, dtype, depth, filters, pixels, b, a))


DEFINITIONS: dict[str, Definer] = {
    "matmul": _matmul,
    **{name: functools.partial(_convolution, name.endswith("transpose")) for name in CONVOLUTIONS},
}
