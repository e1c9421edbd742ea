"""What one of Dynamo's graphs does besides computing its results. A library does none of that."""

import collections
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.torch.call import all_nodes
from tcsched._compiler.frontend.torch.constants import is_random

_SET_GRAD_MODE = "_set_grad_enabled"
# Dynamo closes each context within the graph that opens it, and export traces what the context does.
_CONTEXTS = {
    "_enter_autocast": "_exit_autocast",
    "_enter_inference_mode": "_exit_inference_mode",
    "_vmap_increment_nesting": "_vmap_decrement_nesting",
}
_HARMLESS = """_log_api_usage_once lazy_load_decompositions _assert _check _assert_scalar _sdpa_kernel
    _backend_from_string _cur_sdpa_kernel_backends _record_function_enter_new _record_function_exit"""
_KNOWN = {_SET_GRAD_MODE, *_CONTEXTS, *_CONTEXTS.values(), *_HARMLESS.split()}
_VALUES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def final_grad_mode(graph: fx.Graph) -> bool | None:
    """None if the graph leaves it as it is."""
    modes = [node.args[0] for node in graph.nodes if name_of(node) == _SET_GRAD_MODE]
    return modes[-1] if modes else None


def require_no_other_effects(module: fx.GraphModule) -> None:
    calls = [node for node in all_nodes(module) if node.op.startswith("call_")]
    counts = collections.Counter(map(name_of, calls))
    unclosed = [opens for opens, closes in _CONTEXTS.items() if counts[opens] != counts[closes]]
    unknown = [name_of(node) for node in calls if name_of(node) not in _KNOWN and _is_effect(node)]
    if effects := unclosed + unknown:
        raise _effect_of(effects[0])


def require_no_random_numbers(program: torch.export.ExportedProgram) -> None:
    """Even unused ones advance the generator. An operator that is told whether to train draws none in evaluation."""
    for node in (node for node in all_nodes(program.graph_module) if is_random(node.target)):
        if not {each.name for each in node.target._schema.arguments} & {"train", "training", "dropout_p"}:
            raise _effect_of(name_of(node))


def _effect_of(name: str) -> Refused:
    return Refused(f"it calls {name} for its effect, which a library would not have.")


def name_of(node: fx.Node) -> str:
    if node.op != "call_function":
        return str(node.target) if node.op == "call_method" else ""
    return getattr(node.target, "__name__", "").partition(".")[0]


def _is_effect(node: fx.Node) -> bool:
    """A call on no tensor that gives none, as of `set_autocast_enabled`; or an unused one from outside ATen."""
    operator = getattr(node.target, "default", node.target)
    if isinstance(operator, torch._ops.OperatorBase) and operator.namespace not in ("aten", "prims") and not node.users:
        return True
    examples = pytree.tree_leaves([each.meta.get("example_value") for each in (node, *node.all_input_nodes)])
    return not any(isinstance(each, _VALUES) for each in examples) or any(map(_orders_work, examples))


def _orders_work(example: Any) -> bool:
    return isinstance(example, torch.Stream | torch.Event)
