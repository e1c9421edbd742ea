"""An attention's program: its kernel, any that combines split keys, and one for extents too large to split."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from tcsched._base.sizes import Symbolic, minimum
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.templates.attention.output import combine_splits
from tcsched._kernels.templates.attention.plan import AttentionPlan
from tcsched._kernels.toolchain.codegen import cuda_source
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import COUNTER_BYTES, Launch, Program
from tcsched._tvm.aliases import PrimFunc

_Plan = TypeVar("_Plan", bound=AttentionPlan)


def attention_program(
    plan: _Plan, gpu: Gpu, config: Config, name: str, write_kernel: Callable[[_Plan, str], tuple[PrimFunc, Launch]]
) -> Program:
    kernels, workspace_rows, other_configs = [write_kernel(plan, name)], plan.output_rows, []
    most = max(plan.tiles.count, gpu.sms)
    counters = most if kernels[0][1].uses_counters else 0
    if plan.split_k > 1 and not counters:
        kernels.append(combine_splits(plan, f"{name}_reduce"))
    if plan.split_k > 1 and isinstance(plan.query_tiles, Symbolic):
        # Once the tiles fill the SMs, the partial results cost more than a split gains. That bounds the workspace.
        few = Symbolic("<=", (plan.query_tiles, most))
        many = Symbolic("==", (few, 0))
        whole, launch = write_kernel(replace(plan, split_k=1), f"{name}_unsplit")
        kernels = [(function, replace(each, condition=few)) for function, each in kernels]
        kernels.append((whole, replace(launch, condition=many)))
        workspace_rows, other_configs = minimum(workspace_rows, most * plan.block_m), [(many, {**config, "split_k": 1})]
    functions, launches = zip(*kernels, strict=True)
    workspace_bytes = workspace_rows * (plan.split_k * plan.partial_bytes) if plan.split_k > 1 else 0
    workspace_bytes += counters * COUNTER_BYTES
    source = cuda_source(functions, gpu.arch)
    return Program(source, launches, workspace_bytes, other_configs=tuple(other_configs), counters=counters)
