"""A workload of any kind, as it was found in a graph."""

from dataclasses import dataclass

from tcsched._tvm.aliases import Dim, Expr
from tcsched._workloads.records import Workload


@dataclass(frozen=True, eq=False)
class Match:
    """Its tensors have the workload's elements in the workload's order, in any shape."""

    workload: Workload
    inputs: tuple[Expr, ...]  # one for each of `workload.inputs`
    extents: dict[str, Dim]  # the value of each of the workload's run-time extents
    result: Expr  # the variable that the kernel gives
