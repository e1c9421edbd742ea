"""One of Dynamo's graphs as a torch.export program.

Dynamo passes everything as an argument: tensors, weights, sizes, and Python floats as tensors of one element.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS, cause
from tcsched._compiler.graph.layouts import inverse
from tcsched._tools.dynamo.effects import final_grad_mode, name_of, require_no_other_effects, require_no_random_numbers
from tcsched._tools.dynamo.modules import keep_module_paths
from tcsched._tools.dynamo.results import Results, axis_order, example_of, is_dense


@dataclass(frozen=True)
class Roles:
    """How a library gets each of the graph's tensors, by their positions among its arguments."""

    inputs: list[int]
    weights: list[int]  # the program's last inputs, each with its axes in the order that they have in memory
    frozen: list[int]


class DynamoGraph:
    def __init__(self, module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        self.module, self.results = module, Results(module)
        self.final_grad_mode = final_grad_mode(module.graph)
        # Under some of its settings Dynamo leaves tensors in the graph. Here they follow its arguments.
        self.held = dict(module.named_parameters()) | dict(module.named_buffers())
        nodes = module.graph.find_nodes(op="placeholder")
        self._names = [*(node.name for node in nodes), *(f"held_{name}".replace(".", "_") for name in self.held)]
        fakes = [node.meta.get("example_value", given) for node, given in zip(nodes, example_inputs, strict=True)]
        self._floats = {index for index, node in enumerate(nodes) if _is_wrapped_float(node, fakes[index])}
        fakes += self.held.values()
        tensors = {
            at: each for at, each in enumerate(fakes) if isinstance(each, torch.Tensor) and at not in self._floats
        }
        self._tensors, self._arity = list(tensors), len(nodes)
        self.weights = [index for index in tensors if index >= len(nodes) or _is_weight(example_inputs[index])]
        examples = (*tensors.values(), *map(example_of, module.graph.nodes))
        self.gpu = next((each.device.index for each in examples if getattr(each, "is_cuda", False)), None)

        # Every convolution reaches tensor cores at a fixed image size, and has more templates to choose from there.
        names = {name_of(node) for node in module.graph.nodes if node.op == "call_function"}
        has_conv = any(name.startswith("conv") for name in names)
        self.may_use_cudnn = has_conv or "scaled_dot_product_attention" in names
        symbolic = {
            (index, axis): str(size)
            for index, fake in tensors.items()
            for axis, size in enumerate(fake.shape)
            if isinstance(size, torch.SymInt) and not size.node.expr.is_Integer
        }
        self._symbolic_axes = list(symbolic)
        self._dynamic_axes = [at for at in symbolic if at[0] not in self.weights and not (has_conv and at[1])]
        axis_of = {symbolic[at]: at for at in self._dynamic_axes}
        self._numbers = [index for index in range(len(fakes)) if index not in tensors]
        self._sizes = {index: axis_of[str(fakes[index])] for index in self._numbers if str(fakes[index]) in axis_of}

    @property
    def has_dynamic_axes(self) -> bool:
        return bool(self._dynamic_axes)

    def roles(self, args: Sequence[Any], device: torch.device, freeze: bool) -> Roles:
        """A weight is given by its address if a library can read it there."""

        def is_readable(at: int) -> bool:
            is_plain = type(args[at]) in (torch.Tensor, torch.nn.Parameter) and args[at].layout == torch.strided
            return is_plain and args[at].device == device and is_dense(args[at]) and not args[at].is_neg()

        frozen, weights = (self.weights, []) if freeze else ([], list(filter(is_readable, self.weights)))
        inputs = sorted(set(self._tensors) - {*frozen, *weights})
        if weights and not any(args[at].device == device for at in inputs):  # a call takes its stream from an input
            inputs.append(min(weights, key=lambda at: args[at].numel()))
            weights.remove(inputs[-1])
        return Roles(inputs, weights, frozen)

    def specialised_on(self, args: Sequence[Any], dynamic: bool) -> Hashable:
        """What a library fixes and Dynamo's guards do not."""
        free_axes, free_sizes = (self._dynamic_axes, self._sizes) if dynamic else ((), ())
        axes = (args[at[0]].shape[at[1]] for at in self._symbolic_axes if at not in free_axes)
        numbers = (args[at].item() if at in self._floats else args[at] for at in self._numbers if at not in free_sizes)
        return (*axes, *map(repr, numbers))

    def require_inference(self, args: Sequence[Any]) -> None:
        if self.results.need_gradients:
            raise Refused("its results need gradients, and tcsched computes none. Call it under torch.no_grad().")
        if any(torch.is_autocast_enabled(args[index].device.type) for index in self._tensors):
            raise Refused('it runs under autocast. Convert the module with .half(), or pass the option "cast".')
        require_no_other_effects(self.module)

    def exported(
        self, args: Sequence[Any], roles: Roles, dynamic: bool
    ) -> tuple[torch.export.ExportedProgram, dict[int, Any]]:
        """The program, and by their positions the results that are not tensors."""
        positions, sizes = [*roles.inputs, *roles.weights], self._sizes if dynamic else {}
        orders = {index: order for index in roles.weights if (order := axis_order(args[index]))}
        numbers = {index: args[index].item() for index in self._floats}
        computing = self.results.computing(self.module)
        keep_module_paths(computing)
        constants: dict[int, Any] = {}

        def forward(module: torch.nn.Module, *inputs: torch.Tensor) -> list[torch.Tensor]:
            given = list(args)
            for index, tensor in zip(positions, inputs, strict=True):
                given[index] = tensor.permute(inverse(orders[index])) if index in orders else tensor
            for index in roles.frozen:
                given[index] = module.get_buffer(self._names[index])
            for index, (tensor_index, axis) in sizes.items():
                given[index] = given[tensor_index].shape[axis]
            for index, number in numbers.items():
                given[index] = SimpleNamespace(item=lambda number=number: number)
            held = dict(zip(self.held, given[self._arity :], strict=True))
            results = torch.func.functional_call(computing, held, tuple(given[: self._arity]))
            constants.update((at, each) for at, each in enumerate(results) if not isinstance(each, torch.Tensor))
            return [each for each in results if isinstance(each, torch.Tensor)]

        wrapper = type("Wrapper", (torch.nn.Module,), {"forward": forward})()
        for index in roles.frozen:
            wrapper.register_buffer(self._names[index], args[index].detach())
        free = self._dynamic_axes if dynamic else ()
        axes = tuple({axis: torch.export.Dim.AUTO for at, axis in free if at == index} or None for index in positions)
        inputs = tuple(args[at].detach().permute(orders[at]) if at in orders else args[at].detach() for at in positions)
        try:
            with torch.no_grad():
                program = torch.export.export(wrapper, inputs, dynamic_shapes=(axes,) if free else None, strict=False)
        except CONVERSION_ERRORS as error:
            raise Refused(f"torch.export cannot trace it: {cause(error)}") from error
        if any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in constants.values()):
            raise Refused("it returns a number that is known only as it runs.")
        _require_no_shared_memory(program)
        require_no_random_numbers(program)
        return program, constants


