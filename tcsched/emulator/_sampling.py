"""Picks the blocks to run when a grid is too large to run whole."""

import itertools
import math
import random
from collections.abc import Sequence


def sample_blocks(grid: int | Sequence[int], count: int, seed: int = 0) -> list[int]:
    """The linear indices of `count` blocks: the corners first, then a block on each edge, then a seeded sample."""
    sizes = [grid] if isinstance(grid, int) else list(grid)
    total = math.prod(sizes)
    if total <= count:
        return list(range(total))
    generator = random.Random(seed)
    strides = [math.prod(sizes[:axis]) for axis in range(len(sizes))]
    ends = [(0, (size - 1) * stride) for size, stride in zip(sizes, strides, strict=True)]
    wanted = [total - 1, *map(sum, itertools.product(*ends))]  # the last block is the likeliest to be wrong
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        for edge in sorted(set(map(sum, itertools.product(*ends[:axis], *ends[axis + 1 :])))):
            wanted.append(edge + generator.randrange(size) * stride)
    wanted += generator.sample(range(total), count)
    return sorted(list(dict.fromkeys(wanted))[:count])
