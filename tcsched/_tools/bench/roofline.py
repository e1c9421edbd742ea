"""The least time that a GPU's published peaks allow a workload."""

from dataclasses import dataclass
from typing import Any

from tcsched._cuda.gpus import Gpu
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

    def fields(self, gpu: Gpu, seconds: float | None) -> dict[str, Any]:
        """For a row of results. A GPU with no published peaks has no roofline."""
        fields = {"flops_per_byte": self.flops / self.moved_bytes, "tflops": seconds and self.flops / seconds / 1e12}
        if not gpu.has_published_peaks:
            return fields
        share = seconds and self.seconds / seconds
        return {**fields, "peak_tflops": self.peak_flops_per_s / 1e12, "bound": self.bound, "roofline_share": share}


def roofline_of(workload: Workload, gpu: Gpu) -> Roofline:
    peak = 2 * gpu.peak_macs_per_s(workload.accumulate)
    return Roofline(2 * workload.macs, workload.least_bytes, peak, gpu.dram_gb_per_s * 1e9)
