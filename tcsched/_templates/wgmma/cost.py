"""What `wgmma` kernels ask of the hardware."""

from collections.abc import Sequence

from tcsched._cost.kernels import Kernels
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.cost import gemm_traits
from tcsched._templates.warp_specialized.plan import staged_residual
from tcsched._templates.wgmma.plan import WGMMA_M, output_boxes
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import GemmView


def traits(view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
    kernels = gemm_traits(view, gpu, configs, share_of_peak=1.0)
    residuals = sum(access.varies_with(Role.ROW) and access.varies_with(Role.COLUMN) for access in view.epilogue_inputs)
    return kernels.with_values(
        is_persistent=1,
        has_producer=1,
        shared_mma_rows=WGMMA_M,
        overlaps_epilogue=[config.get("tiles_in_flight", 1) > 1 for config in configs],
        store_rounds=[len(output_boxes(view, config)) for config in configs],
        inputs_from_l2=[residuals > bool(staged_residual(view, config)) for config in configs],
        inputs_from_dram=0,
    )
