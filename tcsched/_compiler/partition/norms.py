"""Giving a norm to the dense layers that read it, where that can save a launch and adds none at many rows."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace

from tvm import relax

from tcsched._base.errors import Refused
from tcsched._compiler.graph.exprs import GEMMS, RESHAPES, op_name
from tcsched._compiler.graph.norms import NormMatch, read_norm
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._compiler.partition.match import Match
from tcsched._tvm.aliases import Expr
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.norm import NORM_ROWS
from tcsched._workloads.gemm.packed import PackedDense


def with_norms(
    graph: Graph, matches: Mapping[Expr, Match[Matmul]], ranges: AxisRanges, taken: Container[Expr]
) -> dict[Expr, Match[Matmul]]:
    """Those of the matches that gain a norm. Each goes by its matmul's variable, and kernels compute all of `taken`."""
    readers: dict[Expr, dict[Expr, NormMatch]] = defaultdict(dict)  # by a variable of each norm
    for var, match in matches.items():
        if found := read_norm(graph, match.inputs[0]):
            readers[found.variables[0]][var] = found
    fused: dict[Expr, Match[Matmul]] = {}
    for norms in readers.values():
        rows = [matches[var].extents.get("m", matches[var].workload.m) for var in norms]
        # At many rows, each reader launches the norm for itself.
        fewest = [ranges.least(each) if len(norms) == 1 else ranges.greatest(each) for each in rows]
        has_few_rows = all(each is not None and each <= NORM_ROWS for each in fewest)
        shares_launch = len(norms) == 1 and isinstance(matches[next(iter(norms))].workload, PackedDense)  # to widen
        if not (has_few_rows or shares_launch) or _has_other_readers(graph, norms):
            continue
        if _would_be_a_launch(graph, next(iter(norms.values())).x, taken):
            try:
                fused |= {var: _with_norm(matches[var], found) for var, found in norms.items()}
            except Refused:  # no workload has a norm at this shape
                continue
    return fused


def _has_other_readers(graph: Graph, norms: Mapping[Expr, NormMatch]) -> bool:
    covered = {var for found in norms.values() for var in found.variables}
    uses = [user for var in covered for user in graph.users(var) if user not in covered]
    return len(uses) != len(norms) or not all(isinstance(var, relax.DataflowVar) for var in covered)


def _would_be_a_launch(graph: Graph, x: Expr, taken: Container[Expr]) -> bool:
    """The fallback joins a norm to the arithmetic that gives its input, at any number of rows.

    An embedding's norm is taken all the same, so that a model's first layer has the kernels of the others.
    """
    x = graph.before(x, *RESHAPES)
    return x in taken or op_name(graph.value(x)) in ("", "take", *GEMMS)


def _with_norm(match: Match[Matmul], found: NormMatch) -> Match[Matmul]:
    workload = replace(match.workload, norm=found.norm)
    _, weights, others = workload.split_inputs(match.inputs)
    return replace(match, workload=workload, inputs=(found.x, *weights, *found.tensors, *others))
