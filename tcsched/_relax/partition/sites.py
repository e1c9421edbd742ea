"""Finding every product of a model, fused as it will be built."""

from collections import Counter
from dataclasses import dataclass

import tvm

from tcsched._errors import Refused
from tcsched._gpus import Gpu
from tcsched._graph.exprs import PRODUCTS, Expr, op_name
from tcsched._graph.rewrite import Graph, inspect
from tcsched._legality import why_illegal
from tcsched._relax.partition.dynamic import AxisRanges, variants
from tcsched._relax.partition.epilogues import with_epilogue
from tcsched._relax.partition.gemms import Product, multiply_accumulates, read_product
from tcsched._relax.passes import prepare
from tcsched._relax.transform.einsum import einsum_macs
from tcsched._workloads.records import Workload


@dataclass(frozen=True, eq=False)
class Site:
    """One matmul or convolution of a model."""

    operator: str
    macs: int
    product: Product | None  # None if no workload describes it
    workloads: tuple[Workload, ...]  # one, or with dynamic axes one for each range of sizes
    fault: str | None  # why it may not run on tensor cores


def model_workloads(mod: tvm.IRModule, gpu: Gpu) -> list[tuple[Workload, int]]:
    """Each distinct workload, illegal ones too, in the model's order and with how often it occurs."""
    return list(Counter(workload for site in find_sites(prepare(mod), gpu) for workload in site.workloads).items())


def find_sites(prepared: tvm.IRModule, gpu: Gpu) -> list[Site]:
    ranges = AxisRanges.of(prepared)
    sites: list[Site] = []
    taken: set[Expr] = set()

    def look(graph: Graph, var: Expr, value: Expr) -> None:
        if op_name(value) in PRODUCTS:
            sites.append(_site(graph, var, value, gpu, ranges, taken))
        elif op_name(value) == "einsum" and (macs := ranges.nominal(einsum_macs(value))):
            sites.append(Site("einsum", macs, None, (), "only an einsum of two float tensors becomes a product."))

    inspect(prepared, look)
    return sites


def _site(graph: Graph, var: Expr, call: Expr, gpu: Gpu, ranges: AxisRanges, taken: set[Expr]) -> Site:
    operator, macs = op_name(call).removeprefix("nn."), multiply_accumulates(var, call, ranges)
    try:
        product = read_product(graph, var, call, ranges)
        if fault := why_illegal(product.workload, gpu):
            return Site(operator, macs, product, (product.workload,), fault)
        product, covered = with_epilogue(graph, product, taken)
        workloads = variants(product.workload, product.extents, ranges)
    except Refused as error:
        return Site(operator, macs, None, (), str(error))
    taken.update(covered)
    return Site(operator, macs, product, workloads, None)
