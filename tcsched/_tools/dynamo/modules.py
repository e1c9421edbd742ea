"""Carrying the paths of the user's modules from one of Dynamo's graphs into its export, where they name the layers."""

import re
from typing import Any

from torch import fx
from torch.fx.traceback import preserve_node_meta

_ROOT = re.compile(r"^(getattr\()*[LG]\['\w+'\]")  # the variable that holds the outermost module


def keep_module_paths(module: fx.GraphModule) -> None:
    """Export would record only that `module` ran each node. Under an interpreter, it copies the node's own record."""
    for node in module.graph.nodes:
        stack = node.meta.get("nn_module_stack", {})
        node.meta = {"nn_module_stack": {key: (_dotted(path), kind) for key, (path, kind) in stack.items()}}
    interpreter = fx.Interpreter(module)
    interpreter.extra_traceback = False

    def forward(*args: Any) -> Any:
        with preserve_node_meta():
            return interpreter.run(*args)

    module.forward = forward


def _dotted(source: str) -> str:
    """Dynamo gives the expression that reaches a module, such as `L['self']._modules['blocks'][3]`."""
    return ".".join(part for part in re.findall(r"[^.\[\]'(), ]+", _ROOT.sub("", source)) if part != "_modules")
