"""Who applies a projection's rotary embedding: the GEMM's own blocks for a few rows, and otherwise a second launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tcsched._base.sizes import Size, Symbolic, ceil_div
from tcsched._cuda.gpus import WARP
from tcsched._kernels.cost.kernels import Kernels
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.rotary import Rotary

# With more rows, the few blocks that complete a head would take longer than a launch that spreads them over the GPU.
FEW_ROWS = 32


@dataclass(frozen=True)
class RotaryInside:
    """Neighbouring tiles form groups of whole heads, which the last block to store its tile then rotates."""

    rotary: Rotary
    slots: Size  # of its cache
    config: Config
    first_counter: int = 0  # those before it are split-K's

    @property
    def tiles(self) -> int:
        """Of one group."""
        return math.lcm(self.rotary.head_dim, self.config["block_n"]) // self.config["block_n"]

    @property
    def heads(self) -> int:
        """Of one group."""
        return self.tiles * self.config["block_n"] // self.rotary.head_dim

    @property
    def groups_in_row(self) -> int:
        return ceil_div(self.rotary.all_heads, self.heads)

    @property
    def counters(self) -> int:
        return 0 if self.tiles == 1 else ceil_div(FEW_ROWS, self.config["block_m"]) * self.groups_in_row

    def l2_trips(self, rows: int) -> int:
        """How often the block waits for L2: for its stores, for the counter, and in each trip over the heads."""
        at_once = WARP * self.config["warps_m"] * self.config["warps_n"] // lanes_of_head(self.rotary)
        return 1 + (self.tiles > 1) + ceil_div(min(rows, self.config["block_m"]) * self.heads, at_once)


def lanes_of_head(rotary: Rotary) -> int:
    """Each holds one vector. They are a power of two, so that a head never lies in two warps."""
    return 1 << (rotary.head_dim // rotary.vector - 1).bit_length()


def heads_with_work(rotary: Rotary) -> int:
    """Without a cache, the values are left alone."""
    return rotary.all_heads if rotary.cache else rotary.rotated_heads


def with_rotary_traits(traits: Kernels, rotary: Rotary, plans: Sequence[RotaryInside | None]) -> Kernels:
    """`plans` has an entry for each kernel."""
    rows = int(traits.extent[0].max(initial=0))
    trips = np.array([plan.l2_trips(rows) if plan and rows <= FEW_ROWS else 0 for plan in plans])
    read_and_written = 2 * rows * heads_with_work(rotary) * rotary.head_dim * traits.output_bytes
    return traits.with_values(
        extra_l2_trips=traits.extra_l2_trips + trips,
        extra_launches=traits.extra_launches + (trips == 0),
        extra_bytes=traits.extra_bytes + (trips == 0) * read_and_written,
    )


def has_many_rows(rows: Size) -> Size:
    return int(rows > FEW_ROWS) if isinstance(rows, int) else Symbolic("<=", (FEW_ROWS + 1, rows))
