"""What tile sizes make of an attention workload, whichever instructions multiply them: its grid and its keys."""

from dataclasses import dataclass, fields
from typing import TypeVar

import numpy as np

from tcsched._base.sizes import Size, ceil_div, known_factor
from tcsched._kernels.templates.checks import check_blocks
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES, Config
from tcsched._workloads.attention.tiles import QueryTiles
from tcsched._workloads.attention.workload import TOP_LEFT, Attention
from tcsched._workloads.records import MAX_EXTENT, Workload

_MOST_TILES_AVERAGED = 1024

_Plan = TypeVar("_Plan", bound="AttentionPlan")


@dataclass(frozen=True)
class AttentionPlan:
    """A template's own plan adds its other knobs, its shared memory and its registers."""

    workload: Attention
    block_m: int
    block_n: int
    split_k: int

    @classmethod
    def of(cls: "type[_Plan]", workload: Workload, config: Config) -> "_Plan":
        assert isinstance(workload, Attention)
        return cls(workload, **{knob.name: config[knob.name] for knob in fields(cls)[1:]})

    @property
    def tiles(self) -> QueryTiles:
        return QueryTiles(self.workload, {"block_m": self.block_m, "block_n": self.block_n, "split_k": self.split_k})

    @property
    def tiling(self) -> list[tuple[Size, int]]:
        workload = self.workload
        planes = workload.size("b") * workload.kv_heads * self.split_k
        return [(planes, 1), (workload.size("seq_q") * workload.group, self.block_m)]

    @property
    def query_tiles(self) -> Size:
        workload = self.workload
        return workload.size("b") * workload.kv_heads * ceil_div(workload.size("seq_q") * workload.group, self.block_m)

    @property
    def key_tiles(self) -> int:
        return ceil_div(self.workload.seq_kv, self.block_n)

    @property
    def most_key_tiles(self) -> int:
        """About how many the busiest tile of queries visits, and so how many there are to split."""
        workload = self.workload
        keys = min(workload.seq_q, workload.seq_kv) if workload.causal == TOP_LEFT else workload.seq_kv
        if workload.window:
            queries = min(workload.seq_q, ceil_div(self.block_m, workload.group))
            keys = min(keys, (workload.window - 1) * (1 if workload.causal else 2) + queries)
        return ceil_div(keys, self.block_n)

    @property
    def key_tiles_visited(self) -> float:
        """The mean over the tiles of queries, each of which skips what lies outside its diagonal and its window."""
        workload, tiles = self.workload, self.tiles.grid[-1]
        if not workload.is_banded:
            return self.key_tiles
        starts = np.linspace(0, tiles - 1, min(tiles, _MOST_TILES_AVERAGED)).astype(np.int64) * self.block_m
        first, _ = workload.visible_keys(starts // workload.group)
        _, end = workload.visible_keys(np.minimum((starts + self.block_m - 1) // workload.group, workload.seq_q - 1))
        return float((ceil_div(end, self.block_n) - first // self.block_n).mean())

    @property
    def issued_macs(self) -> int:
        return round(self.tiles.count * self.tiles.macs_each * self.key_tiles_visited / self.key_tiles)

    @property
    def has_one_key_tile(self) -> bool:
        return self.key_tiles == 1 and "seq_kv" not in self.workload.dynamic

    @property
    def has_ragged_keys(self) -> bool:
        """Whether a row may end within a tile of keys."""
        workload = self.workload
        is_cut_short = workload.is_banded or bool(workload.key_bounds)
        return is_cut_short or known_factor(workload.size("seq_kv")) % self.block_n != 0

    @property
    def has_first_keys(self) -> bool:
        """Whether a row may start after the first key."""
        return bool(self.workload.window or self.workload.starts)

    @property
    def has_mask_rows(self) -> bool:
        """Whether the rows of a tile differ in their mask."""
        workload, axes = self.workload, self.workload.mask_axes
        return ("q" in axes and workload.size("seq_q") != 1) or ("h" in axes and workload.group > 1)

    @property
    def has_padding_mask(self) -> bool:
        """Whether a mask may hide some tiles of keys from all of a block's rows alike.

        In a cache, the lengths and the starts have already left those tiles out.
        """
        varies_by_key = bool(self.workload.mask) and "k" in self.workload.mask_axes
        return varies_by_key and not self.has_mask_rows and not self.has_one_key_tile and not self.workload.key_bounds

    @property
    def softmax_scale(self) -> float:
        """What is left to multiply a score by. A capped one is kept as its tanh, which has taken the scale in."""
        return self.workload.soft_cap or self.workload.score_scale

    @property
    def scales_scores_first(self) -> bool:
        """Otherwise the scale joins the exponent's FMA, which needs the greatest score to stay the greatest."""
        return self.workload.adds_mask or not 2.0**-60 < self.softmax_scale < 2.0**60

    @property
    def output_rows(self) -> Size:
        return self.workload.size("b") * self.workload.heads * self.workload.size("seq_q")

    @property
    def partial_bytes(self) -> int:
        """Of one row of one split in the workspace."""
        return self.tiles.partial_length * PARTIAL_SUM_BYTES

    def check_grid(self) -> str | None:
        split, tiles = self.split_k, self.tiles
        if split > 1 and (outputs := tiles.output_rows * self.workload.value_dim) > MAX_EXTENT:
            return f"split_k={split} combines its parts for at most {MAX_EXTENT:,} outputs, and there are {outputs:,}."
        return check_blocks(tiles.count * split)
