"""The kinds of tensor that operators are defined as. A schedule knows these, and no operator."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from tcsched._compiler.fallback.ir.indices import ONE, ZERO, Index, variable
from tcsched._compiler.fallback.ir.values import TRUE, Value, apply, constant, is_float, limits, value

Indices: TypeAlias = tuple[Index, ...]
_SLOW_OPERATIONS = frozenset(
    "acos acosh asin asinh atan atan2 atanh cos cosh erf log log1p power sin sinh tan tanh".split()  # noqa: SIM905
)


class Read(Protocol):
    """Gives an element. Where `guard` is false the indices may be out of bounds, and the result means nothing."""

    def __call__(self, tensor: "Tensor", indices: Sequence[Index], guard: Value = TRUE) -> Value: ...


Body: TypeAlias = Callable[[Read, Indices], Value]


def size_of(shape: Sequence[Index]) -> Index:
    return math.prod(shape, start=ONE)


def flatten(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    offset = ZERO
    for position, extent in zip(indices, shape, strict=True):
        offset = offset * extent + position
    return offset


def unflatten(offset: Index, shape: Sequence[Index]) -> Indices:
    indices = [ZERO] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(axes):
        offset, indices[axis] = (ZERO, offset) if axis == axes[0] else divmod(offset, shape[axis])
    return tuple(indices)


def reindex(indices: Sequence[Index], shape: Sequence[Index], target: Sequence[Index]) -> Indices:
    """The same element's indices after a reshape to `target`. Only axes that are split or merged are divided."""
    if tuple(shape) == tuple(target):
        return tuple(indices)
    sizes = {size_of(target[:end]): end for end in range(1, len(target))}
    result: list[Index] = []
    start = 0
    for end in range(1, len(shape) + 1):
        stop = len(target) if end == len(shape) else sizes.get(size_of(shape[:end]), 0)
        if stop > len(result):
            result += unflatten(flatten(indices[start:end], shape[start:end]), target[len(result) : stop])
            start = end
    return tuple(result) if shape else (ZERO,) * len(target)


@dataclass(frozen=True)
class Probe:
    """What a tensor's definition does at an arbitrary point of its loops."""

    reads: list[tuple["Tensor", Indices]]
    point: Indices
    operations: int  # of arithmetic, which moving and widening are not
    is_slow: bool  # One of them takes dozens of instructions.


@dataclass(eq=False)
class Tensor:
    """As this class, one that is in memory already."""

    shape: Indices
    dtype: str
    origin: int = field(default=-1, kw_only=True)  # the position of the binding that defines it
    always_stored: bool = field(default=False, kw_only=True)

    @functools.cached_property
    def size(self) -> Index:
        return size_of(self.shape)

    @property
    def computed_shape(self) -> Indices:
        """The elements that threads compute."""
        return self.shape

    @property
    def domain(self) -> Indices:
        """The extents of all its loops."""
        return self.shape

    def at(self, read: Read, point: Indices) -> Sequence[Value]:
        """What it computes at a point of its domain."""
        return ()

    @functools.cached_property
    def probe(self) -> Probe:
        reads: dict[tuple[Tensor, Indices], None] = {}

        def record(tensor: Tensor, indices: Sequence[Index], guard: Value = TRUE) -> Value:
            if tensor is IS_IN_BOUNDS:
                return TRUE
            reads[tensor, tuple(indices)] = None
            return placeholder(tensor.dtype)

        point = tuple(map(variable, self.domain))
        operations = [each.op for each in walk(self.at(record, point)) if _is_arithmetic(each)]
        return Probe(list(reads), point, len(operations), not _SLOW_OPERATIONS.isdisjoint(operations))

    @functools.cached_property
    def sources(self) -> list["Tensor"]:
        return list(dict.fromkeys(tensor for tensor, _ in self.probe.reads))


# Reading it gives the guard under which the reader itself was read, which is false for a lane of padding.
IS_IN_BOUNDS = Tensor((), "bool")


def placeholder(dtype: str) -> Value:
    return Value("placeholder", dtype, ())


def walk(roots: Sequence[Value], known: Callable[[Value], bool] = lambda _: False) -> Iterator[Value]:
    """Each value that `roots` depend on, once, without looking into those that are `known`."""
    seen, pending = set(), list(reversed(roots))
    while pending:
        each = pending.pop()
        if each in seen or known(each):
            continue
        seen.add(each)
        yield each
        for arg in reversed(each.args):
            if isinstance(arg, Value):
                pending.append(arg)
            elif isinstance(arg, Index):
                pending += arg.factors()


