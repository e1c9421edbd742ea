"""Reading a matmul of a packed weight as a workload."""

from tcsched._base.dtypes import canonical_dtype
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_static, size_of
from tcsched._compiler.graph.packed import packed_weight
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._compiler.partition.match import Match
from tcsched._tvm.aliases import Expr
from tcsched._workloads.gemm.packed import SMALLEST_BLOCK, PackedDense


def read_packed_dense(graph: Graph, var: Expr, call: Expr, ranges: AxisRanges) -> Match[PackedDense] | None:
    """None if no such workload describes it. The fallback then widens any packed weight for a float16 GEMM."""
    x, operand = call.args
    if (weight := packed_weight(graph, operand)) is None:
        return None
    packing, rows = weight.packing, size_of(dims_of(x)[:-1])
    if not is_static([weight.n]) or (packing.block != packing.k and packing.block % SMALLEST_BLOCK):
        return None
    if weight.dtype != "float16" or dtype_of(x) != "float16":
        return None  # the legality rule gives the reason, as it does for any other float32 GEMM
    extents = {} if isinstance(rows, int) else {"m": rows}
    workload = PackedDense(
        m=ranges.least(rows) if extents else rows,
        n=weight.n,
        k=packing.k,
        weight_dtype=packing.weight_dtype,
        block=packing.block,
        scale_dtype=dtype_of(weight.scales),
        zero_point=packing.zero_point,
        offset=packing.offset,
        dequantize=packing.rounded_to(weight.dtype),
        out=canonical_dtype(dtype_of(var)),
        dynamic=tuple(extents),
    )
    return Match(workload, (x, *weight.tensors), extents, var)
