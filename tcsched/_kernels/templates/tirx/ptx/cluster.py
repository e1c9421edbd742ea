"""A cluster's blocks, which lie along the grid's x and can reach each other's shared memory."""

from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.ptx.inline import instruction, result_of
from tcsched._tvm.aliases import PrimExpr


def in_block(kernel: KernelBuilder, address: PrimExpr, rank: PrimExpr) -> PrimExpr:
    """The address of the same place in the shared memory of the block of this rank."""
    text = "mapa.shared::cluster.u32 {result}, {address}, {rank};"
    return kernel.let("in_block", result_of(kernel, "mapped", "int32", text, address=address, rank=rank, pure=True))


def arrive(kernel: KernelBuilder, barrier: PrimExpr, condition: PrimExpr = True) -> None:
    """At an mbarrier whose address is from `in_block`."""
    instruction(kernel, "mbarrier.arrive.shared::cluster.b64 _, [{barrier}];", barrier=barrier, when=condition)


def fence_barrier_init(kernel: KernelBuilder) -> None:
    """The thread that has initialised mbarriers calls this before `sync_after_init`."""
    instruction(kernel, "fence.mbarrier_init.release.cluster;")


def sync_after_init(kernel: KernelBuilder) -> None:
    """Every thread calls it. Then all the blocks have started and their mbarriers are ready. It orders nothing else."""
    instruction(kernel, "barrier.cluster.arrive.relaxed.aligned;")
    instruction(kernel, "barrier.cluster.wait.aligned;")
