"""Running a few blocks of a large kernel in the emulator, and knowing which outputs they must write.

The order in which a template hands out tiles is its own affair, so the tiles are read from what the blocks wrote. Only
the ends are demanded: the first and the last tile must be among them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tcsched._base.errors import Failed
from tcsched._runtime.emulated import Emulation, emulate
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES, Kernel
from tcsched._workloads.tiles import OutputTiles
from tcsched.emulator._sampling import sample_blocks

_FEWEST_TILES, _MOST_TILES = 4, 24


@dataclass(frozen=True)
class Sample:
    output: np.ndarray
    points: np.ndarray  # the flat indices of the outputs that are complete


def run_sample(
    kernel: Kernel,
    tiles: OutputTiles,
    extents: Mapping[str, int],
    inputs: Sequence[np.ndarray],
    *,
    macs: int,
    seed: int,
) -> Sample:
    """Run whole tiles worth about `macs` multiply-accumulates. Raises Failed if they leave an output unwritten."""
    count = min(max(macs // tiles.macs_each, _FEWEST_TILES), _MOST_TILES)
    slots = np.union1d(sample_blocks(tiles.grid[::-1], count, seed), [0, tiles.count - 1])
    kernel = _with_short_blocks(kernel, tiles, extents, macs // count)
    if tiles.splits == 1:
        emulation = _emulate(kernel, inputs, slots * tiles.blocks_each)
        found = tiles.holding_outputs(emulation.runs[kernel.program.main_index].written(emulation.output))
    else:
        emulation, found = _emulate_split(kernel, tiles, inputs, slots)
    if len(found) < len(slots) and not tiles.may_be_empty:
        raise Failed(f"the blocks of {len(slots)} tiles wrote to only {len(found)}")
    expected = tiles.outputs_of(np.union1d(found, [0, tiles.count - 1]))
    missing = np.setdiff1d(expected, emulation.runs[-1].written(emulation.output), assume_unique=True)
    if len(missing):
        first = list(map(int, np.unravel_index(missing[0], emulation.output.shape)))
        raise Failed(f"{len(missing)} of {len(expected)} sampled outputs were not written; the first is at {first}")
    return Sample(emulation.output, expected)


def _with_short_blocks(kernel: Kernel, tiles: OutputTiles, extents: Mapping[str, int], macs_a_block: int) -> Kernel:
    """A persistent kernel strides over the tiles by its grid's size, so in a wider grid each block has less to do.

    The widest grid still gives its first cluster two turns, so the step from one tile to the next is run.
    """
    index, parts = kernel.program.main_index, tiles.count * tiles.splits * tiles.blocks_each
    launch = kernel.program.launches[index]
    blocks = math.prod(kernel.program.launches_at(extents, kernel.gpu.sms)[index].grid)
    if blocks >= parts or not launch.is_persistent or tiles.count * tiles.macs_each <= blocks * macs_a_block:
        return kernel
    return kernel.with_first_launch(grid=((parts - 1) // launch.cluster * launch.cluster, 1, 1))


def _emulate(
    kernel: Kernel, inputs: Sequence[np.ndarray], parts: np.ndarray, shares: np.ndarray | None = None
) -> Emulation:
    """Run the first launch's blocks that own `parts`, and the second's near these `shares` of its grid, from 0 to 1.

    A prologue is not counted, and runs whole.
    """

    def blocks(index: int, grid: tuple[int, int, int]) -> list[int]:
        total = math.prod(grid)
        if index < kernel.program.main_index:
            return list(range(total))
        if index == kernel.program.main_index:
            return np.unique(parts % total).tolist()
        nearest = np.zeros(1, int) if shares is None else np.unique((shares * total).astype(np.int64))
        return np.unique(np.clip([nearest - 1, nearest, nearest + 1], 0, total - 1)).tolist()

    return emulate(kernel, inputs, blocks=blocks)


def _emulate_split(
    kernel: Kernel, tiles: OutputTiles, inputs: Sequence[np.ndarray], slots: np.ndarray
) -> tuple[Emulation, np.ndarray]:
    """Every split of each chosen tile, and then the blocks of the second launch that reduce their results."""
    parts = slots + tiles.count * np.arange(tiles.splits)[:, None]
    probe = _emulate(kernel, inputs, parts[0])
    written = probe.runs[kernel.program.main_index].written(probe.workspace)
    partials = written[::PARTIAL_SUM_BYTES] // PARTIAL_SUM_BYTES
    found = tiles.holding_partials(partials)
    return _emulate(kernel, inputs, parts, tiles.reduced_at(found)), found
