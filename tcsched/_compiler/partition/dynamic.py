"""Dynamic axes: their ranges, and the few sizes that kernels are chosen for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._base.sizes import NOMINAL_AXIS
from tcsched._compiler.graph.attributes import LOWER_BOUNDS, UPPER_BOUNDS
from tcsched._compiler.graph.exprs import analyzer_for, axis_names, shape_of, with_axes
from tcsched._compiler.graph.rewrite import public_functions
from tcsched._compiler.partition.match import Match
from tcsched._compiler.partition.variants import Grid
from tcsched._search.strategy.reuse import pitch_keys
from tcsched._tvm.aliases import Dim
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.records import MAX_EXTENT, Workload

_SMALLEST_TILE = 16
# How far an extent with no upper bound is expected to grow. Kernels stay right beyond it.
_BATCH_GROWTH, _LONE_EXTENT_GROWTH, _SEQUENCE_GROWTH = 64, 256, 32
_SMALL_IMAGE, _LARGE_IMAGE = 64, 1024  # the sides that are expected of an image with no bounds
# Variants are compared at about this many sizes, which end here unless an extent's bound comes first.
_GRID_POINTS = 64
_MOST_IMAGES, _MOST_ROWS, _LONGEST_SEQUENCE = 128, 16384, 4096


@dataclass(frozen=True)
class AxisRanges:
    """The bounds of a model's dynamic axes, by name."""

    lowest: Mapping[str, int]
    highest: Mapping[str, int]
    of_inputs: frozenset[str] = frozenset()  # the others depend on the model's data

    @classmethod
    def of(cls, mod: tvm.IRModule) -> "AxisRanges":
        """Functions may give one name to different axes, so its range covers them all."""
        functions = list(public_functions(mod).values())
        if len(functions) == 1:
            return cls.of_function(functions[0])
        lows: dict[str, list[Any]] = defaultdict(list)
        highs: dict[str, list[Any]] = defaultdict(list)
        are_inputs: dict[str, list[bool]] = defaultdict(list)
        for function in functions:
            own = cls.of_function(function)
            for name in (axis.name for axis in relax.analysis.defined_symbolic_vars(function)):
                lows[name].append(own.lowest.get(name))
                highs[name].append(own.highest.get(name))
                are_inputs[name].append(name in own.of_inputs)
        return cls(
            {name: min(ends) for name, ends in lows.items() if None not in ends},
            {name: max(ends) for name, ends in highs.items() if None not in ends},
            frozenset(name for name, each in are_inputs.items() if all(each)),
        )

    @classmethod
    def of_function(cls, function: relax.Function) -> "AxisRanges":
        def bounds(key: str) -> dict[str, int]:
            return {str(name): int(end) for name, end in function.attrs.get(key, {}).items()}

        dims = [dim for param in function.params for dim in shape_of(param) or ()]
        of_inputs = frozenset(name for dim in dims for name in axis_names(dim))
        return cls(bounds(LOWER_BOUNDS), bounds(UPPER_BOUNDS), of_inputs)

    def proves_positive(self, dim: Dim) -> bool:
        def range_of(name: str) -> tuple[int, int]:
            return self.lowest.get(name, int(name in self.of_inputs)), self.highest.get(name, MAX_EXTENT)

        return dim > 0 if isinstance(dim, int) else analyzer_for(dim, range_of).const_int_bound(dim).min_value > 0

    def least(self, dim: Dim) -> int:
        """As `greatest` and `nominal`, its value at one size of the axes. It chooses configs, and proves nothing."""
        return max(1, with_axes(dim, {name: max(1, self.lowest.get(name, 1)) for name in axis_names(dim)}))

    def greatest(self, dim: Dim) -> int | None:
        return with_axes(dim, self.highest) if axis_names(dim) <= set(self.highest) else None

    def nominal(self, dim: Dim) -> int:
        sizes = {name: max(self.lowest.get(name, 1), NOMINAL_AXIS) for name in axis_names(dim)}
        return with_axes(dim, {name: min(size, self.highest.get(name, size)) for name, size in sizes.items()})

    def nominal_size(self, dims: Iterable[Dim]) -> int:
        """Their product. One such as n % 8 counts as at least 1, so that its operator is not left out of a sum."""
        return math.prod(dim if isinstance(dim, int) else max(1, self.nominal(dim)) for dim in dims)

    def image_sides(self, dim: Dim) -> tuple[int, int]:
        """A feature map's side for a small and for a large input."""
        highs = {name: self.highest.get(name, max(_LARGE_IMAGE, self.lowest.get(name, 1))) for name in axis_names(dim)}
        lows = {name: min(high, max(self.lowest.get(name, 1), _SMALL_IMAGE)) for name, high in highs.items()}
        return with_axes(dim, lows), with_axes(dim, {name: min(highs[name], lows[name] * 32) for name in highs})