def _require_no_shared_memory(program: torch.export.ExportedProgram) -> None:
    """A compiled model only reads its inputs, and gives each result new memory."""

    def memory_of(nodes: Any) -> list[StorageWeakRef]:
        fakes = (getattr(node, "meta", {}).get("val") for node in torch.utils._pytree.tree_leaves(nodes))
        return [StorageWeakRef(fake.untyped_storage()) for fake in fakes if isinstance(fake, torch.Tensor)]

    given = set(memory_of(program.graph.find_nodes(op="placeholder")))
    for node in program.graph.nodes:
        for at, formal in enumerate(getattr(getattr(node.target, "_schema", None), "arguments", ())):
            actual = node.args[at] if at < len(node.args) else node.kwargs.get(formal.name)
            if formal.alias_info and formal.alias_info.is_write and given.intersection(memory_of(actual)):
                raise Refused(f"{node.target} changes an input or a buffer in place. In training mode? Call .eval().")
    returned = memory_of(program.graph.find_nodes(op="output")[0].args)
    if given.intersection(returned):
        raise Refused("it returns a view of one of its inputs.")


def _is_weight(tensor: Any) -> bool:
    """Dynamo marks a module's buffers as static inputs."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _is_wrapped_float(node: torch.fx.Node, fake: Any) -> bool:
    is_scalar = isinstance(fake, torch.Tensor) and fake.ndim == 0 and fake.dtype == torch.float64
    return is_scalar and all(user.op == "call_method" and user.target == "item" for user in node.users)
