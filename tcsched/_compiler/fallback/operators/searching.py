"""Binary searches, a thread for each."""

from collections.abc import Callable

from tcsched._compiler.fallback.ir.indices import ZERO, Index, as_value, choose, index, less, subscript
from tcsched._compiler.fallback.ir.tensors import Indices, Loop, Read, Tensor, Window
from tcsched._compiler.fallback.ir.values import Value, all_of, any_of, apply, is_nan, negated, select
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall, replaced

_DYNAMIC_STEPS = (32, 24, 20, 16, 12, 8)  # A search of a dynamic length takes the fewest of these that are enough.


def ascending(first: Value, second: Value) -> Value:
    """Whether the first may stay before the second. NaN is the greatest value."""
    return any_of(apply("less_equal", first, second), is_nan(second))


def position_dtype(length: Index) -> str:
    return "int32" if length.high < 2**30 else "int64"


def element_at(read: Read, x: Tensor, at: Indices, axis: int, position: Value) -> Value:
    return read(x, replaced(at, axis, subscript(position, x.shape[axis])), less(0, x.shape[axis]))


def search(shape: Indices, length: Index, is_before: Callable[[Read, Indices, Value], Value]) -> Tensor:
    """For each element, the first position of which `is_before(read, at, position)` is false, or else `length`."""
    dtype = position_dtype(length)

    def step(read: Read, at: Indices, _: Indices, ends: tuple[Value, ...]) -> list[Value]:
        low, high = ends
        middle = apply("right_shift", low + high, 1)
        goes_up = all_of(apply("less", low, high), is_before(read, at, middle))
        return [select(goes_up, middle + 1, low), select(goes_up, high, middle)]

    ends = [as_value(ZERO, dtype), as_value(length, dtype)]
    most = length.high.bit_length()
    steps = index(most)
    for enough in (each for each in _DYNAMIC_STEPS if each < most):
        steps = choose(less(length, 2**enough), index(enough), steps)
    loop = Loop((index(most),), lambda *_: ends, step, lambda *_: steps)  # type: ignore[arg-type]
    return Window(shape, dtype, loop)


def count_before(ordered: Tensor, shape: Indices, is_before: Callable[[Read, Indices, Value], Value]) -> Tensor:
    """Of how many elements along the last axis of `ordered`, `is_before(read, at, element)` holds.

    Its other axes are the leading ones of `shape`.
    """
    axis = len(ordered.shape) - 1

    def test(read: Read, at: Indices, position: Value) -> Value:
        return is_before(read, at, element_at(read, ordered, at[:axis], axis, position))

    return search(shape, ordered.shape[-1], test)


def _bucketize(call: OperatorCall) -> Tensor:
    x, boundaries = call.args

    def is_before(read: Read, at: Indices, boundary: Value) -> Value:
        return ascending(boundary, read(x, at)) if call.attrs.right else negated(ascending(read(x, at), boundary))

    return call.result(count_before(boundaries, x.shape, is_before))


def _search_sorted(call: OperatorCall) -> Tensor:
    """PyTorch's, in which a search moves up wherever either value is NaN."""
    ordered, x, right = call.args

    def is_before(read: Read, at: Indices, element: Value) -> Value:
        return negated(apply("less" if right == 1 else "less_equal", read(x, at), element))

    return call.result(count_before(ordered, x.shape, is_before))


DEFINITIONS: dict[str, Definer] = {"bucketize": _bucketize, "searchsorted": _search_sorted}
