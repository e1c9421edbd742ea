"""cp.async: a thread's copies from global to shared memory, which pass through no register."""

from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.ptx.inline import instruction
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES


def copy(
    kernel: KernelBuilder,
    to: PrimExpr,
    source: PrimExpr,
    nbytes: int,
    *,
    through_l1: bool = False,
    **optional: PrimExpr,
) -> None:
    """The `optional` operands are the guard `when`, and `skip` or `read_bytes`. What is not read becomes zeros."""
    cache = "ca" if through_l1 or nbytes < VECTOR_BYTES else "cg"  # only full vectors can bypass L1
    text = f"cp.async.{cache}.shared.global.L2::128B [{{to}}], [{{source}}], {nbytes}"
    text += "".join(f", {{{name}}}" for name in ("skip", "read_bytes") if optional.get(name) is not None)
    given = {name: operand for name, operand in optional.items() if operand is not None}
    instruction(kernel, text + ";", to=to, source=source, **given)


def commit(kernel: KernelBuilder) -> None:
    instruction(kernel, "cp.async.commit_group;")


def wait(kernel: KernelBuilder, still_pending: int) -> None:
    instruction(kernel, f"cp.async.wait_group {still_pending};")


def wait_all(kernel: KernelBuilder) -> None:
    instruction(kernel, "cp.async.wait_all;")


def arrive_when_done(kernel: KernelBuilder, barrier: PrimExpr) -> None:
    """Arrive at an mbarrier once this thread's copies have landed. The thread goes on meanwhile."""
    instruction(kernel, "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{barrier}];", barrier=barrier)
