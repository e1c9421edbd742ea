"""mbarriers, each named by its address in shared memory."""

from tcsched._kernels.hardware import BARRIER_BYTES
from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.ptx.inline import instruction
from tcsched._tvm.aliases import PrimExpr


def nth(first: PrimExpr, index: PrimExpr) -> PrimExpr:
    """In an array of barriers."""
    return first + index * BARRIER_BYTES


def initialize(kernel: KernelBuilder, barrier: PrimExpr, arrivals: int) -> None:
    instruction(kernel, "mbarrier.init.shared::cta.b64 [{barrier}], {count};", barrier=barrier, count=arrivals)


def arrive(kernel: KernelBuilder, barrier: PrimExpr, condition: PrimExpr) -> None:
    text = "@{arrives} mbarrier.arrive.shared::cta.b64 _, [{barrier}];"
    instruction(kernel, text, arrives=condition, barrier=barrier)


def arrive_expecting(kernel: KernelBuilder, barrier: PrimExpr, nbytes: int) -> None:
    """The phase then lasts until TMA has delivered this many bytes."""
    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{barrier}], {nbytes};"
    instruction(kernel, text, barrier=barrier, nbytes=nbytes)


def wait(kernel: KernelBuilder, barrier: PrimExpr, parity: PrimExpr) -> None:
    text = (
        ".reg .pred ready; WAIT: mbarrier.try_wait.parity.shared::cta.b64 ready, [{barrier}], {parity}; "
        "@!ready bra WAIT;"
    )
    instruction(kernel, text, barrier=barrier, parity=parity)


def wait_and_flip(kernel: KernelBuilder, barrier: PrimExpr, parity: PrimExpr) -> None:
    """`parity` is a variable, and is left ready for the barrier's next phase."""
    wait(kernel, barrier, parity)
    kernel.assign(parity, parity ^ 1)
