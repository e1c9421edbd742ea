"""cp.async: a thread's copies from global to shared memory, which pass through no register.

sm_75 lacks it. There a copy loads registers, and its group's commit stores them, so nothing is left to wait for.
"""

from tcsched._kernels.hardware import WORD_BYTES
from tcsched._kernels.templates.tirx.builder import KernelBuilder, all_of, select
from tcsched._kernels.templates.tirx.ptx import memory
from tcsched._kernels.templates.tirx.ptx.inline import instruction
from tcsched._kernels.templates.tirx.ptx.packing import join_words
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
    if kernel.for_turing:
        _copy_through_registers(kernel, to, source, nbytes, **optional)
        return
    cache = "ca" if through_l1 or nbytes < VECTOR_BYTES else "cg"  # only full vectors can bypass L1
    text = f"cp.async.{cache}.shared.global.L2::128B [{{to}}], [{{source}}], {nbytes}"
    text += "".join(f", {{{name}}}" for name in ("skip", "read_bytes") if optional.get(name) is not None)
    given = {name: operand for name, operand in optional.items() if operand is not None}
    instruction(kernel, text + ";", to=to, source=source, **given)


def _copy_through_registers(
    kernel: KernelBuilder,
    to: PrimExpr,
    source: PrimExpr,
    nbytes: int,
    when: PrimExpr = True,
    skip: PrimExpr = False,
    read_bytes: PrimExpr = None,
) -> None:
    to, when = kernel.let("to", to), kernel.let("copies", when)
    if read_bytes is None:
        words = memory.load_global(kernel, source, nbytes, all_of(when, select(skip, 0, 1) == 1))
    else:
        assert nbytes == WORD_BYTES
        loads = (memory.load_global(kernel, source + at, 1, all_of(when, read_bytes > at)) for at in range(nbytes))
        words = join_words([byte for (byte,) in loads], 1)
    kernel.uncommitted_stores.append(lambda: memory.store(kernel, "shared", to, words, nbytes, when))


def end_scope(kernel: KernelBuilder) -> None:
    """Call it last in a loop or branch that has copies and no commit, since its registers end with it."""
    while kernel.uncommitted_stores:
        kernel.uncommitted_stores.pop()()


def commit(kernel: KernelBuilder) -> None:
    if kernel.for_turing:
        end_scope(kernel)
    else:
        instruction(kernel, "cp.async.commit_group;")


def wait(kernel: KernelBuilder, still_pending: int) -> None:
    if not kernel.for_turing:
        instruction(kernel, f"cp.async.wait_group {still_pending};")


def wait_all(kernel: KernelBuilder) -> None:
    instruction(kernel, "cp.async.wait_all;")


def arrive_when_done(kernel: KernelBuilder, barrier: PrimExpr) -> None:
    """Arrive at an mbarrier once this thread's copies have landed. The thread goes on meanwhile."""
    instruction(kernel, "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{barrier}];", barrier=barrier)
