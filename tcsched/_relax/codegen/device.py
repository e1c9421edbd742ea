"""A model's device code. All of it is compiled by our NVRTC, and none by TVM's own compiler."""

import tvm
from tvm import tirx

from tcsched._runtime.kernel import Argument, Extent, Kernel, TensorMap
from tcsched._toolchain.nvrtc import compile_cuda, fatbin
from tcsched._tvm.aliases import RuntimeModule, Target
from tcsched._tvm.codegen import compiling_with, cuda_module


class DeviceCode:
    """The fatbin of each CUDA source in one model. A kernel's is exactly its cubin and PTX."""

    def __init__(self, arch: str) -> None:
        self._arch = arch
        self._kernels: dict[str, Kernel] = {}

    def image(self, source: str) -> bytes:
        if kernel := self._kernels.get(source):
            return fatbin(kernel.ptx, kernel.cubin, kernel.arch)
        built = compile_cuda(source, self._arch)
        return fatbin(built.ptx, built.cubin, self._arch)

    def module_of(self, kernel: Kernel, target: Target) -> RuntimeModule:
        self._kernels[kernel.source] = kernel
        types = {launch.name: list(map(_parameter_type, launch.args)) for launch in kernel.launches}
        with compiling_with(self.image):
            return cuda_module(kernel.source, types, target)


def _parameter_type(arg: Argument) -> str | tvm.ir.PointerType:
    if isinstance(arg, Extent):
        return "int32"
    return tvm.ir.PointerType(tirx.TensorMapType() if isinstance(arg, TensorMap) else tvm.ir.PrimType("uint8"))
