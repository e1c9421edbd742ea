"""What the workloads that are one implicit GEMM share."""

from dataclasses import dataclass

from tcsched._workloads.records import Workload


@dataclass(frozen=True, kw_only=True)
class GemmWorkload(Workload):
    """Two operands, one reduction and an epilogue."""
