"""The instructions that allocate and read tensor memory, and its fences.

An address has a lane in its high half and a column in its low half. Every column holds 32 bits for each of 128 lanes.
"""

from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder
from tcsched._tvm.aliases import PrimExpr

LANE_SHIFT = 16


def allocate(kernel: KernelBuilder, result: PrimExpr, columns: int) -> None:
    """A whole warp calls this, and it writes the address to shared memory at `result`."""
    text = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [{result}], {columns};"
    ptx.instruction(kernel, text, result=result, columns=columns)
    # Until this, the SM would keep any other block that wants tensor memory from starting.
    ptx.instruction(kernel, "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")


def free(kernel: KernelBuilder, address: PrimExpr, columns: int) -> None:
    text = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 {address}, {columns};"
    ptx.instruction(kernel, text, address=address, columns=columns)


def start_load(kernel: KernelBuilder, address: PrimExpr, columns: int, dtype: str) -> list[PrimExpr]:
    """Each thread gets these columns of one lane, once it has called `wait_for_load`."""
    registers = kernel.registers("accumulator", columns, dtype)
    text = f"tcgen05.ld.sync.aligned.32x32b.x{columns}.b32 {{registers}}, [{{address}}];"
    ptx.instruction(kernel, text, registers=ptx.Written(registers), address=address)
    return registers


def wait_for_load(kernel: KernelBuilder, registers: list[PrimExpr]) -> None:
    """Naming the registers keeps the compiler from using them sooner."""
    ptx.instruction(kernel, "tcgen05.wait::ld.sync.aligned;", registers=ptx.Written(registers, also_read=True))


def fence_before_arriving(kernel: KernelBuilder) -> None:
    """An mbarrier orders tcgen05 instructions only between this fence and `fence_after_waiting`."""
    ptx.instruction(kernel, "tcgen05.fence::before_thread_sync;")


def fence_after_waiting(kernel: KernelBuilder) -> None:
    ptx.instruction(kernel, "tcgen05.fence::after_thread_sync;")
