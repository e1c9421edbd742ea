"""What a template asks of a workload and of a config. Everything here is decided before anything is compiled."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

from tcsched._gpus import MAX_GRID_X, MAX_REGISTERS_PER_THREAD, MAX_THREADS_PER_BLOCK, REGISTERS_PER_SM, Gpu
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES, Config
from tcsched._workloads.dtypes import itemsize
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.records import MAX_EXTENT
from tcsched._workloads.sizes import ceil_div

WARP = 32
COMMON_KEYS = ("block_m", "block_n", "block_k", "warps_m", "warps_n", "stages", "split_k")
MAX_SPLIT = 256


class TemplateRules(ABC):
    name: ClassVar[str]
    # Raised whenever the generated code changes, so that the log can tell which measurements are of older code.
    version: ClassVar[int]
    # Where no record serves, the highest that applies is taken. Among equals, the estimate decides.
    priority: ClassVar[int]
    keys: ClassVar[tuple[str, ...]] = COMMON_KEYS
    splits_reduction: ClassVar[bool] = True

    def why_not(self, view: GemmView, gpu: Gpu) -> str | None:
        """Why no config of this template can serve a legal workload."""
        return None

    @abstractmethod
    def tiling_fault(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        """Why the tile, warps and stages do not suit this template."""

    @abstractmethod
    def shared_bytes(self, view: GemmView, config: Config) -> int: ...

    @abstractmethod
    def registers(self, view: GemmView, config: Config) -> int:
        """About how many registers a thread needs. It only keeps configs that would spill out of the space."""

    def threads(self, config: Config) -> int:
        return WARP * config["warps_m"] * config["warps_n"]

    def register_budget(self, config: Config) -> int:
        return min(MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM // self.threads(config))

    def fault(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        """Why a complete config cannot serve the workload; None if it can."""
        return self.why_not(view, gpu) or self.block_fault(view, gpu, config) or self.grid_fault(view, config)

    def size_fault(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        """Why the GPU could not launch such a block."""
        needed = self.shared_bytes(view, config)
        if needed > gpu.shared_bytes_per_block:
            return (
                f"it needs {needed} bytes of shared memory, and {gpu} has {gpu.shared_bytes_per_block} for a block. "
                "Use a smaller tile or fewer stages."
            )
        if self.threads(config) > MAX_THREADS_PER_BLOCK:
            return f"it needs {self.threads(config)} threads, and a block has at most {MAX_THREADS_PER_BLOCK}."
        return None

    def block_fault(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        if fault := self.size_fault(view, gpu, config) or self.tiling_fault(view, gpu, config):
            return fault
        if accumulator_registers(view, config) > self.register_budget(config):
            return (
                f"its sums alone need {accumulator_registers(view, config)} registers a thread, and a thread has "
                f"{self.register_budget(config)}. Use a smaller tile or more warps."
            )
        return None

    def grid_fault(self, view: GemmView, config: Config) -> str | None:
        split = config["split_k"]
        if split > 1 and not self.splits_reduction:
            return f"{self.name} does not split the reduction, so split_k must be 1, not {split}."
        if split > 1 and view.workload.dynamic:
            return f"split_k={split} needs a workspace of fixed size, so it cannot serve run-time extents."
        if split > MAX_SPLIT:
            return f"split_k={split} is above the limit of {MAX_SPLIT}."
        if split > 1 and (outputs := math.prod(view.shape[:3])) > MAX_EXTENT:
            return f"split_k={split} adds up its parts for at most {MAX_EXTENT:,} outputs, and there are {outputs:,}."
        if output_tiles(view, config) * split > MAX_GRID_X:
            return f"it needs {output_tiles(view, config) * split} blocks, and a grid has at most {MAX_GRID_X}."
        return None


def output_tiles(view: GemmView, config: Config) -> int:
    batch, rows, columns, _ = view.shape
    return batch * ceil_div(rows, config["block_m"]) * ceil_div(columns, config["block_n"])


def k_tiles_per_split(view: GemmView, config: Config) -> int:
    return ceil_div(ceil_div(view.shape[-1], config["block_k"]), config["split_k"])


def workspace_bytes(view: GemmView, config: Config) -> int:
    batch, rows, columns, _ = view.shape
    return 0 if config["split_k"] == 1 else config["split_k"] * batch * rows * columns * PARTIAL_SUM_BYTES


def accumulator_registers(view: GemmView, config: Config) -> int:
    tile_bytes = config["block_m"] * config["block_n"] * itemsize(view.workload.accumulate)
    return tile_bytes // (4 * WARP * config["warps_m"] * config["warps_n"])


def is_power_of_two(value: int) -> bool:
    return value & (value - 1) == 0
