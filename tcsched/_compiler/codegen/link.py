"""The pass that builds all host and device code, and attaches it to the module as libraries."""

import tvm
from tvm import relax, tirx

from tcsched._compiler.compilation import Compilation
from tcsched._compiler.fallback.schedules.plain import with_safe_symbol
from tcsched._tvm.callbacks import compiling_with
from tcsched._tvm.codegen import build_host
from tcsched._tvm.machine_code import put_machine_code

_EMPTY_FUNCTION = "tcsched_empty"


def link(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """No CUDA is left for `tvm.compile`, which would compile it with fast-math."""
    target, device_code = compilation.target, compilation.device_code
    libraries = list(mod.attrs.get("external_mods", []))
    if compilation.host_functions:
        libraries.append(build_host(compilation.host_functions, target))
        fallbacks = [fusion.program for fusion in compilation.fusions.values()]
        for module in device_code.modules_of(compilation.kernels.values(), fallbacks, target):
            libraries[-1].import_module(module)
    functions = {
        name: with_safe_symbol(body, number)
        for number, (name, body) in enumerate(mod.functions_items())
        if isinstance(body, tirx.PrimFunc)
    }
    if functions:
        with compiling_with(device_code.image):
            libraries.append(tirx.build(tvm.IRModule(functions), target))
    for library in libraries:
        put_machine_code(library, device_code.image)
    for name, body in functions.items():
        mod[name] = relax.ExternFunc(body.attrs["global_symbol"])
    # With no function of its own to build, TVM would add an empty C file, and then need a C compiler to run the model.
    nothing = tirx.PrimFunc([], tirx.Evaluate(0))
    mod[_EMPTY_FUNCTION] = nothing.with_attr({"global_symbol": _EMPTY_FUNCTION, "tirx.is_host_func": True})
    return mod.with_attr("external_mods", libraries)
