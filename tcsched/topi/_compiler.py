"""Compiling our kernels when plain `tvm.compile` builds them.

Where there is a driver, TVM hands CUDA text to a callback. Its own needs a system CUDA toolkit and uses fast-math, so
our kernels go to our NVRTC instead. All other code still goes to the callback that was there. Without a driver, TVM
keeps the text for whichever process loads the library, so our kernels' machine code is put in its place.
"""

import tvm

from tcsched._cuda.fatbin import fatbin
from tcsched._cuda.gpus import resolve_gpu
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._kernels.templates.wmma.copies import BLOCK_BARRIER
from tcsched._tvm.aliases import RuntimeModule, Target
from tcsched._tvm.codegen import add_compiler, after_each_cuda_build
from tcsched._tvm.machine_code import put_machine_code


def take_over_our_kernels() -> None:
    add_compiler(_image_if_ours)
    after_each_cuda_build(_compile_if_ours)


def _image_if_ours(source: str) -> bytes | None:
    # The callback is not told the target, so like TVM's own it compiles for the current one or the local GPU.
    return _image(source, tvm.target.Target.current() or "local") if BLOCK_BARRIER in source else None


def _compile_if_ours(module: RuntimeModule, target: Target) -> None:
    if not module.is_runnable() and BLOCK_BARRIER in module.inspect_source():
        put_machine_code(module, lambda source: _image(source, target))


def _image(source: str, gpu: Target | str) -> bytes:
    arch = resolve_gpu(gpu).arch
    binary = compile_cuda(source, arch)
    return fatbin(binary.ptx, binary.cubin, arch)
