"""What it takes to widen packed weights into the workspace, for a template that reads only float16 ones."""

from tcsched._base.dtypes import itemsize
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.hardware import WGMMA_M
from tcsched._workloads.epilogue import RESIDUAL
from tcsched._workloads.gemm.packed import PackedDense

_MOST_DEFAULT_BYTES = 256 << 20  # weights are packed to save memory, and a vocabulary's would take gigabytes


def widened_bytes(workload: PackedDense) -> int:
    return workload.n * workload.k * itemsize("float16")


def may_widen_by_default(workload: PackedDense) -> bool:
    """Whether the estimate may choose it. A tuning record or a pin always may.

    A norm's launch widens too. The projections that add a residual have no such launch, and one of their own would take
    a decoder's layer above eight.
    """
    closes_a_layer = not workload.norm and any(step.operand == RESIDUAL for step in workload.epilogue)
    return workload.m > WGMMA_M and widened_bytes(workload) <= _MOST_DEFAULT_BYTES and not closes_a_layer


def with_widening_traits(traits: Kernels, workload: PackedDense) -> Kernels:
    stored = sum(tensor.nbytes_at({}) for tensor in workload.weight_tensors)
    return traits.with_values(
        extra_launches=traits.extra_launches + (not workload.norm), extra_dram_bytes=stored + widened_bytes(workload)
    )
