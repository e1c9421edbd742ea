"""The least time that a GPU's published peaks allow a workload."""

import math
from dataclasses import dataclass

from tcsched._gpus import Gpu
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.records import Workload


@dataclass(frozen=True)
class Roofline:
    flops: int  # two for each multiply-accumulate, integer ones too
    moved_bytes: float
    peak_flops_per_s: float
    bytes_per_s: float

    @property
    def seconds(self) -> float:
        return max(self.flops / self.peak_flops_per_s, self.moved_bytes / self.bytes_per_s)

    @property
    def bound(self) -> str:
        return "compute" if self.flops / self.peak_flops_per_s == self.seconds else "memory"


def tensor_bytes(workload: Workload) -> int:
    return sum(tensor.nbytes_at(workload.extents) for tensor in (*workload.inputs, workload.output))


def roofline_of(workload: Workload, gpu: Gpu) -> Roofline:
    """Each element that is needed crosses the memory bus once."""
    skipped = workload.inputs[0].nbytes_at(workload.extents) * (1 - _share_of_input_read(workload))
    peak = 2 * gpu.peak_macs_per_s(workload.accumulate)
    return Roofline(2 * workload.macs, tensor_bytes(workload) - skipped, peak, gpu.dram_gb_per_s * 1e9)


def _share_of_input_read(workload: Workload) -> float:
    """A stride longer than the kernel steps over pixels."""
    if not isinstance(workload, Conv) or workload.transposed:
        return 1
    sides = zip(workload.output_image, workload.kernel, workload.image, strict=True)
    return math.prod(min(1, positions * taps / size) for positions, taps, size in sides)
