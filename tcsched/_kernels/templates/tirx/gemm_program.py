"""A GEMM's program: the kernel of each of its alternatives, split-K's reduction, and any prologue."""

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
from tcsched._kernels.templates.gemm.widening import widened_bytes
from tcsched._kernels.templates.registry import template_named
from tcsched._kernels.templates.tirx.prologue import prologue_kernel, reading_widened
from tcsched._kernels.templates.tirx.rotary import rotary_kernel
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
    """The workspace starts with split-K's partial sums or with widened weights. Any normalized rows follow."""
    template, packed = template_named(config["template"]), None
    assert isinstance(template, GemmTemplate)
    if template.widens_first(workload):
        packed, workload = workload, workload.widened
    functions, launches, found = [], [], alternatives(workload, gpu, config)
    counters = most_tiles_to_split(workload, gpu, config)
    if inside := template.rotary_inside(workload, config):
        inside = replace(inside, first_counter=counters)
        counters += inside.counters
    scratch_bytes, normalized = widened_bytes(packed) if packed else workspace_bytes(workload, gpu, config), None
    if (view := view_of(workload)).workload.norm and not template.has_norm_inside(view, config):
        normalized = _in_workspace(
            view.a, widened_bytes(packed) if packed else most_partial_sum_bytes(workload, gpu, config)
        )
        scratch_bytes = (normalized.origin[0] + product(normalized.tensor.shape)) * normalized.itemsize
    if normalized or packed:
        function, launch = prologue_kernel(view, gpu, name, normalized, packed)
        functions.append(function)
        launches.append(launch)
    for alternative in found:
        for function, launch in _kernels(alternative, gpu, name + alternative.suffix, normalized, inside):
            functions.append(function)
            launches.append(replace(reading_widened(launch) if packed else launch, condition=alternative.condition))
    rows = view.extent(Role.ROW)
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


def _in_workspace(access: Access, after_bytes: int) -> Access:
    start = round_up(after_bytes, CACHE_LINE_BYTES)
    return replace(access, tensor=replace(access.tensor, name=WORKSPACE), origin=(start // access.itemsize,))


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
