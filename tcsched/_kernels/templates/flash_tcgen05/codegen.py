"""The `flash_tcgen05` kernel: three warps load, a fourth issues the MMAs, and one or two warpgroups do the softmax."""

import dataclasses

from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.templates.attention.program import attention_program
from tcsched._kernels.templates.attention.warp_specialized.block import FIRST_OWN_BARRIER, SpecializedBlock
from tcsched._kernels.templates.attention.warp_specialized.plan import LOADING_WARPS
from tcsched._kernels.templates.attention.warp_specialized.producer import Producer
from tcsched._kernels.templates.flash_tcgen05.consumer import Consumer
from tcsched._kernels.templates.flash_tcgen05.issuer import MmaIssuer
from tcsched._kernels.templates.flash_tcgen05.plan import Plan
from tcsched._kernels.templates.flash_tcgen05.tensor_memory import ConsumerMemory, allocation_word, read_allocation
from tcsched._kernels.templates.tirx.ptx import tcgen05, threads
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Launch, Program
from tcsched._tvm.aliases import PrimFunc
from tcsched._workloads.records import Workload


def generate(workload: Workload, gpu: Gpu, config: Config, name: str) -> Program:
    program = attention_program(Plan.of(workload, config), gpu, config, name, _write_kernel)
    return dataclasses.replace(program, arch=f"sm_{gpu.capability}a")


def _write_kernel(plan: Plan, name: str) -> tuple[PrimFunc, Launch]:
    block = SpecializedBlock(plan, name)
    kernel, producer = block.kernel, Producer(block)
    is_mma_warp, users = block.warp == plan.consumer_warps + LOADING_WARPS, WARP * (plan.consumer_warps + 1)
    with kernel.when(kernel.thread == 0):
        for index in range(plan.consumers):
            ConsumerMemory.of(block, 0, index).initialize()
    producer.initialize(readers=1)
    with kernel.when(is_mma_warp):
        tcgen05.allocate(kernel, allocation_word(block), plan.allocated_columns)
    threads.sync_block(kernel)

    with block.as_producer():
        producer.produce()
        with kernel.when(is_mma_warp):
            allocation = read_allocation(block)
            issuer = MmaIssuer(block, allocation)
            with block.each_tile() as info:
                issuer.attend(info)
            threads.sync_named(kernel, FIRST_OWN_BARRIER, users)
            tcgen05.fence_after_waiting(kernel)
            tcgen05.free(kernel, allocation, plan.allocated_columns)
    with block.as_consumer():
        consumer = Consumer(block, read_allocation(block))
        with block.each_tile() as info:
            consumer.attend(info)
            block.merge_split_keys(info)
        tcgen05.fence_before_arriving(kernel)
        threads.arrive_named(kernel, FIRST_OWN_BARRIER, users)
    return block.finish()
