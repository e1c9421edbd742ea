"""Which matmuls, convolutions and attentions a library computes, and where. It is read from the module's calls.

What `find_sites` planned is no answer: a later pass may drop a kernel's call, or leave a matmul alive beside it.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import tvm
from tvm import relax

from tcsched._compiler.codegen.control_flow import reached_bindings
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.fallback.report import FallbackLaunch
from tcsched._compiler.graph.attention import ATTENTION
from tcsched._compiler.graph.attributes import PARAMS_TYPE, TRANSFORM_PARAMS
from tcsched._compiler.graph.exprs import GEMMS, op_name
from tcsched._compiler.graph.loops import loops_of
from tcsched._compiler.graph.rewrite import Graph, expressions_in, inspect
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._compiler.partition.sites import Site, gemm_site, with_reason_of_cast
from tcsched._compiler.partition.tir_gemms import tir_multiply_accumulates
from tcsched._cuda.gpus import Gpu
from tcsched._tvm.aliases import Expr

_Record = TypeVar("_Record")

TRANSFORM_PREFIX = "tcsched_transform_"  # of the functions that prepare weights at loading
MISSED = "it is legal, but no tensor-core kernel took its place. That is a fault in tcsched."
_IN_TIR = (
    "it is computed by a TIR function. Only Relax's matmul, convolutions, einsum of two float tensors, and attention "
    "without a window reach tensor cores."
)


def note_fallback_gemms(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """Before the fallback fuses them, while each is still an operator."""
    compilation.fallback_sites = _gemms_left(mod, compilation.gpu, compilation.planned)
    return mod


def count_emitted(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """After the fallback has fused what it can. An operator that is still there will get the plain schedule."""
    computed = {var for launch in fallback_launches(mod, compilation) for var in launch.results}
    fused = [site for var, site in compilation.fallback_sites.items() if var in computed]
    by_callee = {callee: call.site for callee, call in compilation.calls.items() if call.site}
    compilation.emitted = emitted_sites(mod, compilation.gpu, compilation.planned, by_callee, fused)
    return mod


def fallback_launches(mod: tvm.IRModule, compilation: Compilation) -> list[FallbackLaunch]:
    return [launch for call in _still_called(mod, compilation.calls) for launch in call.fallbacks]


def key_of(value: Expr) -> Expr:
    """What `Compilation.calls` knows a call by. Passes make a call anew, but keep the node that names its callee."""
    return value.args[0] if op_name(value) == "call_dps_packed" else value


def _still_called(mod: tvm.IRModule, by_key: Mapping[Expr, _Record]) -> list[_Record]:
    keys = (key_of(each) for each in expressions_in(_without_transforms(mod)) if isinstance(each, relax.Call))
    return [by_key[key] for key in keys if key in by_key]


def _without_transforms(mod: tvm.IRModule) -> tvm.IRModule:
    """A report counts only what runs in a call."""
    mod = mod.clone()
    for name in mod.get_global_vars():
        if name.name_hint.startswith(TRANSFORM_PREFIX) or (
            name.name_hint == TRANSFORM_PARAMS and PARAMS_TYPE in mod.attrs
        ):
            del mod[name]
    return mod


def emitted_sites(
    mod: tvm.IRModule, gpu: Gpu, planned: Sequence[Site], by_callee: Mapping[Expr, Site], fused: Iterable[Site] = ()
) -> list[Site]:
    """A site for each call to a tensor-core kernel, and a declined one for each other GEMM, in the model's order.

    An attention that was declined is listed too, with no work of its own, to give the reason.
    """
    sites = [*fused, *_gemms_left(mod, gpu, planned).values()]
    sites += [site for site in planned if site.operator == ATTENTION and site.declined]
    steps = _steps_in_loops(mod)
    sites += _still_called(mod, {key: replace(site, steps=steps.get(key, 1)) for key, site in by_callee.items()})
    places: dict[Hashable, deque[int]] = defaultdict(deque)
    for place, site in enumerate(planned):
        places[_key(site)].append(place)
    return sorted(sites, key=lambda site: places[_key(site)].popleft() if places[_key(site)] else len(planned))


def _key(site: Site) -> Hashable:
    return site.operator, site.macs, site.workloads, site.declined


def _gemms_left(mod: tvm.IRModule, gpu: Gpu, planned: Sequence[Site]) -> dict[Expr, Site]:
    ranges, found = AxisRanges.of(mod), {}
    reasons = {site.workloads: site.declined for site in planned if site.declined}
    whole = functools.cache(Graph.as_given)

    def look(graph: Graph, var: Expr, value: Expr) -> None:
        if op_name(value) in GEMMS:
            site = with_reason_of_cast(gemm_site(whole(graph), var, gpu, ranges, set()), mod, var, value)
            found[var] = replace(site, match=None, declined=site.declined or reasons.get(site.workloads, MISSED))
        elif op_name(value).startswith("call_tir") and (macs := ranges.nominal(tir_multiply_accumulates(mod, value))):
            found[var] = Site(value.args[0].name_hint.rstrip("0123456789"), macs, None, (), _IN_TIR)

    inspect(_without_transforms(mod), look)
    steps = _steps_in_loops(mod)
    return {var: replace(site, steps=steps.get(var, 1)) for var, site in found.items()}


def _steps_in_loops(mod: tvm.IRModule) -> dict[Expr, int]:
    """How often each binding runs at nominal sizes, by its variable and by its call's key."""
    if not loops_of(mod):
        return {}
    ranges, reached = AxisRanges.of(mod), reached_bindings(mod, mod["main"].body, {}, lambda _: 0)
    return {key: ranges.nominal(steps) for each, _, steps in reached for key in (each.var, key_of(each.value))}
