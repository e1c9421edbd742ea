"""The variants of a workload with run-time extents: the sizes that configs are chosen for, and which serves each call.

Every variant is right at every size, so all of this bears on speed alone.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tcsched._base.errors import Refused
from tcsched._base.sizes import Size, bind, minimum, round_up, symbol
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._search.strategy.choice import choose
from tcsched._search.strategy.reuse import kernel_key, seconds_of_kernels
from tcsched._workloads.records import Workload

Keys: TypeAlias = tuple[str, ...]  # extents that are always equal, as seq_q and seq_kv are in self-attention
Grid: TypeAlias = tuple[tuple[Keys, tuple[int, ...]], ...]  # the sizes of each extent at which variants are compared
Box: TypeAlias = tuple[tuple[Keys, int | None, int | None], ...]  # each extent is above one number, and up to another

MOST_VARIANTS = 10  # of one workload, unless it has more than half as many profiles
_CLOSE = 1.5  # the ratio below which two sizes are close
_TOO_SLOW = 1.1  # over a size's own best config
_UNFIT = 100.0  # the slowdown that stands for a kernel which cannot serve a size
_AS_FAST = 1.05  # among variants within this of the fastest, the nearest serves a size


@dataclass(frozen=True)
class Variant:
    workload: Workload  # at the extents that the config is chosen for
    built_as: Workload  # variants with one config share a kernel
    boxes: tuple[Box, ...]  # the sizes that it serves. The boxes of a workload's variants cover each size once.
    profiles: tuple[int, ...] = ()  # the numbers of those that have its extents


def with_gaps_filled(workloads: Sequence[Workload], grid: Grid, gpu: Gpu) -> tuple[Workload, ...]:
    """With a few more sizes, where the cost model finds all of these too slow.

    The user's log plays no part, so that tuning does not change which workloads there are to tune.
    """
    chosen = list(dict.fromkeys(workloads))
    if not grid:
        return tuple(chosen)
    candidates = {workload: choose(workload, gpu).config for workload in workloads}
    for point in _points(workloads[0], _refined(grid, 2)):
        with contextlib.suppress(Refused):  # no implementation applies at this size
            candidates[point] = choose(point, gpu).config
    seconds = np.array([seconds_of_kernels(point, gpu, list(candidates.items())) for point in candidates])
    slowdowns = dict(zip(candidates, np.minimum(seconds / seconds.min(1, keepdims=True), _UNFIT).T, strict=True))
    for _ in range(max(MOST_VARIANTS - len(chosen), MOST_VARIANTS // 2)):
        now = np.min([slowdowns[each] for each in chosen], axis=0)
        if too_slow := list(itertools.compress(candidates, now > _TOO_SLOW)):
            # The power makes one wide gap count for more than many narrow ones.
            chosen.append(min(too_slow, key=lambda point: (np.minimum(now, slowdowns[point]) ** 4).sum()))
    return tuple(sorted(chosen, key=lambda each: tuple(each.extents.values())))


def divide_sizes(
    configs: Mapping[Workload, Config], of_profiles: Sequence[Workload], grid: Grid, gpu: Gpu
) -> tuple[Variant, ...]:
    """A call takes the nearest size by each extent in turn, among the variants' own sizes and the grid's."""
    boxes: dict[Workload, list[Box]] = {workload: [] for workload in configs}
    for box, workload in _Division(configs, grid, gpu).boxes((), list(configs)):
        boxes[workload].append(box)
    built_as = {kernel_key(workload, config): workload for workload, config in configs.items()}
    return tuple(
        Variant(
            workload,
            built_as[kernel_key(workload, config)],
            tuple(boxes[workload]),
            tuple(number for number, each in enumerate(of_profiles) if each == workload),
        )
        for workload, config in configs.items()
    )


def boxes_by_kernel(variants: Sequence[Variant]) -> dict[Workload, list[Box]]:
    boxes: dict[Workload, list[Box]] = {}
    for variant in variants:
        boxes.setdefault(variant.built_as, []).extend(variant.boxes)
    return boxes


def condition_of(boxes: Sequence[Box]) -> str:
    """That the extents lie in one of the boxes, in the language of sizes."""

    def limits(box: Box) -> Iterator[str]:
        for (key, *_), above, up_to in box:
            yield from [f"{key} > {above}"] * (above is not None) + [f"{key} <= {up_to}"] * (up_to is not None)

    return " or ".join(" and ".join(limits(box)) or "1" for box in boxes)


def within(size: Size, box: Box) -> Size:
    """A size that grows with the extents, as it is in the box, and no greater beyond the box."""
    ends = {key: up_to for keys, _, up_to in box for key in keys}
    return bind(size, {key: symbol(key) if end is None else minimum(symbol(key), end) for key, end in ends.items()})


class _Division:
    def __init__(self, configs: Mapping[Workload, Config], grid: Grid, gpu: Gpu) -> None:
        self._kernels, self._gpu = list(configs.items()), gpu
        self._grid = _refined(grid, 3)
        # A variant is the fastest at its own size, whatever the cost model makes of a config that was measured.
        own = (seconds_of_kernels(workload, gpu, self._kernels) for workload in configs if grid)
        self._corrections = [seconds.min() / seconds[number] for number, seconds in enumerate(own)]

    def boxes(self, sizes: tuple[int, ...], here: list[Workload]) -> list[tuple[Box, Workload]]:
        """Over the extents that follow the first few, which have `sizes`, as the variants `here` do."""
        if len(sizes) == len(self._grid):
            return [((), here[0] if here else self._serving(sizes))]
        keys, samples = self._grid[len(sizes)]
        steps = sorted({*samples, *(each.extents[keys[0]] for each in here)})
        inner = [self.boxes((*sizes, step), [each for each in here if each.extents[keys[0]] == step]) for step in steps]
        # Between close steps a size counts as the larger, since one row more may take another wave of tiles.
        ends = [low if high < _CLOSE * low else math.isqrt(low * high) for low, high in itertools.pairwise(steps)]
        found, above = [], None
        for boxes, following, end in zip(inner, [*inner[1:], None], [*ends, None], strict=True):
            if boxes != following:
                found += [(((keys, above, end), *box), workload) for box, workload in boxes]
                above = end
        return found

    def _serving(self, sizes: tuple[int, ...]) -> Workload:
        workloads, points = [workload for workload, _ in self._kernels], list(zip(self._grid, sizes, strict=True))
        ratios = np.array([[each.extents[keys[0]] / size for (keys, _), size in points] for each in workloads])
        ratios = np.maximum(ratios, 1 / ratios)
        distances = ratios.prod(axis=1)
        with contextlib.suppress(Refused):  # a tensor is too large at this corner
            seconds = seconds_of_kernels(_resized(workloads[0], self._grid, sizes), self._gpu, self._kernels)
            seconds *= np.where(ratios.max(axis=1) < _CLOSE, self._corrections, 1)
            distances[seconds > _AS_FAST * seconds.min()] = math.inf
        return workloads[distances.argmin()]


def _refined(grid: Grid, steps: int) -> Grid:
    """A lone extent gets so many sizes in each octave. The large ones are multiples of 16, as an aligned pitch is."""
    if len(grid) != 1:
        return grid
    ((keys, sizes),) = grid
    between = (round(size * 2 ** (step / steps)) for size in sizes for step in range(1, steps))
    aligned = (round_up(size, 16) if size > 64 else size for size in between)
    return ((keys, tuple(sorted({*sizes, *(size for size in aligned if size < sizes[-1])}))),)


def _points(workload: Workload, grid: Grid) -> Iterator[Workload]:
    for sizes in itertools.product(*dict(grid).values()):
        with contextlib.suppress(Refused):  # a tensor is too large at this corner
            yield _resized(workload, grid, sizes)


def _resized(workload: Workload, grid: Grid, sizes: Sequence[int]) -> Workload:
    return workload.resized(**{key: size for (keys, _), size in zip(grid, sizes, strict=True) for key in keys})
