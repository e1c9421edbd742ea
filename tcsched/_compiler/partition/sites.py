"""Finding every workload of a model, fused as it will be built."""

import functools
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._compiler.graph.attention import ATTENTION, AttentionCall
from tcsched._compiler.graph.exprs import GEMMS, dims_of, op_name
from tcsched._compiler.graph.rewrite import Graph, inspect, rewrite_bindings
from tcsched._compiler.partition.attention import read_attention
from tcsched._compiler.partition.attention_quantized import QUANTIZED, quantized_attentions
from tcsched._compiler.partition.dynamic import AxisRanges, default_workloads
from tcsched._compiler.partition.epilogues import with_epilogue
from tcsched._compiler.partition.gemms import multiply_accumulates, read_gemm
from tcsched._compiler.partition.match import Match
from tcsched._compiler.partition.norms import with_norms
from tcsched._compiler.partition.rotary import with_rotary
from tcsched._compiler.partition.variants import Variant
from tcsched._compiler.transform.attention import written_out
from tcsched._compiler.transform.cast_exemptions import why_left_in_float32
from tcsched._cuda.gpus import Gpu
from tcsched._search.strategy.registry import no_implementation, shortlist
from tcsched._tvm.aliases import Expr
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.legality import why_illegal
from tcsched._workloads.records import Workload


@dataclass(frozen=True, eq=False)
class Site:
    """One operator of a model that tensor cores might compute."""

    operator: str
    macs: int
    match: Match[Workload] | None  # None if no workload describes it
    workloads: tuple[Workload, ...]  # one, or with dynamic axes one for each range of sizes
    declined: str | None  # why it may not run on tensor cores
    variants: tuple[Variant, ...] = ()  # one for each workload, once they have configs
    if_fused: Match[Workload] | None = None  # of a float32 or quantized attention: its sizes in float16, with no inputs
    steps: int = 1  # of the loops around it, once it is emitted


def find_sites(prepared: tvm.IRModule, gpu: Gpu) -> tuple[tvm.IRModule, list[Site]]:
    """The module with each declined attention decomposed, and its sites in the model's order."""
    ranges = AxisRanges.of(prepared)
    mod, declined = _with_declined_decomposed(prepared, gpu, ranges)
    sites: list[Site] = []
    of_block = functools.cache(lambda graph: _sites_of_block(graph.as_given(), gpu, ranges))
    written_in_block = functools.cache(lambda graph: _left_written_out(graph.as_given(), gpu, ranges))

    def look(graph: Graph, var: Expr, value: Expr) -> None:
        found = declined.get(var) or written_in_block(graph).get(var), of_block(graph).get(var)
        sites.extend(with_reason_of_cast(site, mod, var, value) for site in found if site)

    inspect(mod, look)
    return mod, sites


def _with_declined_decomposed(mod: tvm.IRModule, gpu: Gpu, ranges: AxisRanges) -> tuple[tvm.IRModule, dict[Expr, Site]]:
    """With the sites of those attentions, by the variable of each one's first matmul."""
    whole, declined = functools.cache(Graph.as_given), {}

    def rule(graph: Graph, var: Expr, call: Expr) -> Expr | None:
        if op_name(call) != ATTENTION or not (site := _attention_site(whole(graph), var, gpu, ranges, ())[0]).declined:
            return None
        first, *_, result = AttentionCall.of(call).decomposed(graph.builder, var.name)
        declined[first] = site
        return result

    return rewrite_bindings(mod, rule), declined


def _left_written_out(graph: Graph, gpu: Gpu, ranges: AxisRanges) -> dict[Expr, Site]:
    """The attentions that could not become the operator, so that the report gives the reason. Keys are as above."""
    found = filter(None, (written_out(graph, binding.var, binding.value) for binding in graph.bindings))
    sites = {each.variables[0]: Site(ATTENTION, 0, None, (), each.obstacle) for each in found if each.obstacle}
    for var, match in quantized_attentions(graph, ranges):
        reason = _why_no_kernel(match.workload, gpu)
        sites[var] = Site(ATTENTION, 0, None, (), reason or QUANTIZED, if_fused=None if reason else match)
    return sites


def with_reason_of_cast(site: Site, mod: tvm.IRModule, var: Expr, call: Expr) -> Site:
    """The legality rule advises `--cast float16`, which is no help for a GEMM that the cast has left alone."""
    return replace(site, declined=why_left_in_float32(mod, var, call) or site.declined)


