"""Running sums, products and extremes, and sampling. TVM's CUDA kernels for scans and sampling have races.

Each element combines those before it in its chunk. The chunks' totals are scanned in the same way.
"""

import functools

from tcsched._compiler.fallback.ir.indices import ZERO, ceil_div, index, less, subscript
from tcsched._compiler.fallback.ir.reductions import reduce
from tcsched._compiler.fallback.ir.tensors import Elementwise, Indices, Read, Tensor, identity_of, mapped, reshaped
from tcsched._compiler.fallback.ir.values import Value, accumulator_dtype, apply, cast, select, widened
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall, replaced
from tcsched._compiler.fallback.operators.searching import element_at, search

_CHUNK = 32
# Up to this length, and so many terms in all of the tensor, one stage takes a GPU no longer than a launch does.
_LONGEST_IN_ONE_STAGE, _MOST_TERMS_IN_ONE_STAGE = 512, 2**22
_MOST_LEVELS = 4


def scanned(combiner: str, x: Tensor, axis: int, exclusive: bool = False, levels: int = _MOST_LEVELS) -> Tensor:
    length = x.shape[axis]
    is_small = length.high <= _LONGEST_IN_ONE_STAGE and x.size.high * length.high <= _MOST_TERMS_IN_ONE_STAGE
    is_last = levels == 1 or length.high <= _CHUNK or is_small
    chunk = length if is_last else index(_CHUNK)

    def element(read: Read, at: Indices, counts: Value) -> Value:
        return select(counts, read(x, at, counts), identity_of(combiner, x.dtype))

    def earlier(read: Read, point: Indices) -> Value:
        position = (ZERO if is_last else point[axis] // chunk * chunk) + point[-1]
        return element(read, replaced(point[:-1], axis, position), less(position, point[axis] + (not exclusive)))

    def in_chunk(read: Read, point: Indices) -> Value:
        position = point[axis] * chunk + point[-1]
        return element(read, replaced(point[:-1], axis, position), less(position, length))

    within = reduce(combiner, (*x.shape, chunk), 1, earlier, serial=True)
    if is_last:
        return within
    totals = reduce(combiner, (*replaced(x.shape, axis, ceil_div(length, _CHUNK)), chunk), 1, in_chunk, serial=True)
    before = scanned(combiner, totals, axis, True, levels - 1)
    return Elementwise(
        x.shape,
        x.dtype,
        lambda read, at: apply(combiner, read(before, replaced(at, axis, at[axis] // chunk)), read(within, at)),
    )


def _scan(combiner: str, call: OperatorCall) -> Tensor:
    x, dtype = call.args[0], accumulator_dtype(call.dtype)
    is_flat = call.attrs.axis is None or not x.shape
    x, axis = (reshaped(x, [x.size]), 0) if is_flat else (x, call.axes(call.attrs.axis)[0])
    wide = mapped(dtype, lambda each: cast(each, dtype), x)
    return call.result(scanned(combiner, wide, axis, bool(call.attrs.exclusive)))


def _running_extreme(combiner: str, call: OperatorCall) -> Tensor:
    x, axis = call.args
    return call.result(scanned(combiner, mapped(accumulator_dtype(x.dtype), widened, x), axis.constant))


def _sample(call: OperatorCall) -> Tensor:
    """The first position at which the chosen row's running total is above the uniform number, or else the last."""
    probabilities, uniform, rows = call.args
    (batch, length), dtype = probabilities.shape, accumulator_dtype(probabilities.dtype)
    totals = scanned("add", mapped(dtype, widened, probabilities), 1)

    def is_before(read: Read, at: Indices, position: Value) -> Value:
        total = element_at(read, totals, (subscript(read(rows, at), batch), ZERO), 1, position)
        return apply("less_equal", total, cast(read(uniform, at), dtype))

    return call.result(search(call.shape, length - 1, is_before))


DEFINITIONS: dict[str, Definer] = {
    "cumsum": functools.partial(_scan, "add"),
    "cumprod": functools.partial(_scan, "multiply"),
    "multinomial_from_uniform": _sample,
    "cummax": functools.partial(_running_extreme, "maximum"),
    "cummin": functools.partial(_running_extreme, "minimum"),
}
