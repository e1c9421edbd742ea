"""The passes that give a kernel to every operator that is not on tensor cores."""

import functools
from dataclasses import replace

import tvm
from tvm import relax, tirx

from tcsched._base.cache import digest
from tcsched._compiler.codegen.entry import FLAGS
from tcsched._compiler.codegen.host import HostFunction
from tcsched._compiler.codegen.manifest import fallback_entry, tensor_bytes
from tcsched._compiler.compilation import Compilation, EmittedCall
from tcsched._compiler.fallback.ir.checks import Check
from tcsched._compiler.fallback.kernels import Fusion
from tcsched._compiler.fallback.lower import lower_block
from tcsched._compiler.fallback.operators import DEFINITIONS
from tcsched._compiler.fallback.precision import widen_composites
from tcsched._compiler.fallback.program import Sizes
from tcsched._compiler.fallback.report import FallbackLaunch
from tcsched._compiler.fallback.schedules.plain import launches_in, plain
from tcsched._compiler.graph.checks import error_messages
from tcsched._compiler.graph.exprs import dims_of, dtype_of, op_name
from tcsched._compiler.graph.layers import label_named
from tcsched._compiler.graph.rewrite import expressions_in, tidy
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._kernels.toolchain.dependent_launch import with_programmatic_launches
from tcsched._tvm.aliases import Expr


def legalize_other_operators(mod: tvm.IRModule, _: Compilation | None = None) -> tvm.IRModule:
    """Those that the fallback has no definition of become TVM's PrimFuncs, which it can read."""
    legalize = relax.transform.LegalizeOps(skip_ops=[f"relax.{name}" for name in DEFINITIONS])
    return tidy(legalize(widen_composites(mod)))  # it binds constants to variables, which hinders fusion


def fuse_and_schedule(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    ranges = AxisRanges.of(mod)
    checks: list[Check] = []

    def lower(block: relax.DataflowBlock, *_: object) -> relax.DataflowBlock:
        sizes = Sizes(ranges.highest)
        return lower_block(block, mod, sizes, ranges.nominal, functools.partial(call, sizes))

    def call(sizes: Sizes, fusion: Fusion, inputs: list[Expr], outputs: list[Expr], launch: FallbackLaunch) -> Expr:
        fusion = replace(fusion, program=with_programmatic_launches(fusion.program, compilation.gpu))
        axes = {name: sizes.variables[size] for name, size in fusion.extents.items()}
        name = _host_function(compilation, fusion, inputs, axes, outputs)
        args = [*inputs, *axes.values()]
        if fusion.checks:
            # Layers share kernels, so each call says where its flags start.
            args = [relax.ExternFunc(FLAGS), *args, relax.prim_value(len(checks))]
            checks.extend(fusion.checks)
        result = relax.call_dps_packed(callee := relax.ExternFunc(name), args, [each.ty for each in outputs])
        if fusion.program.launches:
            entry = fallback_entry(name, result, [launch], compilation.axes, ranges)
            compilation.calls[callee] = EmittedCall(entry, set(map(label_named, launch.variables)), fallbacks=[launch])
        return result

    mod = tidy(relax.transform.dataflowblock_pass(lower, opt_level=0, name="tcsched")(mod))
    compilation.errors = error_messages(mod, checks)
    return mod


def schedule_the_rest(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """With the plain schedule. A reshape that is left is a view, which the virtual machine makes."""
    mod = relax.transform.LegalizeOps(skip_ops=["relax.reshape"])(mod)
    for name, function in list(mod.functions_items()):
        if isinstance(function, tirx.PrimFunc):
            mod[name] = plain(function, name.name_hint)
    ranges = AxisRanges.of(mod)
    for call in expressions_in(mod):
        if op_name(call).startswith("call_tir") and (count := launches_in(mod[call.args[0]])):
            name, moved = call.args[0].name_hint, sum(map(ranges.nominal, tensor_bytes(call)))
            launches = [FallbackLaunch(name, "plain", (name,), (), moved // count, 0)] * count
            entry = fallback_entry(name, call, launches, compilation.axes, ranges)
            compilation.calls[call] = EmittedCall(entry, set(), fallbacks=launches)
    return mod


def _host_function(
    compilation: Compilation, fusion: Fusion, inputs: list[Expr], axes: dict[str, Expr], outputs: list[Expr]
) -> str:
    """Its name. Calls share a function if their tensors' types and their launches are the same."""
    tensors = [*inputs, *outputs]
    shapes = [[dim if isinstance(dim, int) else None for dim in dims_of(each)] for each in tensors]
    name = f"launch_{fusion.name}_{digest(shapes, list(map(dtype_of, tensors)), repr(fusion.program.launches))[:6]}"
    if name not in compilation.host_functions:
        host = HostFunction(
            compilation.gpu,
            dict(zip(fusion.inputs, inputs, strict=True)),
            {extent: f"the axis {axis}" for extent, axis in axes.items()},
            dict(zip(fusion.outputs, outputs, strict=True)),
        )
        compilation.host_functions[name] = host.launching(name, [fusion.program])
        if fusion.program.launches:
            compilation.fusions.setdefault(fusion.name, fusion)
    return name
