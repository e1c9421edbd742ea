"""`tcsched.pipeline`: all our passes as one, for `tvm.compile`."""

import warnings
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax

from tcsched._base.errors import Refused, TcschedWarning
from tcsched._compiler.codegen.capacity import Capacity
from tcsched._compiler.codegen.entry import body_name
from tcsched._compiler.codegen.input_checks import input_checks
from tcsched._compiler.codegen.interface import describe_functions, input_axes, with_manifest
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.dump import Dump
from tcsched._compiler.frontend.module_params import with_params_apart
from tcsched._compiler.frontend.profiles import resolve_profiles
from tcsched._compiler.graph.attributes import PARAMS_TYPE
from tcsched._compiler.graph.rewrite import public_functions, relax_functions
from tcsched._compiler.partition.sites import Site
from tcsched._compiler.passes import lower, sites_to_emit
from tcsched._compiler.report import report_of
from tcsched._cuda.driver import DEFAULT_CUDA, needed_driver
from tcsched._cuda.gpus import Gpu, resolve_gpu
from tcsched._kernels.toolchain.choice import CUDA_VARIABLE, asked_cuda
from tcsched._runtime.model.manifest import Manifest
from tcsched._search.log.audit import gpu_for_log
from tcsched._search.log.read import LogPath, open_log
from tcsched._tvm.aliases import Pass, Target
from tcsched._tvm.errors import let_errors_through


def pipeline(
    log: "LogPath | None" = None, gpu: Any = None, *, profiles: Any = None, weights_apart: bool = False
) -> Pass:
    """A pipeline for `tvm.compile(mod, target, relax_pipeline=...)`. Once it has run, it has a `report`.

    `log` is a tuning log, read before the shipped ones. `gpu` says whose records to use, for a target that gives an
    arch alone. `profiles` lists the shapes of the inputs that matter most, as for `tcsched.compile`.
    With `weights_apart`, the weights' transposes and merges move into a function `transform_params`, whose result
    each function then takes in place of its parameters after `num_input`.
    """
    let_errors_through()
    return _Pipeline(log, gpu, profiles, weights_apart)


@tvm.transform.module_pass(opt_level=0, name="tcsched")
class _Pipeline:
    def __init__(self, log: "LogPath | None", gpu: Any, profiles: Any, weights_apart: bool) -> None:
        self._log, self._gpu, self._profiles, self._weights_apart = log, gpu, profiles, weights_apart
        self.report: dict[str, Any] | None = None  # of the last module

    def transform_module(self, mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        self.report, target = None, tvm.target.Target.current(allow_none=True)
        if target is None:
            raise Refused("the tcsched pipeline needs a CUDA target: tvm.compile(mod, target, relax_pipeline=...).")
        of_target = resolve_gpu(target)
        gpu = of_target if self._gpu is None else gpu_for_log(self._gpu, self._log)
        if gpu.arch != of_target.arch:
            raise Refused(f"gpu={gpu} is {gpu.arch}, but the target is {of_target.arch}.")
        mod = with_params_apart(mod) if self._weights_apart else mod.clone()
        lowered, compilation = lower_model(mod, gpu, target, self._log, profiles=self._profiles, runs_here=True)
        self.report = report_of(compilation)
        return lowered


def lower_model(
    mod: tvm.IRModule,
    gpu: Gpu,
    target: Target,
    log: "LogPath | None",
    *,
    profiles: Any = None,
    runs_here: bool = False,
    dump: Dump | None = None,
) -> tuple[tvm.IRModule, Compilation]:
    """The module with its manifest, after every pass. `mod` is used up."""
    if asked_cuda(None) not in (None, DEFAULT_CUDA):
        message = f"{CUDA_VARIABLE} does not apply to models, which always need {needed_driver(DEFAULT_CUDA)}."
        warnings.warn(message, TcschedWarning, stacklevel=1)
    target = target if target.host else target.with_host("llvm")
    compilation = Compilation(gpu, target, None if log is None else open_log(log), runs_here)
    if dump:
        dump.after_stage("import", mod, compilation)
    needs_transform = PARAMS_TYPE in mod.attrs  # which `tcsched.load` would not call, so it gets no manifest
    own_name = None if needs_transform else _rename_only_function_to_main(mod)
    compilation.manifests, compilation.profiles = _described(mod, gpu, target, profiles)
    compilation.input_checks = input_checks(mod, compilation.manifests)
    compilation.axes = input_axes(*public_functions(mod).values())
    if needs_transform or not compilation.manifest:
        return lower(mod, compilation), compilation
    capacity = Capacity(mod, gpu)

    def after_stage(stage: str, mod: tvm.IRModule) -> None:
        if dump:
            dump.after_stage(stage, mod, compilation)
        if stage == "memory" and compilation.manifest:
            capacity.require_room(compilation.manifest)

    lowered = lower(mod, compilation, after_stage)
    if own_name:
        lowered[own_name] = lowered["main"].with_attr("global_symbol", own_name)
    manifest = replace(compilation.manifest, body=body_name("main"), errors=compilation.errors)
    return with_manifest(lowered, manifest), compilation


def model_sites(mod: tvm.IRModule, gpu: Gpu, profiles: Any = None) -> list[Site]:
    """What a library of this model would compute. With profiles, a site has only their workloads."""
    return sites_to_emit(mod, gpu, _described(mod, gpu, tvm.target.Target("llvm"), profiles)[1] if profiles else ())


def _described(
    mod: tvm.IRModule, gpu: Gpu, target: Target, profiles: Any
) -> tuple[dict[str, Manifest], list[dict[str, int]]]:
    """Each function's manifest so far, and the profiles under the module's own names for the axes."""
    manifests, axes = describe_functions(mod, gpu, target), input_axes(*public_functions(mod).values())
    resolved = resolve_profiles(list(manifests.values()), profiles)
    for name, manifest in manifests.items():
        own = [{axis: each[axis] for axis in manifest.axes} for each in resolved if set(manifest.axes) <= set(each)]
        manifests[name] = replace(manifest, profiles=own)
    return manifests, [{own: each[shown] for own, shown in axes.items() if shown in each} for each in resolved]


def _rename_only_function_to_main(mod: tvm.IRModule) -> str | None:
    """If one function is public, such as an `nn.Module`'s `forward`, it is the model. Gives the name that it had."""
    public = public_functions(mod)
    if len(public) != 1 or "main" in public:
        return None
    ((name, function),) = public.items()
    if any(mod.get_global_var(name) in relax.analysis.all_global_vars(each) for each in relax_functions(mod).values()):
        return None
    del mod[mod.get_global_var(name)]
    mod["main"] = function.with_attr("global_symbol", "main")
    return name
