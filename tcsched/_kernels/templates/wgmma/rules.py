"""The `wgmma` template's rules."""

from collections.abc import Sequence
from typing import ClassVar

from tcsched._cuda.gpus import MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM, WARP, Gpu
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import WARPGROUP, WGMMA_M
from tcsched._kernels.templates.base import Knobs
from tcsched._kernels.templates.checks import check_wgmma
from tcsched._kernels.templates.gemm.cost import gemm_traits
from tcsched._kernels.templates.gemm.grid import cluster_size, output_tiles
from tcsched._kernels.templates.gemm.rules import COMMON_KEYS, accumulator_registers
from tcsched._kernels.templates.gemm.template import GemmTemplate
from tcsched._kernels.templates.warp_specialized.plan import (
    check_block_k,
    check_cluster,
    check_stages,
    check_view,
    gather_registers,
    gathers,
    has_tiles_for_cluster,
    shared_bytes_each,
    staged_residual,
)
from tcsched._kernels.templates.wgmma import plan
from tcsched._runtime.kernel import Config
from tcsched._runtime.launch_limits import MAX_TMA_BOX
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.pixel_boxes import GATHER
from tcsched._workloads.gemm.views import GemmView

_CONSUMER_OVERHEAD = 36
_INSTRUCTION_OVERHEAD = 26


class WgmmaTemplate(GemmTemplate):
    name = "wgmma"
    version = 4
    priority = 20
    can_widen_first = True
    keys = (*COMMON_KEYS, "tiles_in_flight", "window_copy", "cluster_m", "blocks_per_sm")
    added_knobs: ClassVar[Knobs] = {"tiles_in_flight": 1, "window_copy": GATHER, "cluster_m": 1, "blocks_per_sm": 1}

    def check_view(self, view: GemmView, gpu: Gpu) -> str | None:
        if reason := check_wgmma(gpu):
            return reason
        return check_view(view, self.name)

    def check_tiling(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        if reason := check_block_k(view, config):
            return reason
        if config["warps_m"] not in (4, 8, 12) or config["warps_n"] != 1:
            return "warps_m must be 4, 8 or 12, for one to three consumer warpgroups, and warps_n must be 1."
        if plan.is_pingpong(config) and (config["tiles_in_flight"], config["warps_m"]) != (2, 4):
            return "tiles_in_flight must be 1, or 2 with warps_m=4: two consumer warpgroups then take alternate tiles."
        if config["block_m"] * 4 not in (WGMMA_M * config["warps_m"], 2 * WGMMA_M * config["warps_m"]):
            return f"block_m={config['block_m']} must give each consumer warpgroup 64 or 128 rows."
        is_one_box = not gathers(view) and view.a.is_contiguous_along(Role.REDUCTION)
        if is_one_box and config["block_m"] > MAX_TMA_BOX:
            return f"block_m={config['block_m']} must be at most {MAX_TMA_BOX} here, the most rows that a TMA box has."
        return check_stages(view, config)

    def check_resources(self, view: GemmView, gpu: Gpu, config: Config) -> str | None:
        blocks = config["blocks_per_sm"]
        if blocks > 1 and (needed := self.shared_bytes(view, config)) > (most := shared_bytes_each(gpu, blocks)):
            return f"it needs {needed} bytes of shared memory, and each of {blocks} blocks on an SM has {most}."
        return super().check_resources(view, gpu, config)

    def check_knobs(self, config: Config) -> str | None:
        blocks = config["blocks_per_sm"]
        if blocks > 1 and (blocks, plan.consumers(config), config["cluster_m"]) != (2, 1, 1):
            return "blocks_per_sm must be 1, or 2 with warps_m=4, tiles_in_flight=1 and cluster_m=1."
        return check_cluster(config)

    def suits_shape(self, view: GemmView, gpu: Gpu, config: Config) -> bool:
        if config["blocks_per_sm"] > 1:
            return output_tiles(view, config) > gpu.sms
        return has_tiles_for_cluster(view, config)

    def threads(self, config: Config) -> int:
        return WARPGROUP + WARP * plan.consumer_warps(config) * config["warps_n"]

    def shared_bytes(self, view: GemmView, config: Config) -> int:
        return plan.shared_layout(view, config).nbytes

    def registers(self, view: GemmView, config: Config) -> int:
        needed = accumulator_registers(view, config) + _CONSUMER_OVERHEAD + plan.input_registers(view, config)
        if not gathers(view):
            return needed
        # A gathering producer takes registers from the consumers.
        producer, consumer = plan.register_shares(view, config)
        if gather_registers(view, config) > producer:
            return MAX_REGISTERS_PER_THREAD + 1
        return needed + self.register_budget(config) - consumer

    def register_budget(self, config: Config) -> int:
        return plan.most_consumer_registers(config)

    def check_accumulator(self, view: GemmView, config: Config) -> str | None:
        most = plan.register_shares(view, config)[1] - WARP
        if (needed := accumulator_registers(view, config)) > most:
            return f"its accumulator needs {needed} registers a thread, of {most} at most, and wgmma cannot spill."
        # ptxas wants each instruction to fit the registers that a thread starts with, whatever setmaxnreg adds later.
        most = REGISTERS_PER_SM // (self.threads(config) * config["blocks_per_sm"]) - _INSTRUCTION_OVERHEAD
        if (needed := needed * WGMMA_M // plan.consumer_rows(config)) > most:
            consumers = plan.consumers(config) * config["blocks_per_sm"]
            return (
                f"with {consumers} consumers on an SM a wgmma may write {most} registers, not {needed}. Lower block_n."
            )
        return None

    def tiling_traits(self, view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
        residuals = sum(each.varies_with(Role.ROW) and each.varies_with(Role.COLUMN) for each in view.epilogue_inputs)
        return gemm_traits(view, gpu, configs, share_of_peak=1.0).with_values(
            is_persistent=1,
            has_producer=1,
            multicast=[[1] * len(configs), list(map(cluster_size, configs))],
            has_cluster=[cluster_size(config) > 1 for config in configs],
            has_second_block=[config.get("blocks_per_sm", 1) > 1 for config in configs],
            shared_mma_rows=WGMMA_M,
            overlaps_epilogue=[config.get("tiles_in_flight", 1) > 1 for config in configs],
            store_rounds=[len(plan.output_boxes(view, config)) for config in configs],
            inputs_from_l2=[residuals > bool(staged_residual(view, config)) for config in configs],
            inputs_from_dram=0,
        )
