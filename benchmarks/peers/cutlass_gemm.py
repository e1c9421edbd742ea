"""CUTLASS's multistage GEMM."""

from typing import Any

from benchmarks.peers.cutlass_compile import CutlassOp, listed
from benchmarks.peers.kernel import PeerKernel


def gemm_op(*, transpose_a: bool = False, transpose_b: bool = True, **options: Any) -> CutlassOp:
    """With `transpose_a`, a is [k, m]; with `transpose_b`, b is [n, k]. `options` are CutlassOp's fields."""
    a_layout, b_layout = ("ColumnMajor" if transposed else "RowMajor" for transposed in (transpose_a, transpose_b))
    definition = f"""
using Op = gemm::kernel::DefaultGemm<
    Operand, layout::{a_layout}, 16 / sizeof(Operand), Operand, layout::{b_layout}, 16 / sizeof(Operand),
    Result, layout::RowMajor, Sum, arch::OpClassTensorOp, arch::Sm80,
    Tile, WarpTile, Instruction, Ending, Order, kStages, false, Product>::GemmKernel;
"""
    return CutlassOp("cutlass/gemm/kernel/default_gemm.h", definition, **options)


def cutlass_gemm(
    sizes: tuple[int, int, int], *, transpose_a: bool = False, transpose_b: bool = True, **options: Any
) -> PeerKernel:
    """`sizes` is (m, n, k)."""
    m, n, k = sizes
    op = gemm_op(transpose_a=transpose_a, transpose_b=transpose_b, **options)
    grid = op.grid(m, n)
    params = f"""const Op::Params params(
      gemm::GemmCoord({listed(*sizes)}), gemm::GemmCoord({listed(*grid)}),
      {{a, {m if transpose_a else k}}}, {{b, {k if transpose_b else n}}}, {{c, {n}}}, {{c, {n}}}, {{1, 0}});"""
    return op.with_fixed_shape(params, grid)
