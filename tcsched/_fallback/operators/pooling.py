"""Max, average and adaptive pooling, of any rank and in any layout."""

import functools
from collections.abc import Callable, Sequence

from tcsched._fallback.ir.from_tir import Untranslatable
from tcsched._fallback.ir.indices import ONE, Index, as_value, index, less, maximum, minimum
from tcsched._fallback.ir.reductions import mean, reduce
from tcsched._fallback.ir.tensors import Elementwise, Indices, Read, Tensor, identity_of, size_of
from tcsched._fallback.ir.values import Value, all_of, cast, select, widened
from tcsched._fallback.operators.call import Call, Definer

# Of a spatial axis's number, an output position and a tap: the input position, and whether that counts.
_Source = Callable[[int, Index, Index], tuple[Index, Value]]


def spatial_axes(layout: str) -> list[int]:
    if not (layout.isalpha() and layout.isupper()):
        raise Untranslatable("a layout that splits an axis into blocks")
    return [layout.index(letter) for letter in "DHW" if letter in layout]


def inside(position: Index, extent: Index) -> Value:
    return all_of(less(-1, position), less(position, extent))


def _axes(call: Call) -> list[int]:
    if call.attrs.out_layout != call.attrs.layout:
        raise Untranslatable("a change of layout")
    return spatial_axes(call.attrs.layout)


def _pooled(combiner: str, call: Call, window: Sequence[Index], source: _Source) -> Tensor:
    x, axes, rank = call.args[0], _axes(call), len(call.shape)

    def term(read: Read, point: Indices) -> Value:
        at, guards = list(point[:rank]), []
        for number, axis in enumerate(axes):
            at[axis], counts = source(number, point[axis], point[rank + number])
            guards.append(counts)
        element = widened(read(x, at, all_of(*guards)))
        return select(all_of(*guards), element, identity_of(combiner, element.dtype))

    return reduce(combiner, call.shape + tuple(window), len(axes), term, serial=True)


def _averaged(call: Call, total: Tensor, count: Callable[[int, Index], Index]) -> Tensor:
    axes = _axes(call)

    def body(read: Read, at: Indices) -> Value:
        taps = size_of([count(number, at[axis]) for number, axis in enumerate(axes)])
        return cast(read(total, at) / as_value(maximum(taps, 1), total.dtype), call.dtype)

    return Elementwise(call.shape, call.dtype, body)


def _pool(combiner: str, call: Call) -> Tensor:
    attrs, extents = call.attrs, [call.args[0].shape[axis] for axis in _axes(call)]
    sizes, strides, dilation, padding = (
        list(map(int, each)) for each in (attrs.pool_size, attrs.strides, attrs.dilation, attrs.padding)
    )

    def source(number: int, at: Index, tap: Index) -> tuple[Index, Value]:
        position = at * strides[number] + tap * dilation[number] - padding[number]
        return position, inside(position, extents[number])

    def count(number: int, at: Index) -> Index:
        """With `ceil_mode` a window may pass the end of the padding, and that part never counts."""
        before, after = padding[number :: len(sizes)] if attrs.count_include_pad else (0, 0)
        start, step = source(number, at, index(0))[0], dilation[number]
        first = maximum((step - 1 - before - start) // step, 0)
        return maximum(minimum((extents[number] + after - 1 - start) // step + 1, sizes[number]) - first, 0)

    total = _pooled(combiner, call, list(map(index, sizes)), source)
    return _averaged(call, total, count) if combiner == "add" else call.result(total)


def _adaptive_pool(call: Call) -> Tensor:
    axes = _axes(call)
    given, wanted = ([shape[axis] for axis in axes] for shape in (call.args[0].shape, call.shape))
    if size_of(wanted) == ONE:
        return call.result(mean(call.args[0], axes))

    def start(number: int, at: Index) -> Index:
        return at * given[number] // wanted[number]

    def count(number: int, at: Index) -> Index:
        return ((at + 1) * given[number] + wanted[number] - 1) // wanted[number] - start(number, at)

    def source(number: int, at: Index, tap: Index) -> tuple[Index, Value]:
        return start(number, at) + tap, less(tap, count(number, at))

    window = [n // m if n % m == 0 else n // m + 2 for n, m in zip(given, wanted, strict=True)]
    return _averaged(call, _pooled("add", call, window, source), count)


DEFINITIONS: dict[str, Definer] = {
    f"nn.{kind}_pool{rank}d": definer
    for rank in (1, 2, 3)
    for kind, definer in (
        ("max", functools.partial(_pool, "maximum")),
        ("avg", functools.partial(_pool, "add")),
        ("adaptive_avg", _adaptive_pool),
    )
}
