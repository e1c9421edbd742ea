"""What `wmma` kernels ask of the hardware."""

from collections.abc import Sequence

import numpy as np

from tcsched._cost.kernels import Kernels
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.cost import FRAGMENT, gemm_traits, warp_level_share
from tcsched._workloads.gemm.views import GemmView

# Assumed, not measured: wmma loads no fragments ahead of a barrier, so its tensor cores wait after each.
_SHARE_OF_MMA = 0.9


def traits(view: GemmView, gpu: Gpu, configs: Sequence[Config]) -> Kernels:
    # wmma multiplies int8 in 16×16×16 steps, which run at half the rate from sm_80 on.
    share = _SHARE_OF_MMA * (0.5 if view.a.itemsize == 1 and gpu.capability >= 80 else 1.0)
    fragment_m = np.array([config.get("fragment_m", FRAGMENT) for config in configs], float)
    kernels = gemm_traits(view, gpu, configs, share_of_peak=warp_level_share(gpu) * share)
    return kernels.with_values(fragment=(fragment_m, FRAGMENT**2 / fragment_m), stages_output=1)
