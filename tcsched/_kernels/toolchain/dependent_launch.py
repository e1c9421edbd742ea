"""Programmatic dependent launch: from sm_90 on, a kernel may start while the one before it still runs.

Every thread of every kernel calls `WAIT` before it first reads or writes global memory. Only prefetches into L2 come
sooner, since L2 is coherent. Nothing is read by `ld.global.nc`, which ptxas may move above the wait: a kernel cannot
know which of its tensors are constants. In an ordinary launch the wait returns at once, so one cubin serves both.
"""

from dataclasses import replace

from tcsched._cuda.gpus import Gpu
from tcsched._runtime.program import Program

_FIRST_CAPABILITY = 90
IF_PROGRAMMATIC = f"#if __CUDA_ARCH__ >= {_FIRST_CAPABILITY}0"

WAIT = "wait_for_earlier_launches"
# The next kernel is let in only after the wait, so no more than two run at once.
WAIT_SOURCE = f"""static __device__ __forceinline__ void {WAIT}() {{
{IF_PROGRAMMATIC}
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}}
"""


def has_dependent_launch(gpu: Gpu) -> bool:
    """It follows the GPU that the code is compiled for. PTX for an earlier one has no wait, wherever it runs."""
    return gpu.capability >= _FIRST_CAPABILITY


def with_programmatic_launches(program: Program, gpu: Gpu) -> Program:
    launches = tuple(replace(launch, programmatic=has_dependent_launch(gpu)) for launch in program.launches)
    return replace(program, launches=launches)
