"""A warp's matrix instructions. Their operands are fragments: the words that each lane holds of a matrix."""

from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.ptx.inline import Written, instruction
from tcsched._tvm.aliases import PrimExpr

MATRIX_LINES = 8  # ldmatrix and stmatrix move matrices of 8 lines of 16 bytes, a word of each for each lane
# Of the result, A and B, by the accumulator's dtype. wgmma names them in the same way.
TYPES = {"float32": ("f32", "f16", "f16"), "float16": ("f16", "f16", "f16"), "int32": ("s32", "s8", "s8")}

Fragment = list[PrimExpr]


def load_matrices(kernel: KernelBuilder, fragment: Fragment, address: PrimExpr, *, transposed: bool = False) -> None:
    """Each group of eight lanes gives the addresses of one matrix's lines."""
    shape = f"m8n8.x{len(fragment)}{'.trans' if transposed else ''}"
    text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {{fragment}}, [{{address}}];"
    instruction(kernel, text, fragment=Written(fragment), address=address)


def store_matrices(kernel: KernelBuilder, address: PrimExpr, fragment: Fragment) -> None:
    text = f"stmatrix.sync.aligned.m8n8.x{len(fragment)}.shared.b16 [{{address}}], {{fragment}};"
    instruction(kernel, text, address=address, fragment=fragment)


def multiply(kernel: KernelBuilder, accumulate: str, d: Fragment, a: Fragment, b: Fragment) -> None:
    """d += a × b, for a tile of 16×8. Each word of `b` is 16 bytes of K."""
    if kernel.for_turing and len(b) > 1:  # which takes one word at a time
        for word in range(len(b)):
            multiply(kernel, accumulate, d, a[2 * word :][:2], [b[word]])
        return
    depth = len(b) * (16 if accumulate == "int32" else 8)
    types = ".".join((*TYPES[accumulate], TYPES[accumulate][0]))
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.{types} {{d}}, {{a}}, {{b}}, {{d}};"
    instruction(kernel, text, d=Written(d, also_read=True), a=a, b=b)
