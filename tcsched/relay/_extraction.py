"""The operators of a module that get our kernels, found by Relay's own passes and its own choice of implementation."""

import contextlib
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relay, te
from tvm.relay.backend import te_compiler

from tcsched._base.errors import Refused
from tcsched._cuda.gpus import resolve_gpu
from tcsched._workloads.legality import require_legal
from tcsched.relay._operators import OPERATORS, workload_of
from tcsched.relay._settings import Settings
from tcsched.relay._strategies import IMPLEMENTATION_SUFFIX, active_settings, wrapping_strategies

_ANY_GPU = "a100"  # a spec does not depend on which


def specs_of(mod: Any, target: Any, params: Mapping[str, Any] | None) -> list[str]:
    module, registered = _copy_of(mod), active_settings()
    target = _target(target, registered)
    with contextlib.nullcontext() if registered else wrapping_strategies(_default_settings(target)):
        try:
            # These passes turn qnn into nn operators, fold constants, merge operators and make shapes static.
            optimized, _ = relay.optimize(module, target, dict(params or {}))
        except tvm.TVMError as error:
            raise Refused(f"Relay cannot build this module: {str(error).strip().splitlines()[-1]}") from error
        specs = [_spec_of(call, target) for call in _calls(optimized)]
    return sorted(set(filter(None, specs)))


def _copy_of(mod: Any) -> Any:
    """Relay's passes replace the functions of the module that they are given."""
    if isinstance(mod, relay.Function):
        return tvm.IRModule.from_expr(mod)
    if not isinstance(mod, tvm.IRModule):
        raise Refused(f"workloads takes a Relay IRModule or Function, not {type(mod).__name__}.")
    if "main" not in (name.name_hint for name in mod.get_global_vars()):
        raise Refused("the module has no function named main.")
    return tvm.IRModule(mod.functions, mod.type_definitions, mod.attrs)


def _target(given: Any, registered: Settings | None) -> Any:
    if given is None:
        gpu = registered.gpu if registered and registered.gpu not in (None, "local") else _ANY_GPU
        return tvm.target.Target.current(allow_none=True) or tvm.target.Target(
            f"cuda -arch=sm_{resolve_gpu(gpu).capability}"
        )
    try:
        return tvm.target.Target(given)
    except (ValueError, TypeError, tvm.TVMError) as error:
        raise Refused(f"{given!r} is not a target: {str(error).strip().splitlines()[-1]}") from None


def _default_settings(target: Any) -> Settings:
    from_cpu = target.kind.name == "llvm"
    return Settings(_ANY_GPU if from_cpu else None, from_cpu=from_cpu)


def _calls(module: Any) -> list[Any]:
    """Those that another code generator was given are left out."""
    visited: list[Any] = []
    foreign: list[Any] = []
    for function in module.functions.values():
        if isinstance(function, relay.Function):
            relay.analysis.post_order_visit(function, visited.append)
    for node in visited:
        if isinstance(node, relay.Function) and node.attrs and "Compiler" in node.attrs:
            relay.analysis.post_order_visit(node, foreign.append)
    calls = (node for node in visited if isinstance(node, relay.Call) and isinstance(node.op, tvm.ir.Op))
    left_out = set(foreign)
    return [call for call in calls if call.op.name in OPERATORS and call not in left_out]


def _spec_of(call: Any, target: Any) -> str | None:
    types = [argument.checked_type for argument in call.args]
    try:
        workload = workload_of(call.op.name, call.attrs, types, call.checked_type)
        require_legal(workload)
    except Refused:
        return None
    inputs = [te.placeholder(te_compiler.get_shape(each.shape), each.dtype) for each in types]
    try:
        with target:
            chosen = te_compiler.lower_call(call, inputs, target).implementation
    except (AssertionError, RuntimeError):  # how TVM says that it has nothing for an operator that we leave to it
        return None
    return str(workload) if str(chosen.name).endswith(IMPLEMENTATION_SUFFIX) else None
