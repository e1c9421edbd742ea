"""The passes that build the chosen kernels, and put calls to them in place of what they compute."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import tvm
from tvm import relax, tirx

from tcsched._base.cache import digest
from tcsched._base.sizes import maximum, parse
from tcsched._base.steps import counted
from tcsched._compiler.codegen.host import HostFunction
from tcsched._compiler.codegen.manifest import tensor_core_entry
from tcsched._compiler.compilation import Compilation, EmittedCall
from tcsched._compiler.graph.exprs import op_name, simplified
from tcsched._compiler.graph.layers import label_of
from tcsched._compiler.graph.layouts import without_reshapes
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._compiler.graph.state import in_place
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._compiler.partition.match import Match
from tcsched._compiler.partition.sites import Site
from tcsched._compiler.partition.variants import Box, boxes_by_kernel, condition_of, within
from tcsched._kernels.build import build_kernels
from tcsched._runtime.program import COUNTERS, WORKSPACE
from tcsched._tvm.aliases import Expr, PrimFunc
from tcsched._tvm.sizes import as_tir
from tcsched._workloads.records import Workload


def compile_kernels(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    built_as = (variant.built_as for site in compilation.planned for variant in site.variants)
    wanted = {workload: compilation.choices[workload] for workload in built_as}
    requests = ((workload, compilation.gpu, choice.config, choice.origin) for workload, choice in wanted.items())
    kernels = build_kernels(counted("building tensor-core kernels", requests, len(wanted)))
    compilation.kernels = dict(zip(wanted, kernels, strict=True))
    return mod


def call_kernels(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    ranges = AxisRanges.of(mod)

    @functools.cache
    def counters_in(graph: Graph) -> Expr:
        """Each kernel leaves them as it found them, so all share a tensor. A fallback kernel fills it in each call."""
        most = max(kernel.program.counters for kernel in compilation.kernels.values())
        return graph.emit(relax.op.zeros((most,), "uint32"))

    def call(graph: Graph, site: Site, match: Match[Workload], callee: relax.ExternFunc, inputs: list[Expr]) -> Expr:
        name, boxes = str(callee.global_symbol), boxes_by_kernel(site.variants)
        extents = {key: match.extents[key] for key in match.workload.dynamic}
        outputs = {match.workload.output.name: match.result}
        named = {spec.name: tensor for spec, tensor in zip(match.workload.inputs, inputs, strict=True)}
        outputs |= {name: named.pop(name) for name in match.workload.updated}  # which `in_place` gives their memory
        counters = counters_in(graph)  # so they are cleared before the first kernel, and not between two layers
        if any(compilation.kernels[each].program.counters for each in boxes):
            named[COUNTERS] = counters
        needs = (
            within(compilation.kernels[each].program.workspace_bytes, box) for each in boxes for box in boxes[each]
        )
        if size := functools.reduce(maximum, dict.fromkeys(filter(None, needs)) or [0]):
            nbytes = simplified(as_tir(size, {key: tirx.convert(dim).astype("int64") for key, dim in extents.items()}))
            outputs[WORKSPACE] = relax.Var(WORKSPACE, relax.TensorType((nbytes,), "uint8"))
        if name not in compilation.host_functions:
            compilation.host_functions[name] = _host_function(name, compilation, boxes, named, outputs)
            compilation.variants[name] = site.variants
        entry = tensor_core_entry(name, extents, compilation.axes, ranges)
        compilation.calls[callee] = EmittedCall(entry, _result_layers(graph, match.result), replace(site, match=None))
        arguments = [*named.values(), *extents.values()]
        return relax.call_dps_packed(callee, arguments, [each.ty for each in outputs.values()])

    called = _replace_sites(mod, compilation.planned, call)
    # A match would keep its weights alive, in the layout that they had before.
    compilation.planned = [replace(site, match=None) for site in compilation.planned]
    return called


def call_unbuilt_kernels(mod: tvm.IRModule, sites: Sequence[Site]) -> tuple[tvm.IRModule, dict[Expr, Site]]:
    """As `call_kernels`, for a module that is only counted. With it comes the site of each callee."""
    by_callee = {}

    def call(_: Graph, site: Site, match: Match[Workload], callee: relax.ExternFunc, inputs: list[Expr]) -> Expr:
        by_callee[callee] = site
        return relax.call_dps_packed(callee, inputs, [each.ty for each in (match.result, *match.updates)])

    return _replace_sites(mod, sites, call), by_callee


def _replace_sites(mod: tvm.IRModule, sites: Sequence[Site], call: Callable[..., Expr]) -> tvm.IRModule:
    """`call(graph, site, match, callee, inputs)` gives the call that replaces each site that was not declined.

    Its results are the workload's output, then the inputs that it updates, and then any others.
    """
    stored: dict[Expr, Expr] = {}  # by the variable of each write to a cache
    by_result = {site.match.result: (site, site.match) for site in sites if site.match and not site.declined}

    def replaced(graph: Graph, var: Expr, value: Expr) -> Expr | None:
        if var in stored:
            return in_place(value.args[0], stored[var])
        if var not in by_result:
            return None
        site, match = by_result[var]
        updated = [each.name in match.workload.updated for each in match.workload.inputs]
        pairs = zip(map(graph.emit, match.inputs), updated, strict=True)
        inputs = [tensor if is_updated else without_reshapes(graph, tensor) for tensor, is_updated in pairs]
        signature = digest(list(map(repr, site.variants)), [str(tensor.ty) for tensor in (*inputs, var)])
        result = call(graph, site, match, relax.ExternFunc(f"launch_{match.workload.op}_{signature[:12]}"), inputs)
        if not isinstance(result.ty_args[0], tvm.ir.TupleType):
            return result
        result = graph.emit(result)
        stored.update({write: graph.emit(result[number]) for number, write in enumerate(match.updates, start=1)})
        return result[0]

    return rewrite(mod, replaced)


def _host_function(
    name: str,
    compilation: Compilation,
    boxes: Mapping[Workload, list[Box]],
    inputs: dict[str, Expr],
    outputs: dict[str, Expr],
) -> PrimFunc:
    """`boxes` has the sizes that each kernel serves."""
    workload = next(iter(boxes))
    shown_extents = {key: f"{workload.op}'s extent {key}" for key in workload.dynamic}
    host = HostFunction(compilation.gpu, inputs, shown_extents, outputs)
    conditions = [parse(condition_of(own)) for own in boxes.values()]
    return host.launching(name, [compilation.kernels[each].program for each in boxes], conditions[:-1])


def _result_layers(graph: Graph, var: Expr) -> set[int | None]:
    """Merged GEMMs have a layer for each slice. A variable that some pass has added is of its first operand's layer."""
    users = graph.users(var)
    is_merged = len(users) > 1 and all(op_name(graph.given(user)) == "strided_slice" for user in users)
    while label_of(var) is None and (operands := getattr(graph.given(var), "args", ())):
        if not isinstance(operands[0], relax.Var):
            break
        var = operands[0]
    return set(map(label_of, (var, *(users if is_merged else ()))))
