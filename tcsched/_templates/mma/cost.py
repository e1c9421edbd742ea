"""What `mma` kernels ask of the hardware."""

from collections.abc import Sequence

from tcsched._cost.kernels import Kernels
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.cost import gemm_traits, warp_level_share
from tcsched._templates.mma.registers import held_inputs
from tcsched._workloads.gemm.views import GemmView


def traits(view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
    held = [held_inputs(view, config) for config in configs]
    return gemm_traits(view, gpu, configs, share_of_peak=warp_level_share(gpu)).with_values(
        input_registers=[sum(tensors.values()) for tensors in held],
        inputs_from_l2=[len(tensors) < len(view.epilogue_inputs) for tensors in held],
        inputs_from_dram=0,
    )
