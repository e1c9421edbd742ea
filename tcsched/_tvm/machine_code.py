"""Machine code in the CUDA modules that TVM makes without a driver.

Such a module holds source, which TVM would compile on loading, with fast-math. It is saved with whatever code and
format it has, but no function sets them. So they are written into the object, whose layout is checked first.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi

from tcsched._base.errors import Failed
from tcsched._tvm.aliases import RuntimeModule
from tcsched._tvm.codegen import cuda_module, stopping_at_source

# The offsets of two fields of TVM's CUDAFallbackModuleNode. Each is a TVMFFIAny, which holds a short string in place.
_CODE, _FORMAT = 40, 56
_SOURCES = 80  # a pointer to the Map that `inspect_source` reads once the code is not source
_ANY = struct.Struct("<iI8s")
_SMALL_STRING = 11
_SOURCE, _MACHINE_CODE = (_ANY.pack(_SMALL_STRING, len(name), name) for name in (b"cuda", b"cubin"))


def put_machine_code(root: RuntimeModule, compiler: Callable[[str], bytes]) -> None:
    """Each CUDA module in the tree that holds only source gets `compiler`'s image of it."""
    for module in root.imports:
        put_machine_code(module, compiler)
    if root.kind != "cuda" or root.is_runnable() or _field(root, _FORMAT).raw == _MACHINE_CODE:
        return
    if _field(root, _FORMAT).raw != _SOURCE:
        raise Failed(f"TVM {tvm.__version__} lays out its CUDA modules in an unknown way. Run: tcsched doctor")
    image = compiler(source := root.inspect_source())
    with stopping_at_source():
        holder = cuda_module(image, {}, tvm.target.Target({"kind": "cuda", "arch": "sm_80"}))
    # An exchange keeps both reference counts right.
    ours, theirs = _field(root, _CODE), _field(holder, _CODE)
    ours.raw, theirs.raw = theirs.raw, ours.raw
    _field(root, _FORMAT).raw = _MACHINE_CODE
    _keep_source(root, source)


def _keep_source(module: RuntimeModule, source: str) -> None:
    sources, field = tvm_ffi.Map({"cuda": source}), ctypes.c_void_p.from_address(module.__chandle__() + _SOURCES)
    tvm_ffi.LIB.TVMFFIObjectIncRef(ctypes.c_void_p(sources.__chandle__()))
    tvm_ffi.LIB.TVMFFIObjectDecRef(field)
    field.value = sources.__chandle__()


def _field(module: RuntimeModule, offset: int) -> Any:
    return (ctypes.c_char * _ANY.size).from_address(module.__chandle__() + offset)
