"""The `tcgen05` kernel: persistent blocks of a producer, one thread that issues MMAs, and epilogue warps."""

from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.hardware import WARPGROUP_WARPS, WORD_BYTES
from tcsched._kernels.templates.gemm.problem import Problem
from tcsched._kernels.templates.tcgen05 import plan
from tcsched._kernels.templates.tcgen05.epilogue import TensorMemoryEpilogue
from tcsched._kernels.templates.tcgen05.issuer import MmaIssuer
from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.pipeline import Pipeline
from tcsched._kernels.templates.tirx.ptx import cluster, mbarrier, memory, tcgen05, threads
from tcsched._kernels.templates.tirx.shared_tiles import aligned_shared_memory
from tcsched._kernels.templates.warp_specialized.block import PersistentBlock
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Launch
from tcsched._tvm.aliases import PrimExpr, PrimFunc


def gemm_kernel(problem: Problem, gpu: Gpu, config: Config, name: str) -> tuple[PrimFunc, Launch]:
    kernel = KernelBuilder(name, plan.threads(config), problem.view.workload.dynamic)
    layout = plan.shared_layout(problem.view, config)
    shared, warp = aligned_shared_memory(kernel), threads.uniform_warp_index(kernel)
    block = PersistentBlock(kernel, problem, config, layout, shared, is_pair=config["cluster_m"] > 1)
    mma_warp = WARPGROUP_WARPS + plan.epilogue_warps(config)

    def accumulators_at(address: PrimExpr) -> Pipeline:
        barriers = shared + layout.own_barriers
        return Pipeline(kernel, address, barriers, plan.ACCUMULATORS, plan.accumulator_columns(config))

    with block.initializing(stage_readers=1):
        accumulators_at(0).initialize(writers=1, readers=WARP * plan.epilogue_warps(config) * block.cluster)
        if block.cluster > 1:
            mbarrier.initialize(kernel, _freeing_barrier(block), 1)
    if block.cluster > 1:  # both blocks must have started before either allocates
        block.sync()
    with kernel.when(warp == mma_warp):
        tcgen05.allocate(kernel, shared + layout.own_words, plan.allocated_columns(config), block.cluster)
    threads.sync_block(kernel)

    with kernel.when(warp < WARPGROUP_WARPS):
        block.produce(warp)
    with kernel.otherwise():
        (word,) = memory.load_shared(kernel, shared + layout.own_words, WORD_BYTES)
        accumulators = accumulators_at(kernel.let("allocation", word.astype("int32")))
        with kernel.when(warp == mma_warp):
            with kernel.when(threads.elect_one(kernel)):
                (_issue_for_pair if block.cluster > 1 else _issue)(block, accumulators)
            threads.sync_warp(kernel)
            tcgen05.fence_after_waiting(kernel)
            tcgen05.free(kernel, accumulators.data, plan.allocated_columns(config), block.cluster)
        with kernel.otherwise():
            epilogue = TensorMemoryEpilogue(block, accumulators, kernel.let("epilogue_warp", warp - WARPGROUP_WARPS))
            with block.each_tile() as tile:
                epilogue.write(tile)
                block.reduce_if_last(tile)
            epilogue.staging.drain()
    return block.finish()


def _issue(block: PersistentBlock, accumulators: Pipeline) -> None:
    """It returns once the tensor memory may be freed."""
    issuer = MmaIssuer(block, accumulators)
    with block.each_tile() as tile:
        issuer.multiply(tile)
    issuer.drain()


def _issue_for_pair(block: PersistentBlock, accumulators: Pipeline) -> None:
    """The first block issues for both. Only it learns when both epilogues are done, and it then tells the second."""
    kernel, barrier = block.kernel, _freeing_barrier(block)
    with kernel.when(kernel.block % block.cluster == 0):
        _issue(block, accumulators)
        mbarrier.wait(kernel, barrier, 0)
        cluster.arrive(kernel, cluster.in_block(kernel, barrier, 1))
    with kernel.otherwise():
        cluster.arrive(kernel, cluster.in_block(kernel, barrier, 0))
        mbarrier.wait(kernel, barrier, 0)


def _freeing_barrier(block: PersistentBlock) -> PrimExpr:
    return block.shared + mbarrier.nth(block.layout.own_barriers, 2 * plan.ACCUMULATORS)
