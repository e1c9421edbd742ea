"""Lowered device functions to CUDA text, with TVM's code generator."""

from collections.abc import Sequence

import tvm

from tcsched._tvm.aliases import PrimFunc, Target
from tcsched._tvm.codegen import build_cuda, stopping_at_source


def cuda_target(arch: str) -> Target:
    return tvm.target.Target({"kind": "cuda", "arch": arch})


def cuda_source(functions: Sequence[PrimFunc], arch: str) -> str:
    """The text of device functions, each with a `global_symbol`. Their parameters keep their order."""
    target = cuda_target(arch)
    module = tvm.IRModule({str(f.attrs["global_symbol"]): f.with_attr("target", target) for f in functions})
    module = tvm.tirx.transform.LowerIntrin()(module)
    with stopping_at_source():
        return build_cuda(module, target).inspect_source()
