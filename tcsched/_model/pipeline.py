"""The Relax pass: choose and build a kernel for each product, link it in, and lower the rest as TVM does."""

from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tcsched._build import build_kernels
from tcsched._errors import IllegalWorkload, Refused, TcschedError
from tcsched._fallback.lowering import lower
from tcsched._fallback.precision import keep_precision
from tcsched._gpus import Gpu, resolve_gpu
from tcsched._graph.exprs import Expr
from tcsched._graph.layouts import without_reshapes
from tcsched._graph.rewrite import Graph, rewrite
from tcsched._log.read import Log, LogPath, open_log
from tcsched._model.interface import describe_model, with_manifest
from tcsched._model.report import Placement
from tcsched._relax.codegen.device import DeviceCode
from tcsched._relax.codegen.host import build_host_functions, host_function, workspace_bytes
from tcsched._relax.partition.gemms import Product
from tcsched._relax.partition.sites import Site, find_sites
from tcsched._relax.passes import prepare
from tcsched._runtime.kernel import Kernel
from tcsched._strategy.choice import Choice, choose
from tcsched._toolchain.cache import digest
from tcsched._workloads.records import Workload

_EMPTY_FUNCTION = "tcsched_empty"


@dataclass(frozen=True)
class Lowered:
    mod: tvm.IRModule  # ready for the virtual machine's code generator
    placements: list[Placement]
    kernels: list[Kernel]
    device_code: DeviceCode


def pipeline(log: "LogPath | None" = None, gpu: Any = None) -> Any:
    """A pipeline for `tvm.compile(mod, target, relax_pipeline=...)`.

    `log` is a tuning log, read before the shipped ones. `gpu` says whose records to use, for a target that gives an
    arch alone.
    """

    def run(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
        target = tvm.target.Target.current(allow_none=True)
        if target is None:
            raise Refused("the tcsched pipeline needs a CUDA target: tvm.compile(mod, target, relax_pipeline=...).")
        of_target = resolve_gpu(target)
        named = of_target if gpu is None else resolve_gpu(gpu)
        if named.arch != of_target.arch:
            raise Refused(f"gpu={named} is {named.arch}, but the target is {of_target.arch}.")
        return lower_model(mod, named, target, log).mod

    _let_through_tvm(TcschedError)
    return tvm.transform.module_pass(run, opt_level=0, name="tcsched")


def _let_through_tvm(error: type[Exception]) -> None:
    """An error that leaves a pass becomes a RuntimeError, unless TVM knows its class."""
    tvm_ffi.register_error(f"tcsched.{error.__name__}", error)
    for subclass in error.__subclasses__():
        _let_through_tvm(subclass)


def lower_model(mod: tvm.IRModule, gpu: Gpu, target: Any, log: "LogPath | None") -> Lowered:
    target = target if target.host else target.with_host("llvm")
    opened = None if log is None else open_log(log)
    if any(name.name_hint == "main" for name in mod.get_global_vars()):
        mod = with_manifest(mod, describe_model(mod, gpu, target))
    mod = prepare(mod)
    known: dict[Workload, Choice] = {}
    placements = [_place(site, gpu, opened, known) for site in find_sites(mod, gpu)]
    wanted = {workload: choice for placement in placements for workload, choice in placement.choices.items()}
    kernels = build_kernels((workload, gpu, choice.config, choice.origin) for workload, choice in wanted.items())
    mod, launchers = _call_kernels(mod, placements, dict(zip(wanted, kernels, strict=True)))
    mod = lower(keep_precision(mod), target)
    device_code = DeviceCode(gpu.arch)
    return Lowered(_linked(mod, launchers, kernels, device_code, target), placements, kernels, device_code)


def _linked(
    mod: tvm.IRModule, launchers: dict[str, Any], kernels: list[Kernel], device_code: DeviceCode, target: Any
) -> tvm.IRModule:
    """All CUDA is built here and handed over as libraries, since `tvm.compile` would compile it with fast-math."""
    libraries = list(mod.attrs.get("external_mods", []))
    if kernels:
        libraries.append(build_host_functions(launchers, target))
        for kernel in kernels:
            libraries[-1].import_module(device_code.module_of(kernel, target))
    if functions := {name: body for name, body in mod.functions_items() if isinstance(body, tvm.tirx.PrimFunc)}:
        with device_code.compiling():
            libraries.append(tvm.tirx.build(tvm.IRModule(functions), target))
    for name, body in functions.items():
        mod[name] = relax.ExternFunc(body.attrs["global_symbol"])
    # With no function of its own to build, TVM would add an empty C file, and then need a C compiler to run the model.
    nothing = tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0))
    mod[_EMPTY_FUNCTION] = nothing.with_attr({"global_symbol": _EMPTY_FUNCTION, "tirx.is_host_func": True})
    return mod.with_attr("external_mods", libraries)


def _place(site: Site, gpu: Gpu, log: Log | None, known: dict[Workload, Choice]) -> Placement:
    if site.fault:
        return Placement(site, {}, site.fault)
    try:
        known.update({workload: choose(workload, gpu, log) for workload in site.workloads if workload not in known})
    except IllegalWorkload as error:
        return Placement(site, {}, str(error))
    return Placement(site, {workload: known[workload] for workload in site.workloads}, None)


def _call_kernels(
    mod: tvm.IRModule, placements: list[Placement], kernels: dict[Workload, Kernel]
) -> tuple[tvm.IRModule, dict[str, Any]]:
    """The module with calls in place of the placed products, and the host functions that it calls."""
    by_result: dict[Expr, tuple[Product, list[Kernel]]] = {
        product.result: (product, [kernels[workload] for workload in placement.choices])
        for placement in placements
        if placement.choices and (product := placement.site.product)
    }
    launchers: dict[str, Any] = {}

    def call(graph: Graph, var: Expr, _value: Expr) -> Expr | None:
        if var not in by_result:
            return None
        product, own = by_result[var]
        inputs = [without_reshapes(graph, graph.emit(tensor)) for tensor in product.inputs]
        signature = digest([str(kernel.workload) for kernel in own], [str(tensor.ty) for tensor in (*inputs, var)])
        name = f"launch_{product.workload.op}_{signature[:12]}"
        if name not in launchers:
            launchers[name] = host_function(name, own, [*inputs, var])
        args = [*inputs, *(product.extents[key] for key in product.workload.dynamic)]
        if size := workspace_bytes(own):
            return relax.call_dps_packed(name, args, [var.ty, relax.TensorType((size,), "uint8")])[0]
        return relax.call_dps_packed(name, args, var.ty)

    return rewrite(mod, call), launchers
