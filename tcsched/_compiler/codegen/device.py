"""A model's device code. All of it is compiled by our NVRTC, and none by TVM's own compiler."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tcsched._compiler.codegen.host import launch_parameters, parameter_type
from tcsched._compiler.fallback.cuda.syntax import PRELUDE
from tcsched._cuda.fatbin import fatbin
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.program import Program
from tcsched._tvm.aliases import RuntimeModule, Target
from tcsched._tvm.callbacks import compiling_with
from tcsched._tvm.codegen import cuda_module, stopping_at_source

_KERNELS_IN_A_SOURCE = 8  # NVRTC takes longer to start than to compile a small kernel


class DeviceCode:
    """The fatbin of each CUDA source in one model. A tensor-core kernel's is exactly its cubin and PTX."""

    def __init__(self, arch: str, *, runs_here: bool = False) -> None:
        self._arch, self._runs_here = arch, runs_here
        self._images: dict[str, bytes] = {}
        self.plain_sources: list[str] = []  # those that TVM's own code generator wrote

    def image(self, source: str) -> bytes:
        if source not in self._images:
            self.plain_sources.append(source)
            self._images[source] = self._compile(source)
        return self._images[source]

    def modules_of(
        self, kernels: Iterable[Kernel], fallbacks: Sequence[Program], target: Target
    ) -> list[RuntimeModule]:
        starts = range(0, len(fallbacks), _KERNELS_IN_A_SOURCE)
        programs = [_joined(fallbacks[start : start + _KERNELS_IN_A_SOURCE]) for start in starts]
        sources = [program.source for program in programs]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._images.update(zip(sources, pool.map(self._compile, sources), strict=True))
        for kernel in kernels:
            self._images[kernel.source] = fatbin(kernel.ptx, kernel.cubin, kernel.arch)
            programs.append(kernel.program)
        # A module that can run opens the GPU as it is freed, and so takes one that is in exclusive-process mode.
        with compiling_with(self.image) if self._runs_here else stopping_at_source():
            return [_module_of(program, target) for program in programs]

    def _compile(self, source: str) -> bytes:
        binary = compile_cuda(source, self._arch)
        return fatbin(binary.ptx, binary.cubin, self._arch)


def _joined(fallbacks: Sequence[Program]) -> Program:
    launches = tuple(launch for program in fallbacks for launch in program.launches)
    return Program(PRELUDE + "".join(program.source for program in fallbacks), launches)


def _module_of(program: Program, target: Target) -> RuntimeModule:
    signatures = {
        launch.name: (list(map(parameter_type, launch.args)), list(launch_parameters(launch)))
        for launch in program.launches
    }
    return cuda_module(program.source, signatures, target)
