"""A model's fallback kernels, each with the part of the graph that it computes."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from benchmarks.fallback.traffic import Traffic, measure
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.fallback.cuda.syntax import PRELUDE
from tcsched._compiler.fallback.kernels import Fusion
from tcsched._compiler.fallback.report import FallbackLaunch
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_constant
from tcsched._compiler.graph.layers import bindings_of
from tcsched._compiler.passes import STAGES, run_stages
from tcsched._cuda.gpus import Gpu
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._kernels.toolchain.codegen import cuda_target
from tcsched._tvm.aliases import Expr


@dataclass
class Part:
    """What one launch computes; or, where a reduction has two stages, the launches that share it."""

    launches: list[FallbackLaunch]
    mod: tvm.IRModule  # the same work as a Relax function, with its weights as parameters
    count: int = 1  # in the model

    @property
    def tensors(self) -> list[tuple[list[int], str]]:
        """The shape and dtype of each input and output."""
        main = self.mod["main"]
        types = [*(param.ty for param in main.params), *main.ret_ty.fields]
        return [([int(size) for size in each.shape.values], str(each.dtype)) for each in types]

    @property
    def least_bytes(self) -> int:
        """Each input and output once. Of a slice's or a gather's source, only what is read."""
        whole = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in self.tensors)
        return min(whole, sum(launch.least_bytes for launch in self.launches))


def fallback_parts(mod: tvm.IRModule, gpu: Gpu) -> tuple[list[Part], dict[str, Fusion]]:
    """The distinct parts in the model's order, and the kernels by name. Shapes must be static."""
    compilation = Compilation(gpu, cuda_target(gpu.arch).with_host("llvm"), None)
    stages = [stage.name for stage in STAGES if not stage.is_for_cpu]
    with compilation.target:
        mod = _with_unique_names(run_stages(mod, *stages[: stages.index("fallback")], compilation=compilation))
        run_stages(mod, "fallback", compilation=compilation)
    groups = _by_reduction(compilation.fallbacks)
    members = [{name for launch in group for name in launch.variables} for group in groups]
    bindings = bindings_of(mod["main"])
    readers = defaultdict(set)
    for binding in bindings:
        for var in relax.analysis.free_vars(binding.value):
            readers[var.name].add(binding.var.name)

    def is_stored(name: str) -> bool:
        """Unless every kernel that reads it computes it too."""
        sharing = [[name in names for names in members if reader in names] for reader in readers[name]]
        return not sharing or not all(each and all(each) for each in sharing)

    parts: dict[tuple[str, ...], Part] = {}
    for group, names in zip(groups, members, strict=True):
        if (key := tuple(launch.name for launch in group)) in parts:
            parts[key].count += 1
        else:
            own = [binding for binding in bindings if binding.var.name in names]
            parts[key] = Part(group, _as_module(mod, own, [each.var for each in own if is_stored(each.var.name)]))
    return list(parts.values()), compilation.fusions


def _with_unique_names(mod: tvm.IRModule) -> tvm.IRModule:
    variables = [binding.var for binding in bindings_of(mod["main"])]
    renamed = {var: type(var)(f"value{number}", var.ty) for number, var in enumerate(variables)}
    mod["main"] = tvm_ffi.structural_map(mod["main"], (relax.Var, lambda var: renamed.get(var, var)))
    return mod


def _by_reduction(launches: list[FallbackLaunch]) -> list[list[FallbackLaunch]]:
    groups: list[list[FallbackLaunch]] = []
    for launch in launches:
        begun = (each for each in groups if "reduction" in each[-1].schedule)
        if (group := next((each for each in begun if each[-1].variables[-1] in launch.variables), None)) is None:
            groups.append(group := [])
        group.append(launch)
    return groups


def _as_module(whole: tvm.IRModule, bindings: list[relax.Binding], outputs: list[Expr]) -> tvm.IRModule:
    builder = relax.BlockBuilder()
    values: dict[Expr, Expr] = {}
    params = []

    def operand(expr: Expr) -> Expr:
        if isinstance(expr, relax.Tuple):
            return relax.Tuple(list(map(operand, expr.fields)))
        if isinstance(expr, tvm.ir.GlobalVar):
            return builder.add_func(whole[expr], expr.name_hint)
        is_input = isinstance(expr, relax.Var) or (is_constant(expr) and math.prod(dims_of(expr)) > 1)
        if is_input and expr not in values:
            values[expr] = relax.Var("x", relax.TensorType(dims_of(expr), dtype_of(expr)))
            params.append(values[expr])
        return values.get(expr, expr)

    with builder.function("main"):
        with builder.dataflow():
            for var, call in ((binding.var, binding.value) for binding in bindings):
                values[var] = builder.emit(relax.Call(call.op, list(map(operand, call.args)), call.attrs, call.ty_args))
            result = builder.emit_output(relax.Tuple([values[var] for var in outputs]))
        builder.emit_func_output(result, params)
    return builder.get()


def traffic_of(fusion: Fusion, gpu: Gpu) -> Traffic:
    arrays = [np.zeros(tensor.size.constant, tensor.dtype) for tensor in (fusion.inputs | fusion.outputs).values()]
    ptx, (launch,) = compile_cuda(PRELUDE + fusion.program.source, gpu.arch).ptx, fusion.program.launches
    return measure(ptx, launch.name, [launch.grid[0]], [launch.block[0]], arrays)