def _sites_of_block(graph: Graph, gpu: Gpu, ranges: AxisRanges) -> dict[Expr, Site]:
    """By the variable of the matmul, convolution or attention that each starts with.

    A kernel reads past views and casts, so it may want a value from the middle of another kernel, which is never
    stored. The fallback would have to compute that value again, GEMM and all. So the other kernel ends there instead.
    """
    ends: set[Expr] = set()  # the operators that no kernel may take in, since their operand must be stored
    while True:
        sites = _match_block(graph, gpu, ranges, ends)
        unstored = {each for var, site in sites.items() for each in _before_result(graph, var, site)}
        read = {var for site in sites.values() for var in _variables_read(site)}
        if not (wanted := read & unstored):
            return sites
        ends.update(user for var in wanted for user in graph.users(var))


def _match_block(graph: Graph, gpu: Gpu, ranges: AxisRanges, ends: set[Expr]) -> dict[Expr, Site]:
    operators = {binding.var: op_name(graph.given(binding.var)) for binding in graph.bindings}
    sites, taken = {}, set(ends)
    for var in (var for var, name in operators.items() if name == ATTENTION):
        sites[var], covered = _attention_site(graph, var, gpu, ranges, ends)
        taken.update(covered)
    sites |= {var: gemm_site(graph, var, gpu, ranges, taken) for var, name in operators.items() if name in GEMMS}
    return sites | _sites_with_norms(graph, sites, gpu, ranges, taken - ends)


def _sites_with_norms(
    graph: Graph, sites: Mapping[Expr, Site], gpu: Gpu, ranges: AxisRanges, taken: Container[Expr]
) -> dict[Expr, Site]:
    accepted: dict[Expr, Any] = {var: site.match for var, site in sites.items() if site.match and not site.declined}
    matmuls = {var: match for var, match in accepted.items() if isinstance(match.workload, Matmul)}
    return {
        var: replace(sites[var], match=match, workloads=default_workloads(match, ranges))
        for var, match in with_norms(graph, matmuls, ranges, taken).items()
        if not _why_no_implementation(match.workload, gpu)
    }


def _variables_read(site: Site) -> Iterator[Expr]:
    if site.match and not site.declined:
        for tensor in site.match.inputs:
            yield from relax.analysis.free_vars(tensor)


def _before_result(graph: Graph, var: Expr, site: Site) -> Iterator[Expr]:
    if site.match and not site.declined and not var.same_as(site.match.result):
        yield var
        for user in graph.users(var):  # there is one, but for a gate's two halves
            yield from _before_result(graph, user, site)


def _attention_site(
    graph: Graph, var: Expr, gpu: Gpu, ranges: AxisRanges, ends: Container[Expr]
) -> tuple[Site, list[Expr]]:
    """With the variables that it covers. One that is declined counts no work, since its matmuls are sites too."""
    try:
        match, covered = read_attention(graph, var, ranges, ends)
        workloads = default_workloads(match, ranges)
    except Refused as error:
        return Site(ATTENTION, 0, None, (), str(error)), []
    if declined := _why_no_kernel(match.workload, gpu):
        half = replace(match, workload=replace(match.workload, dtype="float16"), inputs=())
        if_fused = None if _why_no_kernel(half.workload, gpu) else half
        return Site(ATTENTION, 0, match, (match.workload,), declined, if_fused=if_fused), []
    attention = AttentionCall.of(graph.given(var))
    scores, widths = dims_of(attention.scores()[0]), (dims_of(attention.query)[-1], dims_of(var)[-1])
    macs = sum(ranges.nominal_size([*scores, width]) for width in widths)
    return Site(ATTENTION, macs, match, workloads, None), covered


def _why_no_kernel(workload: Workload, gpu: Gpu) -> str | None:
    return why_illegal(workload, gpu) or _why_no_implementation(workload, gpu)


def _why_no_implementation(workload: Workload, gpu: Gpu) -> str | None:
    listed = shortlist(workload, gpu)
    return None if listed.open else str(no_implementation(workload, gpu, listed.closed))


def gemm_site(graph: Graph, var: Expr, gpu: Gpu, ranges: AxisRanges, taken: set[Expr]) -> Site:
    """Its epilogue takes in none of `taken`, and is added to it."""
    call = graph.given(var)
    operator, macs = op_name(call).removeprefix("nn."), multiply_accumulates(var, call, ranges)
    try:
        match = read_gemm(graph, var, call, ranges)
        if declined := why_illegal(match.workload, gpu):
            return Site(operator, macs, match, (match.workload,), declined)
        match, covered = with_epilogue(graph, match, taken, lambda each: not _why_no_implementation(each, gpu))
        match = with_rotary(graph, match, taken)
        workloads = default_workloads(match, ranges)
    except Refused as error:
        return Site(operator, macs, None, (), str(error))
    taken.update(covered)
    return Site(operator, macs, match, workloads, None)
