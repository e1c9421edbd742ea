"""What `tcgen05` kernels ask of the hardware."""

from collections.abc import Sequence

from tcsched._cost.kernels import Kernels
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.cost import gemm_traits
from tcsched._templates.tcgen05.plan import MMA_ROWS, output_boxes
from tcsched._templates.warp_specialized.plan import staged_residual
from tcsched._workloads.gemm.access import VECTOR_BYTES
from tcsched._workloads.gemm.views import GemmView


def traits(view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
    # A thread reads its row's bias from L2, a fragment ahead. Only a residual that TMA stages costs it no load.
    inputs = len(view.epilogue_inputs)
    return gemm_traits(view, gpu, configs, share_of_peak=1.0).with_values(
        is_persistent=1,
        has_producer=1,
        shared_mma_rows=MMA_ROWS,
        has_tensor_memory=1,
        overlaps_epilogue=1,
        store_rounds=[len(output_boxes(view, config)) for config in configs],
        inputs_from_l2=[inputs > bool(staged_residual(view, config)) for config in configs],
        inputs_from_dram=0,
        # Even int8 is never transposed on the way.
        is_async=1,
        vector_bytes=VECTOR_BYTES,
    )
