"""Finding every workload of a model, fused as it will be built."""

import functools
from collections import Counter
from dataclasses import dataclass

import tvm

from tcsched._errors import Refused
from tcsched._gpus import Gpu
from tcsched._graph.attention import attention_scores
from tcsched._graph.exprs import GEMMS, op_name
from tcsched._graph.rewrite import Graph, inspect
from tcsched._legality import why_illegal
from tcsched._relax.partition.attention import read_attention
from tcsched._relax.partition.dynamic import AxisRanges, variants
from tcsched._relax.partition.epilogues import with_epilogue
from tcsched._relax.partition.gemms import multiply_accumulates, read_gemm
from tcsched._relax.partition.match import Match
from tcsched._relax.transform.einsum import einsum_macs
from tcsched._strategy.choice import Choice
from tcsched._strategy.registry import no_implementation, shortlist
from tcsched._tvm.aliases import Expr
from tcsched._workloads.records import Workload


@dataclass(frozen=True, eq=False)
class Site:
    """One operator of a model that tensor cores might compute."""

    operator: str
    macs: int
    match: Match[Workload] | None  # None if no workload describes it
    workloads: tuple[Workload, ...]  # one, or with dynamic axes one for each range of sizes
    declined: str | None  # why it may not run on tensor cores


@dataclass(frozen=True)
class Placement:
    """Whether a site runs on tensor cores, and with which configs."""

    site: Site
    choices: dict[Workload, Choice]  # empty if the site is left to the fallback
    declined: str | None


def count_workloads(prepared: tvm.IRModule, gpu: Gpu) -> list[tuple[Workload, int]]:
    """Each distinct workload, illegal ones too, in the model's order and with how often it occurs."""
    return list(Counter(workload for site in find_sites(prepared, gpu) for workload in site.workloads).items())


def find_sites(prepared: tvm.IRModule, gpu: Gpu) -> list[Site]:
    ranges = AxisRanges.of(prepared)
    sites: list[Site] = []
    taken: set[Expr] = set()

    attentions = functools.cache(lambda graph: _attention_sites(graph.as_given(), gpu, ranges, taken))

    def look(graph: Graph, var: Expr, value: Expr) -> None:
        if (attention := attentions(graph).get(var)) is not None:
            sites.append(attention)
        if var in taken:
            return
        if op_name(value) in GEMMS:
            sites.append(_gemm_site(graph, var, value, gpu, ranges, taken))
        elif op_name(value) == "einsum" and (macs := ranges.nominal(einsum_macs(value))):
            sites.append(Site("einsum", macs, None, (), "only an einsum of two float tensors becomes a matmul."))

    inspect(prepared, look)
    return sites


def _attention_sites(graph: Graph, gpu: Gpu, ranges: AxisRanges, taken: set[Expr]) -> dict[Expr, Site]:
    """By the variable of the first matmul. One that is declined counts no work, since its matmuls are sites too."""
    sites = {}
    for second, scores in attention_scores(graph).items():
        try:
            match, covered = read_attention(graph, second, scores, ranges)
            workloads = variants(match.workload, match.extents, ranges)
        except Refused as error:
            sites[scores.first] = Site("attention", 0, None, (), str(error))
            continue
        if declined := why_illegal(match.workload, gpu) or _why_no_implementation(match.workload, gpu):
            sites[scores.first] = Site("attention", 0, match, (match.workload,), declined)
        else:
            macs = sum(multiply_accumulates(var, graph.value(var), ranges) for var in (scores.first, second))
            sites[scores.first] = Site("attention", macs, match, workloads, None)
            taken.update(covered)
    return sites


def _why_no_implementation(workload: Workload, gpu: Gpu) -> str | None:
    listed = shortlist(workload, gpu)
    return None if listed.open else str(no_implementation(workload, gpu, listed.closed))


def _gemm_site(graph: Graph, var: Expr, call: Expr, gpu: Gpu, ranges: AxisRanges, taken: set[Expr]) -> Site:
    operator, macs = op_name(call).removeprefix("nn."), multiply_accumulates(var, call, ranges)
    try:
        match = read_gemm(graph, var, call, ranges)
        if declined := why_illegal(match.workload, gpu):
            return Site(operator, macs, match, (match.workload,), declined)
        match, covered = with_epilogue(graph, match, taken)
        workloads = variants(match.workload, match.extents, ranges)
    except Refused as error:
        return Site(operator, macs, None, (), str(error))
    taken.update(covered)
    return Site(operator, macs, match, workloads, None)
