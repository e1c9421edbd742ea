"""Split-K's second launch for a function that TVM builds, which cannot call the one that the templates share."""

import functools
import operator
from collections.abc import Mapping

from tvm import tirx

from tcsched._base.sizes import bind, ceil_div
from tcsched._kernels.templates.gemm.problem import Problem
from tcsched._kernels.templates.wmma.tiling import Tiling
from tcsched._tvm.aliases import Buffer, PrimExpr, Stmt
from tcsched._workloads.gemm.access import Access, Role

_THREADS = 256


def reduction(problem: Problem, tiling: Tiling, workspace: Buffer, flat: Mapping[str, Buffer], splits: int) -> Stmt:
    """A thread for each cell of the GEMM adds its partial sums, in order, and applies the epilogue."""
    batches, rows, columns, _ = (bind(problem.view.extent(role), tiling.extents) for role in Role)
    cells = batches * rows * columns
    block, thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
    cell = block * _THREADS + thread
    indices = {Role.BATCH: cell // (rows * columns), Role.ROW: cell // columns % rows, Role.COLUMN: cell % columns}

    def element(access: Access) -> PrimExpr:
        return flat[access.tensor.name][tiling.locate(access, indices)[0]]

    total = functools.reduce(operator.add, (workspace[split * cells + cell] for split in range(splits)))
    value = problem.epilogue(total.astype(problem.view.workload.accumulate), list(map(element, problem.extras)))
    offset, inside, _ = tiling.locate(problem.out, indices)
    body = tirx.IfThenElse(tirx.all(cell < cells, *inside), tirx.BufferStore(flat["out"], value, [offset]), None)
    for var, tag, extent in ((thread, "threadIdx.x", _THREADS), (block, "blockIdx.x", ceil_div(cells, _THREADS))):
        body = tirx.AttrStmt(
            tirx.IterVar((0, extent), var, tirx.IterVar.ThreadIndex, tag), "thread_extent", extent, body
        )
    return body
