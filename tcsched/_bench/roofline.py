"""The least time that a GPU's published peaks allow a workload."""

from dataclasses import dataclass

from tcsched._gpus import Gpu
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
    peak = 2 * gpu.peak_macs_per_s(workload.accumulate)
    return Roofline(2 * workload.macs, workload.least_bytes, peak, gpu.dram_gb_per_s * 1e9)
