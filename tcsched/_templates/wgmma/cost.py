"""What `wgmma` kernels ask of the hardware."""

from collections.abc import Sequence

from tcsched._cost.kernels import Kernels
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.cost import gemm_traits
from tcsched._templates.wgmma.plan import WGMMA_M
from tcsched._workloads.gemm.views import GemmView


def traits(view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
    kernels = gemm_traits(view, gpu, configs, share_of_peak=1.0)
    return kernels.with_values(is_persistent=1, has_producer=1, shared_mma_rows=WGMMA_M)
