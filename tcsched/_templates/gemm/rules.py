"""What a GEMM template asks of a view and of a config."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

from tcsched._gpus import MAX_GRID_X, MAX_REGISTERS_PER_THREAD, MAX_THREADS_PER_BLOCK, REGISTERS_PER_SM, WARP, Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.grid import output_tiles
from tcsched._workloads.dtypes import itemsize
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.records import MAX_EXTENT

COMMON_KEYS = ("block_m", "block_n", "block_k", "warps_m", "warps_n", "stages", "split_k")
MAX_SPLIT = 256


class GemmRules(ABC):
    """Each `check_` method gives the reason for a refusal, or None."""

    name: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = COMMON_KEYS

    def check_view(self, view: GemmView, gpu: Gpu) -> str | None:
        """Why no config can compute this GEMM."""
        return None

    @abstractmethod
    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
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

    def fits_registers(self, view: GemmView, config: Config) -> bool:
        return self.registers(view, config) <= self.register_budget(config)

    def check_kernel(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        return self.check_view(view, gpu) or self.check_block(view, gpu, config) or self.check_grid(view, config)

    def check_resources(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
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

    def check_block(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        return (
            self.check_resources(view, gpu, config)
            or self.check_tiling(view, gpu, config)
            or self.check_accumulator(view, config)
        )

    def check_accumulator(self, view: GemmView, config: Config) -> str | None:
        if accumulator_registers(view, config) > self.register_budget(config):
            return (
                f"its accumulator alone needs {accumulator_registers(view, config)} registers a thread, and a thread "
                f"has {self.register_budget(config)}. Use a smaller tile or more warps."
            )
        return None

    def check_grid(self, view: GemmView, config: Config) -> str | None:
        split = config["split_k"]
        if split > 1 and view.workload.dynamic:
            return f"split_k={split} needs a workspace of fixed size, so it cannot take run-time extents."
        if split > MAX_SPLIT:
            return f"split_k={split} is above the limit of {MAX_SPLIT}."
        if split > 1 and (outputs := math.prod(view.shape[:3])) > MAX_EXTENT:
            return f"split_k={split} adds up its parts for at most {MAX_EXTENT:,} outputs, and there are {outputs:,}."
        if output_tiles(view, config) * split > MAX_GRID_X:
            return f"it needs {output_tiles(view, config) * split} blocks, and a grid has at most {MAX_GRID_X}."
        return None


def accumulator_registers(view: GemmView, config: Config) -> int:
    tile_bytes = config["block_m"] * config["block_n"] * itemsize(view.workload.accumulate)
    return tile_bytes // (4 * WARP * config["warps_m"] * config["warps_n"])


def is_power_of_two(value: int) -> bool:
    return value & (value - 1) == 0
