"""A torch.export program as a list of ATen calls in JSON, and a module from that list.

A .pt2 file opens only in the PyTorch that wrote it or a later one, while ATen's operators keep their names.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from tcsched._base.errors import Refused

# What torch.export calls on sizes, beside ATen's operators.
_PYTHON_OPERATORS = ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "neg", "and_", "or_")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_TORCH_FUNCTIONS = ("sym_max", "sym_min", "sym_float", "sym_int", "sym_not", "sym_ite")
_ASSERTIONS = ("aten._assert", "aten.sym_constrain_range")
_NARROW_FLOATS = ("float16", "bfloat16")


def _functions() -> dict[str, Callable[..., Any]]:
    import torch

    return {
        **{name: getattr(operator, name) for name in (*_PYTHON_OPERATORS, *_COMPARISONS)},
        **{name: getattr(torch, name) for name in _TORCH_FUNCTIONS},
    }


def describe(graph: Any, placeholders: Mapping[str, Any], outputs: list[Any]) -> dict[str, Any]:
    """`placeholders` has, by node, `{"input": position}`, `{"weight": index}`, `{"stored": key}` or a constant."""
    import torch

    names = {function: name for name, function in _functions().items()}
    values = dict(placeholders)
    calls: list[dict[str, Any]] = []

    def described(value: Any) -> Any:
        match value:
            case torch.fx.Node():
                return values[value.name]
            case list() | tuple():
                return list(map(described, value))
            case torch.device():
                return {"device": None}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(value).removeprefix("torch.")}
            case None | bool() | int() | float() | str():
                return value
        raise Refused(f"an argument of type {type(value).__name__} cannot be packed.")

    for node in graph.nodes:
        if node.op != "call_function" or str(node.target).startswith(_ASSERTIONS):
            continue
        name = names.get(node.target, str(node.target))
        if node.target not in names and not name.startswith("aten."):
            raise Refused(f"it calls {name}, and a pack can check only ATen's operators.")
        kwargs = {key: described(value) for key, value in node.kwargs.items()}
        values[node.name] = {"result": len(calls)}
        calls.append({"function": name, "args": described(node.args), "kwargs": kwargs})
    return {"calls": calls, "outputs": described(outputs)}


def build(
    description: Mapping[str, Any], inputs: int, tensor_of: Callable[[str, Any], Any], device: str, in_float32: bool
) -> Any:
    """A module from the inputs to a list of outputs. `tensor_of("weight", 3)` gives a tensor that is on `device`."""
    import torch

    root, graph, functions = torch.nn.Module(), torch.fx.Graph(), _functions()
    nodes = {"input": [graph.placeholder(f"input_{index}") for index in range(inputs)], "result": []}
    attributes: dict[tuple[str, Any], Any] = {}

    def built(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(built, value))
        if not isinstance(value, dict):
            return value
        ((kind, key),) = value.items()
        if kind in nodes:
            return nodes[kind][key]
        if kind == "device":
            return torch.device(device)
        if kind == "torch":
            return torch.float32 if in_float32 and key in _NARROW_FLOATS else getattr(torch, key)
        if (kind, key) not in attributes:
            root.register_buffer(name := f"tensor_{len(attributes)}", tensor_of(kind, key))
            attributes[kind, key] = graph.get_attr(name)
        return attributes[kind, key]

    for call in description["calls"]:
        function = functions.get(call["function"]) or _aten_operator(call["function"])
        kwargs = {key: built(value) for key, value in call["kwargs"].items()}
        nodes["result"].append(graph.call_function(function, tuple(built(call["args"])), kwargs))
    graph.output(built(description["outputs"]))
    return torch.fx.GraphModule(root, graph)


def _aten_operator(name: str) -> Any:
    """A `view` that fitted the exporter's strides may not fit this device's. `reshape` copies only where it must."""
    import torch

    _, packet, overload = ("aten.reshape.default" if name == "aten.view.default" else name).split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)
