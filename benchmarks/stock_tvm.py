"""The share of a model's multiply-accumulates that stock TVM puts on tensor cores.

The model goes through TVM's own importer, CUDA pipeline and dlight schedules. Nothing is built or run.
"""

import contextlib
import importlib
import io
import math
import warnings
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.backend.cuda import pipeline

from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS
from tcsched._cuda.gpus import resolve_gpu

# What a dynamic axis counts as.
NOMINAL_EXTENT = 128


def stock_share(path: Path, shapes: dict[str, str], cast: str | None, gpu: str) -> float | str:
    """The share, or else the step that fails."""
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # TVM has no option like --cast, so there it is given the graph that tcsched narrowed.
            mod = load_model(path, shapes, cast) if cast else _imported(path, shapes)
    except CONVERSION_ERRORS:
        return "import fails"
    # TVMScript inspects the stack for each of dlight's intrinsics, and naming every frame's module takes minutes.
    with mock.patch("inspect.getmodule", lambda *_: None):
        importlib.import_module("tvm.s_tir.tensor_intrin.cuda")
    # dlight never uses tensor cores for the arch sm_90a, and does for sm_90.
    arch = resolve_gpu(gpu).arch.removesuffix("a")
    *fusing, scheduling = pipeline.legalize_passes(target := tvm.target.Target({"kind": "cuda", "arch": arch}))
    try:
        with target:
            mod = tvm.transform.Sequential([relax.transform.DecomposeOpsForInference(), *fusing])(mod)
            macs = {name: count * _macs(mod[name]) for name, count in _calls(mod).items()}
            scheduled = scheduling(tvm.IRModule({name: mod[name] for name in macs if macs[name]}))
    except (*CONVERSION_ERRORS, tvm.s_tir.ScheduleError):
        return "scheduling fails"
    fast = [var.name_hint for var, function in scheduled.functions_items() if "mma_sync" in function.script()]
    return sum(macs[name] for name in fast) / sum(macs.values())


def _imported(path: Path, shapes: dict[str, str]) -> tvm.IRModule:
    if path.suffix == ".pt2":
        from tvm.relax.frontend.torch import from_exported_program

        from tcsched._compiler.frontend.torch.program import read_program

        return from_exported_program(read_program(path))
    import onnx
    from tvm.relax.frontend.onnx import from_onnx

    return from_onnx(onnx.load(path), {name: list(map(int, shape.split("x"))) for name, shape in shapes.items()})


def _calls(mod: tvm.IRModule) -> Counter[str]:
    values = (binding.value for block in mod["main"].body.blocks for binding in block.bindings)
    call_tir = tvm.ir.Op.get("relax.call_tir")
    return Counter(value.args[0].name_hint for value in values if getattr(value, "op", None) == call_tir)


def _macs(function: Any) -> int:
    blocks: list[Any] = []
    tvm_ffi.structural_walk(function.body, (tvm.s_tir.SBlock, blocks.append))
    products = (block for block in blocks if block.name_hint.startswith(("matmul", "conv", "group_conv")))
    return sum(math.prod(_nominal(axis.dom.extent) for axis in block.iter_vars) for block in products)


def _nominal(extent: Any) -> int:
    fixed = tvm_ffi.structural_map(extent, (tvm.ir.Var, lambda _: tvm.tirx.IntImm("int64", NOMINAL_EXTENT)))
    return int(tvm.sym.Analyzer().simplify(fixed))
