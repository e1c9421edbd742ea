"""From a workload and a complete config to a kernel."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tcsched._base import cache
from tcsched._base.errors import IllegalConfig
from tcsched._base.versions import PINNED, installed_version
from tcsched._cuda.driver import DEFAULT_CUDA
from tcsched._cuda.gpus import Gpu
from tcsched._cuda.nvrtc import compiler_key
from tcsched._cuda.tvm_runtime import prepare_tvm
from tcsched._kernels.configs.complete import describe
from tcsched._kernels.templates.registry import template_named
from tcsched._kernels.toolchain.dependent_launch import with_programmatic_launches
from tcsched._kernels.toolchain.launch_bounds import compile_for_occupancy
from tcsched._runtime.kernel import Config, Kernel, kernel_from_json, kernel_to_json
from tcsched._runtime.launch_limits import why_cannot_launch
from tcsched._runtime.program import Program
from tcsched._workloads.legality import require_legal
from tcsched._workloads.records import Workload

# The packages whose code decides what a kernel is. Any change to them makes the cached kernels stale.
_GENERATORS = ("_base", "_cuda", "_workloads", "_kernels")


def build_kernel(
    workload: Workload, gpu: Gpu, config: Config, origin: str = "given", cuda: int = DEFAULT_CUDA
) -> Kernel:
    """Build, or read the cache. TVM is imported only to build."""
    return build_kernels([(workload, gpu, config, origin)], cuda)[0]


def build_kernels(requests: Iterable[tuple[Workload, Gpu, Config, str]], cuda: int = DEFAULT_CUDA) -> list[Kernel]:
    """This thread generates one kernel's CUDA after another, while others compile it.

    `cuda` follows neither the driver nor the environment unless the caller asks `choose_cuda`, so a model has no mix.
    """
    results: list[Kernel | Future[Kernel]] = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as compilers:
        for workload, gpu, config, origin in requests:
            require_legal(workload, gpu)
            if reason := template_named(config["template"]).check_config(workload, gpu, config):
                raise IllegalConfig(f"the config {describe(config)} is refused: {reason}")
            if stored := cache.load("kernels", _cache_key(workload, gpu, config, cuda)):
                results.append(dataclasses.replace(kernel_from_json(stored), config=dict(config), origin=origin))
            else:
                program = _generate(workload, gpu, config)
                results.append(compilers.submit(_compile, program, workload, gpu, dict(config), origin, cuda))
    return [result if isinstance(result, Kernel) else result.result() for result in results]


def _generate(workload: Workload, gpu: Gpu, config: Config) -> Program:
    prepare_tvm()
    # Unique, so that any kernels can be linked together.
    name = f"tcsched_{workload.op}_{cache.digest(str(workload), gpu.arch, gpu.sms, config)[:12]}"
    program = with_programmatic_launches(template_named(config["template"]).generate(workload, gpu, config, name), gpu)
    for launch in program.launches_at(workload.extents, gpu.sms):
        if reason := why_cannot_launch(launch, gpu):
            raise IllegalConfig(f"the config {describe(config)} is refused: {reason}")
    return program


def _compile(program: Program, workload: Workload, gpu: Gpu, config: Config, origin: str, cuda: int) -> Kernel:
    blocks = template_named(config["template"]).blocks_per_sm(workload, gpu, config)
    arch = program.arch or gpu.arch
    source, binary = compile_for_occupancy(program.source, program.launches[program.main_index], arch, blocks, cuda)
    program = dataclasses.replace(program, source=source)
    kernel = Kernel(workload, gpu, config, origin, program, binary.ptx, binary.cubin, binary.resources)
    cache.store("kernels", _cache_key(workload, gpu, config, cuda), kernel_to_json(kernel))
    return kernel


def _cache_key(workload: Workload, gpu: Gpu, config: Config, cuda: int) -> str:
    return cache.digest(str(workload), dataclasses.asdict(gpu), config, _generator_digest(), compiler_key(cuda))


@functools.cache
def _generator_digest() -> str:
    """Of our code generators and of TVM's, which writes the CUDA."""
    package = Path(__file__).parents[1]
    files = [file for name in _GENERATORS for file in (package / name).rglob("*.py")]
    files += [package / "_runtime" / name for name in ("kernel.py", "program.py")]
    sources = [file.read_text(encoding="utf-8") for file in sorted(files)]
    return cache.digest(sources, list(map(installed_version, PINNED)))