def default_workloads(match: Match[Workload], ranges: AxisRanges) -> tuple[Workload, ...]:
    """At the least, a small, a middling and a large size of its run-time extents."""
    workload, steps = match.workload, {}
    for key in workload.tuned_keys:
        dim = match.extents[key]
        steps[key] = [_least_size(workload, key, dim, ranges), *_typical_sizes(workload, key, dim, ranges)]
    sized = (workload.resized(**dict(zip(steps, sizes, strict=True))) for sizes in zip(*steps.values(), strict=True))
    return tuple(dict.fromkeys(sized)) or (workload,)


def at_profiles(match: Match[Workload], profiles: Sequence[Mapping[str, int]]) -> tuple[Workload, ...]:
    """One for each profile, or none if an extent depends on the model's data."""
    workload, found = match.workload, []
    for profile in profiles:
        extents = {key: with_axes(match.extents[key], profile) for key in workload.tuned_keys}
        if not all(isinstance(size, int) for size in extents.values()):
            return ()
        try:
            found.append(workload.resized(**{key: max(n, workload.least_extents[key]) for key, n in extents.items()}))
        except Refused as error:
            raise Refused(f"a profile is too large for a {workload.op} of the model: {error}") from None
    return tuple(found)


def grid_of(match: Match[Workload], ranges: AxisRanges) -> Grid:
    """Over each extent's range: its least size, and powers of two."""
    workload = match.workload
    equal: dict[tuple[str, int, tuple[int, ...]], list[str]] = {}  # extents that have one size in every variant
    for key in workload.tuned_keys:
        dim = match.extents[key]
        sizes = _least_size(workload, key, dim, ranges), *_typical_sizes(workload, key, dim, ranges)
        equal.setdefault((str(dim), workload.least_extents[key], sizes), []).append(key)
    grid = []
    for (_, _, (low, *_, large)), keys in equal.items():
        high = max(large, min(ranges.greatest(match.extents[keys[0]]) or MAX_EXTENT, _far_end(workload, keys[0])))
        octaves = math.log2(high / low)
        steps = max(1, min(math.ceil(octaves), round(_GRID_POINTS ** (1 / len(equal))) - 1))
        powers = (2 ** round(math.log2(low) + octaves * step / steps) for step in range(1, steps + 1))
        grid.append((tuple(keys), tuple(sorted({low, *(max(low, min(power, high)) for power in powers)}))))
    return tuple(grid)


def _least_size(workload: Workload, key: str, dim: Dim, ranges: AxisRanges) -> int:
    """A single row or query. An image's side, or a pitch, starts at its small size."""
    is_side = isinstance(workload, Conv) and key != "n"
    if is_side or key in pitch_keys(workload):
        return _typical_sizes(workload, key, dim, ranges)[0]
    return ranges.least(dim)


def _far_end(workload: Workload, key: str) -> int:
    if isinstance(workload, Conv):
        return _MOST_IMAGES if key == "n" else 0
    return _MOST_IMAGES if key == "b" else _MOST_ROWS if workload.op == "dense" else _LONGEST_SEQUENCE


def _typical_sizes(workload: Workload, key: str, dim: Dim, ranges: AxisRanges) -> list[int]:
    if isinstance(workload, Conv) and key != "n":
        return _spread(*(max(side, workload.least_extents[key]) for side in ranges.image_sides(dim)))
    low, high = ranges.least(dim), ranges.greatest(dim)
    if key == "b" or isinstance(workload, Conv):
        growth = _BATCH_GROWTH if len(workload.tuned_keys) == 1 else math.isqrt(_BATCH_GROWTH)
        expected = low * growth
    else:
        growth = _LONE_EXTENT_GROWTH if len(workload.tuned_keys) == 1 else _SEQUENCE_GROWTH
        expected = max(_SMALLEST_TILE * growth, low * _SEQUENCE_GROWTH)
        low = max(low, _SMALLEST_TILE)
    high = max(1, expected if high is None else min(high, expected * _SMALLEST_TILE))
    return _spread(low, high)


def _spread(low: int, high: int) -> list[int]:
    low = min(low, high)
    return [low, min(high, low * 2 ** round(math.log2(high / low) / 2)), high]
