"""The passes that build the chosen kernels, and put calls to them in place of what they compute."""

import tvm
from tvm import relax

from tcsched._build import build_kernels
from tcsched._graph.layouts import without_reshapes
from tcsched._graph.rewrite import Graph, rewrite
from tcsched._relax.codegen.host import host_function, workspace_bytes
from tcsched._relax.compilation import Compilation
from tcsched._steps import counted
from tcsched._toolchain.cache import digest
from tcsched._tvm.aliases import Expr


def compile_kernels(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    wanted = {workload: choice for each in compilation.placements for workload, choice in each.choices.items()}
    requests = ((workload, compilation.gpu, choice.config, choice.origin) for workload, choice in wanted.items())
    requests = counted("building tensor-core kernels", requests, len(wanted))
    compilation.kernels = dict(zip(wanted, build_kernels(requests), strict=True))
    return mod


def call_kernels(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    by_result = {
        match.result: (match, [compilation.kernels[workload] for workload in placement.choices])
        for placement in compilation.placements
        if placement.choices and (match := placement.site.match)
    }

    def call(graph: Graph, var: Expr, _value: Expr) -> Expr | None:
        if var not in by_result:
            return None
        match, kernels = by_result[var]
        inputs = [without_reshapes(graph, graph.emit(tensor)) for tensor in match.inputs]
        signature = digest([str(kernel.workload) for kernel in kernels], [str(tensor.ty) for tensor in (*inputs, var)])
        name = f"launch_{match.workload.op}_{signature[:12]}"
        if name not in compilation.host_functions:
            compilation.host_functions[name] = host_function(name, kernels, [*inputs, var])
            compilation.kernels_by_function[name] = kernels
        args = [*inputs, *(match.extents[key] for key in match.workload.dynamic)]
        if size := workspace_bytes(kernels):
            return relax.call_dps_packed(name, args, [var.ty, relax.TensorType((size,), "uint8")])[0]
        return relax.call_dps_packed(name, args, var.ty)

    return rewrite(mod, call)