def _is_arithmetic(x: Value) -> bool:
    if x.op == "cast":
        return x.dtype not in ("float32", "float64", "int32", "int64") and x.args[0].op != "constant"
    if x.dtype == "index" or x.op in ("placeholder", "constant", "index", "not_negative", "after", "set_flag"):
        return False
    return not x.op.startswith("logical") and not (x.op == "select" and x.args[0].op != "placeholder")


@dataclass(eq=False)
class Elementwise(Tensor):
    """Each element is an expression of other tensors' elements, at any indices."""

    body: Body
    is_reshape: bool = False
    always_inlined: bool = False  # its sources are far smaller than it is

    def at(self, read: Read, point: Indices) -> Sequence[Value]:
        return (self.body(read, point),)


@dataclass(eq=False)
class Reduction(Tensor):
    """`term` over `axes` of `extents`, combined in any order. The other axes are its shape."""

    combiner: str  # "add", "multiply", "maximum" or "minimum"
    extents: Indices
    axes: tuple[int, ...]
    term: Body

    @property
    def domain(self) -> Indices:
        return self.extents

    def at(self, read: Read, point: Indices) -> Sequence[Value]:
        return (self.term(read, point),)


@dataclass(frozen=True, eq=False)
class Loop:
    """Accumulators that are updated in order, for each tap of a window."""

    window: Indices
    initial: Callable[[Read, Indices], Sequence[Value]]
    step: Callable[[Read, Indices, Indices, Sequence[Value]], Sequence[Value]]  # of element, tap and accumulators
    # If given, an element takes only its first so many taps, one thread takes one element, and nothing is unrolled.
    trips: Callable[[Read, Indices], Index] | None = None


@dataclass(eq=False)
class Window(Tensor):
    """Each element is what one of a loop's accumulators ends as."""

    loop: Loop
    accumulator: int = 0

    @property
    def domain(self) -> Indices:
        return self.computed_shape + self.loop.window

    def at(self, read: Read, point: Indices) -> Sequence[Value]:
        element, tap = point[: len(self.shape)], point[len(self.shape) :]
        initial = self.loop.initial(read, element)
        trips = self.loop.trips(read, element).factors() if self.loop.trips else ()
        return (*initial, *trips, *self.loop.step(read, element, tap, [placeholder(each.dtype) for each in initial]))


@dataclass(eq=False, kw_only=True)
class Permutation(Window):
    """The elements of `source`, each stored where its thread's loop decides. No two may go to the same place."""

    source: Tensor
    # Of an element's indices and the loop's accumulator: its indices in the result, and whether it is kept.
    destination: Callable[[Indices, Value], tuple[Indices, Value]]

    @property
    def computed_shape(self) -> Indices:
        return self.source.shape

    def at(self, read: Read, point: Indices) -> Sequence[Value]:
        return (*super().at(read, point), read(self.source, point[: len(self.shape)]))


@dataclass(eq=False)
class Gemm(Tensor):
    """The sum of a × b over `depth`, whose indices follow the element's. Axes that are not listed are the batch."""

    depth: Indices
    rows: tuple[int, ...]  # the axes that `b` does not depend on
    columns: tuple[int, ...]  # the axes that `a` does not depend on
    a: Body
    b: Body

    @property
    def domain(self) -> Indices:
        return self.shape + self.depth

    def at(self, read: Read, point: Indices) -> Sequence[Value]:
        return self.a(read, point), self.b(read, point)


def identity_of(combiner: str, dtype: str) -> Value:
    low, high = limits(dtype)
    return constant({"add": 0, "multiply": 1, "maximum": low, "minimum": high}[combiner], dtype)


def combine(combiner: str, total: Value, term: Value) -> Value:
    if combiner == "add" and term.op == "multiply" and is_float(term.dtype):
        return value("fma", term.dtype, *term.args, total)
    return apply(combiner, total, term)


def reshaped(x: Tensor, shape: Sequence[Index]) -> Tensor:
    new = tuple(shape)
    return Elementwise(new, x.dtype, lambda read, at: read(x, reindex(at, new, x.shape)), is_reshape=True)


def broadcast(at: Sequence[Index], shape: Sequence[Index]) -> Indices:
    """The indices in an operand of this shape, by NumPy's rule."""
    return tuple(ZERO if extent == 1 else i for i, extent in zip(at[len(at) - len(shape) :], shape, strict=True))


def mapped(dtype: str, function: Callable[..., Value], *operands: Tensor, shape: Indices | None = None) -> Tensor:
    """`function` of each element of the operands, which are broadcast to `shape` or else to the first's."""

    def body(read: Read, at: Indices) -> Value:
        return function(*(read(each, broadcast(at, each.shape)) for each in operands))

    return Elementwise(operands[0].shape if shape is None else shape, dtype, body)
