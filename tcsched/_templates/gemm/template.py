"""The template interface, for any workload that has a GEMM view."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tcsched._cost.kernels import Kernels
from tcsched._cost.occupancy import occupancy_of
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.base import Knobs, KnobValues, Program, Template
from tcsched._templates.gemm.grid import group_rows
from tcsched._templates.gemm.rules import GemmRules
from tcsched._templates.gemm.space import configs_worth_trying, describe_tiling, nearest_config
from tcsched._workloads.gemm.views import GemmView, view_of
from tcsched._workloads.gemm.workload import GemmWorkload
from tcsched._workloads.records import Workload

if TYPE_CHECKING:
    from tcsched._templates.gemm.problem import Problem


class GemmTemplate(GemmRules, Template):
    operators = ("dense", "batch_matmul", "conv1d", "conv2d", "conv3d", "conv2d_transpose")

    @abstractmethod
    def tiling_traits(self, view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        """Kernels written in this template's manner, with any tile, whose shared memory holds only the stages."""

    @abstractmethod
    def generate_gemm(self, problem: "Problem", gpu: Gpu, config: Config, name: str) -> Program: ...

    def group_rows(self, view: GemmView, config: Config) -> int:
        return group_rows(view, config)

    def accepts(self, workload: Workload) -> bool:
        return isinstance(workload, GemmWorkload)

    def why_not(self, workload: Workload, gpu: Gpu) -> str | None:
        return self.check_view(view_of(workload), gpu)

    def check_config(self, workload: Workload, gpu: Gpu, config: Config) -> str | None:
        return self.check_kernel(view_of(workload), gpu, config)

    def configs(self, workload: Workload, gpu: Gpu, space: KnobValues) -> Iterator[Config]:
        return configs_worth_trying(self, view_of(workload), gpu, space)

    def complete(self, workload: Workload, gpu: Gpu, given: Knobs, space: KnobValues, defaults: Knobs) -> Config:
        return nearest_config(self, view_of(workload), gpu, given, space, defaults)

    def describe(self, config: Config) -> str:
        return describe_tiling(config, self.added_knobs)

    def issued_macs(self, workload: Workload, config: Config) -> int:
        tiles = workload.tiles(config)
        return tiles.count * tiles.macs_each

    def cost_traits(self, workload: Workload, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        view = view_of(workload)
        return self.tiling_traits(view, gpu, configs).with_values(
            shared_bytes=[self.shared_bytes(view, config) for config in configs],
            has_launch_bounds=1,
            group_rows=[self.group_rows(view, config) for config in configs],
        )

    def blocks_per_sm(self, workload: Workload, gpu: Gpu, config: Config) -> int:
        return int(occupancy_of(self.cost_traits(workload, gpu, [config]), gpu).blocks[0])

    def generate(self, workload: Workload, gpu: Gpu, config: Config, name: str) -> Program:
        from tcsched._templates.gemm.problem import problem_of_workload

        return self.generate_gemm(problem_of_workload(workload), gpu, config, name)
