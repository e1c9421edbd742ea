"""Lowered device functions to CUDA text, with TVM's code generator."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tvm

_FORCE_SOURCE = "TVM_COMPILE_FORCE_FALLBACK"
_environment_lock = threading.RLock()


def cuda_target(arch: str) -> Any:
    return tvm.target.Target({"kind": "cuda", "arch": arch})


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


def cuda_source(functions: Sequence[Any], arch: str) -> str:
    """The text of device functions, each with a `global_symbol`. Their parameters keep their order."""
    target = cuda_target(arch)
    module = tvm.IRModule({str(f.attrs["global_symbol"]): f.with_attr("target", target) for f in functions})
    module = tvm.tirx.transform.LowerIntrin()(module)
    with stopping_at_source():
        return tvm.get_global_func("target.build.cuda")(module, target).inspect_source()
