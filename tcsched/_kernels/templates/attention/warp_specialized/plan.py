"""How a warp-specialised block of attention shares out its warps, registers and shared memory. It needs no TVM."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import ceil_div, known_factor, round_up
from tcsched._cuda.gpus import GPUS, MAX_REGISTERS_PER_THREAD, WARP
from tcsched._kernels.hardware import (
    BARRIER_BYTES,
    LINE_BYTES,
    MMA_K_BYTES,
    QUAD,
    ROWS_AT_ONCE,
    SWIZZLE_ALIGNMENT,
    WARPGROUP,
    WARPGROUP_WARPS,
)
from tcsched._kernels.templates.attention.plan import AttentionPlan
from tcsched._workloads.attention.workload import Attention

LOADING_WARPS = 3  # one each for Q, K and V
LINE = LINE_BYTES // 2  # float16 values in a swizzled line
MMA_K = MMA_K_BYTES // 2
# A block starts with its registers spread evenly, and setmaxnreg deals them anew. By the number of consumers, the
# producer's and each consumer's. With one consumer, every thread has all that it can use.
REGISTERS = {1: (MAX_REGISTERS_PER_THREAD, MAX_REGISTERS_PER_THREAD), 2: (40, 232), 3: (32, 160)}
_SCANNING_REGISTERS = {**REGISTERS, 2: (56, 224), 3: (56, 152)}  # where the producer's warps read a padding mask too
_LOOP_REGISTERS, _BOUND_REGISTERS, _PADDING_REGISTERS = 26, 2, 10
_EVEN_WORK = 0.8  # the mean of the tiles' work, as a share of the most
_LEAST_SHARED_BYTES = GPUS["h100"].shared_bytes_per_sm // 2


def padded_widths(workload: Attention) -> tuple[int, int]:
    """The first matmul's depth, which is whole MMAs, and the second's columns, which are whole swizzled lines of V."""
    return round_up(workload.head_dim, MMA_K), round_up(workload.value_dim, LINE)


@dataclass(frozen=True)
class SpecializedPlan(AttentionPlan, ABC):
    """The consumer warpgroups come first, each with its own rows, and the producer warpgroup last.

    Shared memory holds Q, the stages of K, the stages of V, and then the mbarriers and a few words.
    """

    stages: int

    consumer_rows: ClassVar[int]
    producer_warps: ClassVar[int]  # those of the producer warpgroup that have work
    own_words: ClassVar[int]  # of 64 bits, after the pipelines' barriers

    @property
    @abstractmethod
    def accumulator_registers(self) -> int:
        """What a consumer's thread holds of the scores, the probabilities and the output."""

    @property
    @abstractmethod
    def mma_wait_share(self) -> float:
        """The share of a tile's MMAs during which a consumer has no softmax to work on."""

    @property
    def consumers(self) -> int:
        return self.block_m // self.consumer_rows

    @property
    def consumer_warps(self) -> int:
        return self.consumers * WARPGROUP_WARPS

    @property
    def threads(self) -> int:
        return WARP * self.consumer_warps + WARPGROUP

    @property
    def warp_rows(self) -> int:
        return self.consumer_rows // WARPGROUP_WARPS

    @property
    def depth(self) -> int:
        return padded_widths(self.workload)[0]

    @property
    def columns(self) -> int:
        return padded_widths(self.workload)[1]

    @property
    def issued_macs(self) -> int:
        keys = self.key_tiles_visited * self.block_n
        return round(self.tiles.count * self.block_m * keys * (self.depth + self.columns))

    @property
    def has_q_boxes(self) -> bool:
        """Whether a block's rows are whole groups of heads, which TMA can load."""
        return self.block_m % self.workload.group == 0

    @property
    def is_persistent(self) -> bool:
        """Tiles of uneven work, as under a causal mask, get a block each, so that the GPU evens out the SMs' loads."""
        if self.workload.key_bounds or (self.workload.causal and "seq_q" in self.workload.dynamic):
            return False
        return self.key_tiles_visited >= _EVEN_WORK * self.most_key_tiles

    @property
    def k_start(self) -> int:
        return self.block_m * 2 * round_up(self.depth, LINE)

    @property
    def v_start(self) -> int:
        return self.k_start + self.stages * self.block_n * 2 * round_up(self.depth, LINE)

    @property
    def barriers_start(self) -> int:
        return self.v_start + self.stages * self.block_n * 2 * self.columns

    @property
    def own_start(self) -> int:
        """Q has one stage, and each stage has two barriers."""
        return self.barriers_start + 2 * (1 + 2 * self.stages) * BARRIER_BYTES

    @property
    def scratch_start(self) -> int:
        """Of a word for each consumer warp, through which they agree on skipping padding."""
        return self.own_start + self.own_words * BARRIER_BYTES

    @property
    def shared_bytes(self) -> int:
        """A small block asks for too much for a second to join it, which would leave another SM idle."""
        return max(SWIZZLE_ALIGNMENT + self.scratch_start + self.consumer_warps * BARRIER_BYTES, _LEAST_SHARED_BYTES)

    @property
    def register_shares(self) -> tuple[int, int]:
        return (_SCANNING_REGISTERS if self.has_padding_mask else REGISTERS)[self.consumers]

    @property
    def has_key_mask(self) -> bool:
        return bool(self.workload.mask) and "k" in self.workload.mask_axes and not self.has_mask_rows

    @property
    def mask_vector(self) -> int:
        """A lane has two neighbouring keys of every eight. It loads their mask at once if each row starts evenly."""
        return 1 if self.has_key_mask or known_factor(self.workload.size("seq_kv")) % 2 else 2

    @property
    def mask_loads(self) -> int:
        """Of one thread and one of the mask's tensors, for a tile of keys."""
        if self.has_key_mask:
            return ceil_div(self.block_n, WARP)
        rows = self.warp_rows // ROWS_AT_ONCE if self.has_mask_rows else 1
        return rows * (self.block_n // QUAD // self.mask_vector if "k" in self.workload.mask_axes else 1)

    @property
    def least_registers(self) -> int:
        """About how many a consumer's thread needs. It keeps configs that would spill out of the space."""
        workload, rows = self.workload, self.warp_rows // ROWS_AT_ONCE
        words = sum(max(1, self.mask_vector * itemsize(tensor.dtype) // 4) for tensor in workload.masks)
        addresses = 2 * len(workload.masks) * (rows if self.has_mask_rows else 1)
        a_row = 2 + _BOUND_REGISTERS * (workload.is_banded or bool(workload.key_bounds))
        indices = rows * a_row + _LOOP_REGISTERS + _PADDING_REGISTERS * self.has_padding_mask
        return self.accumulator_registers + words * self.mask_loads + addresses + indices
