"""The `flash_wgmma` kernel: a producer warpgroup streams K and V past the queries of up to three consumers."""

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.templates.attention.program import attention_program
from tcsched._kernels.templates.attention.warp_specialized.block import SpecializedBlock
from tcsched._kernels.templates.attention.warp_specialized.producer import Producer
from tcsched._kernels.templates.flash_wgmma.consumer import Consumer
from tcsched._kernels.templates.flash_wgmma.plan import Plan
from tcsched._kernels.templates.tirx.ptx import threads
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Launch, Program
from tcsched._tvm.aliases import PrimFunc
from tcsched._workloads.records import Workload


def generate(workload: Workload, gpu: Gpu, config: Config, name: str) -> Program:
    return attention_program(Plan.of(workload, config), gpu, config, name, _write_kernel)


def _write_kernel(plan: Plan, name: str) -> tuple[PrimFunc, Launch]:
    block = SpecializedBlock(plan, name)
    producer = Producer(block)
    producer.initialize(readers=plan.consumer_warps)
    threads.sync_block(block.kernel)
    with block.as_producer():
        producer.produce()
    with block.as_consumer():
        consumer = Consumer(block)
        with block.each_tile() as info:
            consumer.attend(info)
            block.merge_split_keys(info)
        consumer.finish()
    return block.finish()
