"""A workload of any kind, as it was found in a graph."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from tcsched._tvm.aliases import Dim, Expr
from tcsched._workloads.records import Workload

WorkloadT = TypeVar("WorkloadT", bound=Workload, covariant=True)


@dataclass(frozen=True, eq=False)
class Match(Generic[WorkloadT]):
    """Its tensors have the workload's elements in the workload's order, in any shape."""

    workload: WorkloadT
    inputs: tuple[Expr, ...]  # one for each of `workload.inputs`
    extents: dict[str, Dim]  # the value of each of the workload's run-time extents
    result: Expr  # the variable that the kernel gives
    updates: tuple[Expr, ...] = ()  # the variable of the write that gives each of `workload.updated` its new value
