"""wgmma: a warpgroup's asynchronous MMAs, into registers. B lies in shared memory, and A there or in registers.

`fence` and `wait` name the accumulator's registers, which keeps the compiler from moving their uses across them.
"""

from collections.abc import Sequence

from tcsched._base.dtypes import itemsize
from tcsched._kernels.hardware import MMA_K_BYTES, WGMMA_M
from tcsched._kernels.templates.tirx.builder import KernelBuilder, typed
from tcsched._kernels.templates.tirx.ptx.inline import Written, instruction
from tcsched._kernels.templates.tirx.ptx.mma import TYPES, Fragment
from tcsched._kernels.templates.tirx.shared_tiles import DESCRIPTOR_STRIDE, MatrixDescriptor
from tcsched._tvm.aliases import PrimExpr

_DESCRIPTOR_HIGH_WORD = DESCRIPTOR_STRIDE | 1 << 30  # the 128-byte swizzle


def multiply(
    kernel: KernelBuilder,
    accumulate: str,
    d: Fragment,
    a: MatrixDescriptor | Fragment,
    b: MatrixDescriptor,
    *,
    adds: bool = True,
) -> None:
    """d += a × b, for 64 rows of A and all of B's tile. Unless it `adds`, the product overwrites `d`.

    In registers, each warp has its 16 rows of A as mma.sync takes them. They too are in use until `wait`.
    """
    shape = f"m{WGMMA_M}n{b.tile.extent}k{MMA_K_BYTES // itemsize(b.tile.dtype)}"
    text = f"wgmma.mma_async.sync.aligned.{shape}.{'.'.join(TYPES[accumulate])} {{d}}, {{a}}, {{b}}, {{adds}}"
    if accumulate != "int32":  # only floats have signs and can be transposed
        text += ", 1, 1" + "".join(f", {int(not x.tile.k_major)}" for x in (a, b) if isinstance(x, MatrixDescriptor))
    a_bits = a.encoded(_DESCRIPTOR_HIGH_WORD) if isinstance(a, MatrixDescriptor) else a
    b_bits = b.encoded(_DESCRIPTOR_HIGH_WORD)
    instruction(kernel, text + ";", d=Written(d, also_read=adds), a=a_bits, b=b_bits, adds=typed(int(adds), "bool"))


def fence(kernel: KernelBuilder, registers: Sequence[PrimExpr]) -> None:
    instruction(kernel, "wgmma.fence.sync.aligned;", registers=Written(registers, also_read=True))


def commit(kernel: KernelBuilder) -> None:
    instruction(kernel, "wgmma.commit_group.sync.aligned;")


def wait(kernel: KernelBuilder, still_pending: int, registers: Sequence[PrimExpr] = ()) -> None:
    instruction(kernel, f"wgmma.wait_group.sync.aligned {still_pending};", registers=Written(registers, also_read=True))
