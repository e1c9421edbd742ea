"""Reading a matmul of a packed weight as a workload."""

from tcsched._base.dtypes import canonical_dtype
from tcsched._base.errors import Refused
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_static, size_of
from tcsched._compiler.graph.packed import packed_weight, read_packed
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._compiler.partition.match import Match
from tcsched._tvm.aliases import Expr
from tcsched._workloads.gemm.packed import SMALLEST_BLOCK, PackedDense


def read_packed_dense(graph: Graph, var: Expr, call: Expr, ranges: AxisRanges) -> Match[PackedDense] | None:
    """None if the weight is not packed. Raises Refused if no workload describes it, and it then stays packed."""
    x, operand = call.args
    if (weight := packed_weight(graph, operand)) is None:
        if read_packed(graph, operand) is not None:
            raise Refused("its packed weight has a scale for each input channel. Quantize it in blocks along those.")
        return None
    packing, rows = weight.packing, size_of(dims_of(x)[:-1])
    if not is_static([weight.n]):
        raise Refused("its packed weight has a dynamic number of output channels. Give that axis a size.")
    if packing.block != packing.k and packing.block % SMALLEST_BLOCK:
        raise Refused(f"its packed weight has blocks of {packing.block}, which is no multiple of {SMALLEST_BLOCK}.")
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
