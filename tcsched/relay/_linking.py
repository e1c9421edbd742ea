"""Putting the kernels into the library that TVM builds.

An operator only calls a placeholder that names its GPU and spec. When TVM compiles the host code, one run of the
command builds every kernel that is called. Their C source joins the module, and `export_library` compiles it.
"""

import contextlib
import ctypes
import functools
import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tir
from tvm.contrib import cc

from tcsched._base.files import write_text
from tcsched.relay._command import Command
from tcsched.relay._settings import logger

_HOST_BUILDER = "target.build.llvm"
_PLACEHOLDER = "tcsched kernel"
_TEMPORARY_NAME = "tcsched_unnamed"


def kernel_call(spec: str, gpu: str, buffers: Sequence[Any]) -> Any:
    no_context = tir.const(0, "int32")  # a direct packed call ends with a resource handle
    return tir.call_cpacked(f"{_PLACEHOLDER}|{gpu}|{spec}", *buffers, no_context)


@contextlib.contextmanager
def linking_kernels(command: Command) -> Iterator[None]:
    stock = tvm.get_global_func(_HOST_BUILDER)
    tvm.register_func(_HOST_BUILDER, functools.partial(_build_host, stock, command), override=True)
    try:
        yield
    finally:
        tvm.register_func(_HOST_BUILDER, stock, override=True)


def _build_host(stock: Any, command: Command, module: Any, target: Any) -> Any:
    symbols: dict[str, str] = {}
    sources = []
    for gpu, specs in _wanted(module).items():
        source, kernels = command.export(sorted(specs), gpu, _TEMPORARY_NAME)
        # Named for their content, so that two builds in one process never reach each other's kernels.
        name = f"tcsched_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
        sources.append(source.replace(_TEMPORARY_NAME, name))
        _load_here(sources[-1])
        for kernel in kernels:
            symbol = kernel["function"].replace(_TEMPORARY_NAME, name) + "_packed"
            symbols[f"{_PLACEHOLDER}|{gpu}|{kernel['workload']}"] = symbol
            logger.info("%(workload)s uses %(config)s (%(origin)s): %(reason)s", kernel)
    built = stock(_renamed(module, symbols) if symbols else module, target)
    for source in sources:
        built.import_module(tvm.get_global_func("runtime.CSourceModuleCreate")(source, "c", [], []))
    return built


def _placeholder_of(node: Any) -> str | None:
    callee = node.args[0] if isinstance(node, tir.Call) and node.args else None
    return callee.value if isinstance(callee, tir.StringImm) and callee.value.startswith(_PLACEHOLDER) else None


def _wanted(module: Any) -> dict[str, set[str]]:
    """The specs that the module calls, for each GPU."""
    wanted: dict[str, set[str]] = {}

    def visit(call: Any) -> None:
        if placeholder := _placeholder_of(call):
            _, gpu, spec = placeholder.split("|")
            wanted.setdefault(gpu, set()).add(spec)

    for function in module.functions.values():
        if isinstance(function, tir.PrimFunc):
            tir.stmt_functor.ir_transform(function.body, None, visit, ["tir.Call"])
    return wanted


def _renamed(module: Any, symbols: dict[str, str]) -> Any:
    def rename(call: Any) -> Any:
        placeholder = _placeholder_of(call)
        return tir.Call(call.dtype, call.op, [symbols[placeholder], *call.args[1:]]) if placeholder else None

    def rewrite(function: Any, *_: Any) -> Any:
        return function.with_body(tir.stmt_functor.ir_transform(function.body, None, rename, ["tir.Call"]))

    return tir.transform.Apply(rewrite)(module)


@functools.cache
def _load_here(source: str) -> ctypes.CDLL:
    """A module that runs without being exported finds its kernels among this process's symbols."""
    with tempfile.TemporaryDirectory(prefix="tcsched-") as folder:
        code, library = Path(folder, "kernels.c"), str(Path(folder, "kernels.so"))
        write_text(code, source)
        cc.create_shared(library, [str(code)])
        return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
