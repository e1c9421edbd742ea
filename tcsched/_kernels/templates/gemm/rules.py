"""What a GEMM template asks of a view and of a config."""

import math
from abc import abstractmethod
from typing import ClassVar, TypeGuard

from tcsched._base.dtypes import itemsize
from tcsched._cuda.gpus import MAX_REGISTERS_PER_THREAD, MAX_THREADS_PER_BLOCK, REGISTERS_PER_SM, WARP, Gpu
from tcsched._kernels.templates.base import Template
from tcsched._kernels.templates.checks import check_blocks, check_shared_bytes
from tcsched._kernels.templates.gemm.conv_maps import check_window_copy
from tcsched._kernels.templates.gemm.grid import output_tiles
from tcsched._runtime.kernel import Config
from tcsched._workloads.gemm.packed import PackedDense
from tcsched._workloads.gemm.pixel_boxes import tiled_view
from tcsched._workloads.gemm.views import GemmView, view_of
from tcsched._workloads.records import MAX_EXTENT, Workload

COMMON_KEYS = ("block_m", "block_n", "block_k", "warps_m", "warps_n", "stages", "split_k")
MAX_SPLIT = 256


class GemmRules(Template):
    """Each `check_` method gives the reason for a refusal, or None."""

    keys: ClassVar[tuple[str, ...]] = COMMON_KEYS
    can_widen_first = False  # whether it takes packed weights, which a first launch widens into the workspace

    def widens_first(self, workload: Workload) -> TypeGuard[PackedDense]:
        return self.can_widen_first and isinstance(workload, PackedDense)

    def view(self, workload: Workload) -> GemmView:
        """Of the GEMM that the template's own kernel multiplies."""
        return view_of(workload.widened if self.widens_first(workload) else workload)

    def check_view(self, view: GemmView, gpu: Gpu) -> str | None:
        """Why no config can compute this GEMM."""
        return None

    def check_knobs(self, config: Config) -> str | None:
        """Why the template's own knobs do not go with the others, whatever the shape."""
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

    def suits_shape(self, view: GemmView, gpu: Gpu, config: Config) -> bool:
        """Whether the template's own knobs could gain anything here. It only keeps configs out of the space."""
        return True

    def fits_registers(self, workload: Workload, config: Config) -> bool:
        return self.registers(tiled_view(self.view(workload), config), config) <= self.register_budget(config)

    def why_not(self, workload: Workload, gpu: Gpu) -> str | None:
        if self.widens_first(workload) and workload.n * workload.k > MAX_EXTENT:
            return f"{self.name} widens at most {MAX_EXTENT:,} packed weights."
        return self.check_view(self.view(workload), gpu)

    def check_config(self, workload: Workload, gpu: Gpu, config: Config) -> str | None:
        if self.widens_first(workload) and config["split_k"] > 1:
            return f"split_k={config['split_k']} must be 1 for packed weights, which {self.name} takes for many rows."
        view = self.view(workload)
        reason = self.why_not(workload, gpu) or self.check_knobs(config)
        return reason or self.check_block(view, gpu, config) or self.check_grid(view, config)

    def check_resources(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        """Why the GPU could not launch such a block."""
        if reason := check_shared_bytes(self.shared_bytes(view, config), gpu):
            return reason
        if self.threads(config) > MAX_THREADS_PER_BLOCK:
            return f"it needs {self.threads(config)} threads, and a block has at most {MAX_THREADS_PER_BLOCK}."
        return None

    def check_block(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        if reason := check_window_copy(view, config):
            return reason
        view = tiled_view(view, config)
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
        if split > MAX_SPLIT:
            return f"split_k={split} is above the limit of {MAX_SPLIT}."
        if split > 1 and (outputs := math.prod(tiled_view(view, config).shape[:3])) > MAX_EXTENT:
            return f"split_k={split} adds up its parts for at most {MAX_EXTENT:,} outputs, and there are {outputs:,}."
        return check_blocks(output_tiles(view, config) * split)


def accumulator_registers(view: GemmView, config: Config) -> int:
    tile_bytes = config["block_m"] * config["block_n"] * itemsize(view.workload.accumulate)
    return tile_bytes // (4 * WARP * config["warps_m"] * config["warps_n"])
