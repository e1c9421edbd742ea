"""A GEMM's program: the kernel of each of its alternatives, split-K's reduction, and any launch of its norm."""

import importlib
from dataclasses import replace

from tcsched._base.sizes import product, round_up
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.hardware import CACHE_LINE_BYTES
from tcsched._kernels.templates.alternatives import (
    Alternative,
    alternatives,
    most_partial_sum_bytes,
    most_tiles_to_split,
    workspace_bytes,
)
from tcsched._kernels.templates.gemm.problem import problem_of_workload
from tcsched._kernels.templates.gemm.rotary import RotaryInside, has_many_rows
from tcsched._kernels.templates.gemm.template import GemmTemplate
from tcsched._kernels.templates.registry import template_named
from tcsched._kernels.templates.tirx.rotary import rotary_kernel
from tcsched._kernels.templates.tirx.row_norm import norm_kernel
from tcsched._kernels.templates.tirx.split_k import reduction_kernel
from tcsched._kernels.toolchain.codegen import cuda_source
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import COUNTER_BYTES, WORKSPACE, Launch, Program
from tcsched._tvm.aliases import PrimFunc
from tcsched._workloads.gemm.access import Access, Role
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.rotary import LAUNCH_SUFFIX
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.records import Workload


def gemm_program(workload: Workload, gpu: Gpu, config: Config, name: str, arch: str) -> Program:
    functions, launches, found = [], [], alternatives(workload, gpu, config)
    counters, template = most_tiles_to_split(workload, gpu, config), template_named(config["template"])
    assert isinstance(template, GemmTemplate)
    if inside := template.rotary_inside(workload, config):
        inside = replace(inside, first_counter=counters)
        counters += inside.counters
    scratch_bytes, normalized = workspace_bytes(workload, gpu, config), _normalized_rows(workload, gpu, config)
    if normalized:
        start = normalized.origin[0] * normalized.itemsize
        scratch_bytes = start + product(normalized.tensor.shape) * normalized.itemsize
        function, launch = norm_kernel(view_of(workload), start, f"{name}_norm")
        functions.append(function)
        launches.append(launch)
    for alternative in found:
        for function, launch in _kernels(alternative, gpu, name + alternative.suffix, normalized, inside):
            functions.append(function)
            launches.append(replace(launch, condition=alternative.condition))
    rows = view_of(workload).extent(Role.ROW)
    if isinstance(workload, Matmul) and workload.rotary and (condition := has_many_rows(rows) if inside else 1):
        function, launch = rotary_kernel(workload, name + LAUNCH_SUFFIX)
        functions.append(function)
        launches.append(replace(launch, condition=condition))
    counters *= any(launch.uses_counters for launch in launches)
    return Program(
        cuda_source(functions, gpu.arch),
        tuple(launches),
        scratch_bytes + counters * COUNTER_BYTES,
        arch,
        other_configs=tuple((each.condition, each.config) for each in found[1:]),
        counters=counters,
    )


def _normalized_rows(workload: Workload, gpu: Gpu, config: Config) -> Access | None:
    """The operand A, if a first launch makes it. It lies in the workspace, after any partial sums."""
    view, template = view_of(workload), template_named(config["template"])
    assert isinstance(template, GemmTemplate)
    if not view.workload.norm or template.has_norm_inside(view, config):
        return None
    start = round_up(most_partial_sum_bytes(workload, gpu, config), CACHE_LINE_BYTES)
    return replace(view.a, tensor=replace(view.a.tensor, name=WORKSPACE), origin=(start // view.a.itemsize,))


def _kernels(
    alternative: Alternative, gpu: Gpu, name: str, normalized: Access | None, rotary: RotaryInside | None
) -> list[tuple[PrimFunc, Launch]]:
    problem, config = problem_of_workload(alternative.workload, alternative.config), alternative.config
    if normalized:
        problem = replace(problem, view=replace(problem.view, a=normalized))
    codegen = importlib.import_module(f"tcsched._kernels.templates.{config['template']}.codegen")
    gemm = codegen.gemm_kernel(replace(problem, rotary=rotary), gpu, config, name)
    if config["split_k"] == 1 or gemm[1].uses_counters:
        return [gemm]
    return [gemm, reduction_kernel(problem, config["split_k"], f"{name}_reduce")]
