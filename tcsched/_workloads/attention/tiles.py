"""How a config's tiles cover attention's output."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._base.sizes import bind, ceil_div, round_up
from tcsched._workloads.attention.operands import HEADS_FIRST
from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.tiles import OutputTiles

STATISTICS = 4  # after a partial result's values: its row's maximum and sum, padded to 16 bytes


def coordinates_of(workload: Attention, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """The batch, head and query of these rows of the output, which are counted as they lie in memory."""
    if workload.result.layout == HEADS_FIRST:
        return np.unravel_index(rows, (workload.b, workload.heads, workload.seq_q))
    batch, query, head = np.unravel_index(rows, (workload.b, workload.seq_q, workload.heads))
    return batch, head, query


@dataclass(frozen=True)
class QueryTiles(OutputTiles):
    """A tile has `block_m` of the rows that read one head of keys: for each query, every head of the group.

    With split keys, the workspace is [split, row of the output, value_dim + STATISTICS], in float32.
    """

    workload: Attention
    config: Mapping[str, Any]

    @property
    def grid(self) -> tuple[int, ...]:
        workload = self.workload
        return workload.b, workload.kv_heads, ceil_div(workload.seq_q * workload.group, self.config["block_m"])

    @property
    def splits(self) -> int:
        return self.config["split_k"]

    @property
    def macs_each(self) -> int:
        keys = round_up(self.workload.seq_kv, self.config["block_n"])
        return self.config["block_m"] * keys * (self.workload.head_dim + self.workload.value_dim)

    @property
    def output_rows(self) -> int:
        return self.workload.b * self.workload.heads * self.workload.seq_q

    @property
    def partial_length(self) -> int:
        return self.workload.value_dim + STATISTICS

    def outputs_of(self, tiles: np.ndarray) -> np.ndarray:
        workload, height = self.workload, self.config["block_m"]
        batch, kv_head, tile = (index[:, None] for index in np.unravel_index(tiles, self.grid))
        query, in_group = np.divmod(tile * height + np.arange(height), workload.group)
        batch_stride, head_stride, query_stride = (bind(stride, workload.extents) for stride in workload.result.strides)
        starts = batch * batch_stride + (kv_head * workload.group + in_group) * head_stride + query * query_stride
        return (np.sort(starts[query < workload.seq_q])[:, None] + np.arange(workload.value_dim)).ravel()

    def holding_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return self._holding_rows(outputs // self.workload.value_dim)

    def holding_partials(self, partials: np.ndarray) -> np.ndarray:
        return self._holding_rows(partials // self.partial_length % self.output_rows)

    def reduced_at(self, tiles: np.ndarray) -> np.ndarray:
        return self.outputs_of(tiles) / (self.output_rows * self.workload.value_dim)

    def _holding_rows(self, rows: np.ndarray) -> np.ndarray:
        batch, head, query = coordinates_of(self.workload, np.unique(rows))
        kv_head, in_group = np.divmod(head, self.workload.group)
        tile = (query * self.workload.group + in_group) // self.config["block_m"]
        return np.unique(np.ravel_multi_index((batch, kv_head, tile), self.grid))
