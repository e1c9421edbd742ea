"""TVM's code generators, called without its lowering pipelines, and the hooks of the one for CUDA."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.build import codegen_build

from tcsched._base.locks import ForkSafeLock
from tcsched._tvm.aliases import PrimFunc, RuntimeModule, Target
from tcsched._tvm.callbacks import COMPILE_CALLBACK, callback

_BUILD_CUDA = "target.build.cuda"
_FORCE_SOURCE = "TVM_COMPILE_FORCE_FALLBACK"
_SOURCE_CALLBACK = "tvm_callback_cuda_postproc"
_environment_lock = ForkSafeLock()
build_cuda = tvm.get_global_func(_BUILD_CUDA)  # of a module of device functions and a target


def after_each_cuda_build(finish: Callable[[RuntimeModule, Target], None]) -> None:
    """From now on, `finish` is given each CUDA module that `tvm.compile` makes. `build_cuda` goes round it."""
    previous = tvm.get_global_func(_BUILD_CUDA)

    def build(device_functions: tvm.IRModule, target: Target) -> RuntimeModule:
        finish(module := previous(device_functions, target), target)
        return module

    tvm.register_global_func(_BUILD_CUDA, build, override=True)


def build_host(functions: Mapping[str, PrimFunc], target: Target) -> RuntimeModule:
    """For functions with no loops to lower. They may cast a pointer to an integer, which TVM's pipeline rejects."""
    passes = tirx.transform
    mod = tvm.transform.Sequential([passes.BindTarget(target), passes.MakePackedAPI()])(tvm.IRModule(functions))
    for name, function in functions.items():
        if any(str(getattr(param.ty, "dtype", "")) == "bfloat16" for param in function.params):
            mod[name] = tvm_ffi.structural_map(mod[name], (tvm.ir.PrimType, _storage_type))
    # They only check arguments and launch. Optimising that would take LLVM a tenth of a model's compile time.
    host = tvm.target.Target({**target.host.export(), "opt-level": 0})
    return codegen_build(tvm.transform.Sequential([passes.LowerTVMBuiltin(), passes.LowerIntrin()])(mod), host)


def _storage_type(kind: tvm.ir.PrimType) -> tvm.ir.PrimType:
    """LLVM's generator crashes on a pointer to bfloat16, and BF16StorageLegalize on a cast of any pointer."""
    return tvm.ir.PrimType("uint16") if str(kind.dtype) == "bfloat16" else kind


def cuda_module(
    source: str | bytes, signatures: Mapping[str, tuple[Sequence[Any], Sequence[str]]], target: Target
) -> RuntimeModule:
    """A module of ready-made source, given each kernel's parameter types and the tags of its launch parameters.

    The code generator is the only maker of CUDA modules, so it is given empty functions, and their text is replaced.
    """
    stubs = tvm.IRModule({name: _stub(name, *signature) for name, signature in signatures.items()})
    with callback(_SOURCE_CALLBACK, lambda *_: source):
        return build_cuda(stubs, target)


def _stub(name: str, types: Sequence[Any], launch_sizes: Sequence[str]) -> PrimFunc:
    params = [tirx.Var(f"arg{index}", kind) for index, kind in enumerate(types)]
    return tirx.PrimFunc(params, tirx.Evaluate(0)).with_attr(kernel_attributes(name, launch_sizes))


def kernel_attributes(name: str, launch_sizes: Sequence[str]) -> dict[str, Any]:
    """What TVM's pipeline marks a device function with, and `build_cuda` reads."""
    return {
        "global_symbol": name,
        "calling_conv": tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH,
        "tirx.kernel_launch_params": list(launch_sizes),
    }


@contextlib.contextmanager
def stopping_at_source() -> Iterator[None]:
    """Keep TVM from calling a compiler of its own, as it otherwise does wherever there is a driver."""
    with _environment_lock:
        before = os.environ.get(_FORCE_SOURCE)
        os.environ[_FORCE_SOURCE] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_FORCE_SOURCE]
            else:
                os.environ[_FORCE_SOURCE] = before


def add_compiler(compiler: Callable[[str], bytes | None]) -> None:
    """From now on, `compiler` is asked first. Source for which it gives None goes to the compiler that was there."""
    previous = tvm.get_global_func(COMPILE_CALLBACK)

    def compile_source(source: str, *args: object) -> object:
        image = compiler(source)
        return previous(source, *args) if image is None else bytearray(image)

    tvm.register_global_func(COMPILE_CALLBACK, compile_source, override=True)
