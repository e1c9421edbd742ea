"""The template interface, for any workload that has a GEMM view."""

import importlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from tcsched._base.errors import IllegalConfig
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.templates.base import Knobs, KnobValues
from tcsched._kernels.templates.gemm.grid import group_rows
from tcsched._kernels.templates.gemm.norm import with_norm_traits
from tcsched._kernels.templates.gemm.rotary import FEW_ROWS, RotaryInside, with_rotary_traits
from tcsched._kernels.templates.gemm.rules import GemmRules
from tcsched._kernels.templates.gemm.space import configs_worth_trying, describe_tiling, nearest_config
from tcsched._kernels.templates.gemm.split_k import last_block_reduction
from tcsched._kernels.templates.gemm.widening import may_widen_by_default, with_widening_traits
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Program
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.matmul import Matmul, rotary_of
from tcsched._workloads.gemm.norm import NORM_ROWS
from tcsched._workloads.gemm.packed import PackedDense
from tcsched._workloads.gemm.pixel_boxes import tiled_view
from tcsched._workloads.gemm.tiles import Tiles
from tcsched._workloads.gemm.views import GemmView, view_of
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import Workload


class GemmTemplate(GemmRules):
    operators: ClassVar[tuple[str, ...]] = ("dense", "batch_matmul", "conv1d", "conv2d", "conv3d", "conv2d_transpose")
    has_last_block_reduction = True  # or else split-K always takes a second launch
    can_rotate = False  # or else a rotary embedding always does

    @abstractmethod
    def tiling_traits(self, view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        """Kernels written in this template's manner, with any tile, whose shared memory holds only the stages."""

    def group_rows(self, view: GemmView, config: Config) -> int:
        return group_rows(view, config)

    def has_norm_inside(self, view: GemmView, config: Config) -> bool:
        """Whether each block repeats the workload's norm. Otherwise the norm, if there is one, is launched first."""
        return False

    def priority_for(self, workload: Workload, gpu: Gpu) -> int:
        """For a few rows, a template that would launch the norm gives way to one that has it inside."""
        if self.widens_first(workload):
            return self.priority - (not may_widen_by_default(workload))
        view = view_of(workload)
        has_few_rows = view.workload.norm and view.shape[Role.ROW] <= NORM_ROWS
        return self.priority - bool(has_few_rows and not self.has_norm_inside(view, {"block_m": NORM_ROWS}))

    def arch(self, gpu: Gpu) -> str:
        """What its kernels are compiled for."""
        return gpu.arch

    def rotary_inside(self, workload: Workload, config: Config) -> RotaryInside | None:
        """How the GEMM's own launch applies the workload's rotary embedding to a few rows, if it does."""
        rotary, view = rotary_of(workload), view_of(workload)
        if not (rotary and self.can_rotate) or (config["split_k"] > 1 and not last_block_reduction(view, config)):
            return None
        assert isinstance(workload, Matmul)
        rows = config["block_m"] if "m" in workload.dynamic else workload.m
        return RotaryInside(rotary, workload.cache_slots, config) if rows <= FEW_ROWS else None

    def generate(self, workload: Workload, gpu: Gpu, config: Config, name: str) -> Program:
        """The folder's codegen.py has `gemm_kernel`, which writes one of the program's kernels."""
        module = importlib.import_module("tcsched._kernels.templates.tirx.gemm_program")
        return module.gemm_program(workload, gpu, config, name, self.arch(gpu))

    def accepts(self, workload: Workload) -> bool:
        return isinstance(workload, GemmWorkload) and (self.can_widen_first or not isinstance(workload, PackedDense))

    def configs(self, workload: Workload, gpu: Gpu, space: KnobValues) -> Iterator[Config]:
        return configs_worth_trying(self, self.view(workload), gpu, self._splits_for(workload, space))

    def complete(self, workload: Workload, gpu: Gpu, given: Knobs, space: KnobValues, defaults: Knobs) -> Config:
        config = nearest_config(self, self.view(workload), gpu, given, self._splits_for(workload, space), defaults)
        if self.widens_first(workload) and (reason := self.check_config(workload, gpu, config)):
            raise IllegalConfig(f"the config {self.describe(config)} is refused: {reason}")
        return config

    def _splits_for(self, workload: Workload, space: KnobValues) -> KnobValues:
        return {**space, "split_k": (1,)} if self.widens_first(workload) else space

    def describe(self, config: Config) -> str:
        return describe_tiling(config, self.added_knobs)

    def issued_macs(self, workload: Workload, config: Config) -> int:
        tiles = Tiles(tiled_view(view_of(workload), config), config)
        return tiles.count * tiles.macs_each

    def cost_traits(self, workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        view = self.view(workload)
        reductions = [self.has_last_block_reduction and last_block_reduction(view, config) for config in configs]
        traits = self.tiling_traits(view, gpu, configs).with_values(
            reduction_rounds=[reduction.rounds if reduction else 0 for reduction in reductions],
            shared_bytes=[self.shared_bytes(view, config) for config in configs],
            has_launch_bounds=1,
            group_rows=[self.group_rows(view, config) for config in configs],
        )
        if view.workload.norm:
            traits = with_norm_traits(traits, view, gpu, [self.has_norm_inside(view, config) for config in configs])
        if self.widens_first(workload):
            traits = with_widening_traits(traits, workload)
        if rotary := rotary_of(workload):
            return with_rotary_traits(traits, rotary, [self.rotary_inside(workload, config) for config in configs])
        return traits
