"""A torch.export program's layers in PyTorch. They are the nodes of the decomposed program, as the importer has it."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from tcsched._compiler.check.references import Source, failing_as_reference
from tcsched._compiler.check.runs import Calls
from tcsched._compiler.check.traces.base import Traced
from tcsched._compiler.frontend.torch.call import all_nodes
from tcsched._compiler.frontend.torch.failures import layer_name
from tcsched._compiler.frontend.torch.program import decomposed_program
from tcsched._compiler.frontend.torch.state import weight_named

_CHANGES_STATE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


class TorchTrace:
    def __init__(self, source: Source, calls: Calls) -> None:
        model = Path(source.model) if isinstance(source.model, str | os.PathLike) else source.model
        self._program, self._calls = decomposed_program(model), calls
        self.multiplying = {layer_name(node) for node in all_nodes(self._program.graph_module) if _operands(node)}

    def run(self, layers: Collection[str], rounded: Collection[str] = ()) -> Iterator[Traced]:
        module = self._program.graph_module
        return self._run(_Interpreter(module, set(layers), set(rounded)) for _ in self._calls.inputs)

    def run_given(self, results: Sequence[Mapping[str, np.ndarray]]) -> Iterator[Traced]:
        return self._run(_Interpreter(self._program.graph_module, set(given), set(), given) for given in results)

    def _run(self, interpreters: Iterable["_Interpreter"]) -> Iterator[Traced]:
        program, state = self._program, dict[str, torch.Tensor]()
        specs, placeholders = program.graph_signature, program.graph.find_nodes(op="placeholder")

        def argument(spec: Any, node: fx.Node, arrays: Iterator[np.ndarray]) -> Any:
            if not isinstance(spec.arg, TensorArgument):
                return getattr(spec.arg, "value", None)
            if spec.kind == InputKind.USER_INPUT:
                return torch.tensor(next(arrays), device=node.meta["val"].device)
            return state[spec.target] if spec.target in state else weight_named(program, spec.target)

        for inputs, interpreter in zip(self._calls.inputs, interpreters, strict=True):
            arrays = iter(inputs.values())
            with failing_as_reference("torch"), torch.no_grad():
                args = [
                    argument(spec, node, arrays) for spec, node in zip(specs.input_specs, placeholders, strict=True)
                ]
                results = list(zip(specs.output_specs, interpreter.run(*args), strict=True))
            state |= {spec.target: value for spec, value in results if spec.kind in _CHANGES_STATE}
            outputs = [value for spec, value in results if spec.kind not in _CHANGES_STATE]
            yield Traced(_arrays(outputs), interpreter.results)


class _Interpreter(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, layers: set[str], rounded: set[str], given: Mapping[str, np.ndarray] | None = None
    ) -> None:
        super().__init__(module)
        self.results: dict[str, list[np.ndarray]] = {}
        self._layers, self._rounded, self._given = layers, rounded, given or {}

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if isinstance(value, fx.GraphModule):  # a branch, or a loop's body
            return lambda *args: _Interpreter(value, set(), self._rounded).run(*args)
        if node.op == "call_function" and (name := layer_name(node)) in self._layers:
            self.results[name] = _arrays(value)
            if name in self._given:
                return torch.empty_like(value).copy_(torch.tensor(self._given[name]))  # which later views must fit
        return value

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = super().fetch_args_kwargs_from_env(node)
        places = _operands(node) if layer_name(node) in self._rounded else ()
        return tuple(arg.half().to(arg.dtype) if at in places else arg for at, arg in enumerate(args)), kwargs


def _operands(node: fx.Node) -> tuple[int, ...]:
    """The places of the arguments that it multiplies."""
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    if "scaled_dot_product" in name:
        return 0, 1, 2
    if name in ("addmm", "baddbmm", "addmv"):
        return 1, 2
    return (0, 1) if name in ("matmul", "mm", "bmm", "linear", "convolution") else ()


def _arrays(value: Any) -> list[np.ndarray]:
    tensors = (each.detach().cpu() for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor))
    return [(each.float() if each.dtype == torch.bfloat16 else each).numpy() for each in tensors]
