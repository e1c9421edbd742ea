"""One of Dynamo's graphs as a torch.export program.

Dynamo passes everything as an argument: tensors, weights, sizes, and Python floats as tensors of one element.
"""

from collections.abc import Hashable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tcsched._errors import Refused
from tcsched._frontend.signature import CONVERSION_ERRORS, cause


class DynamoGraph:
    def __init__(self, module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        self.module = module
        nodes = module.graph.find_nodes(op="placeholder")
        self._names = [node.name for node in nodes]
        fakes = [node.meta.get("example_value", given) for node, given in zip(nodes, example_inputs, strict=True)]
        self._floats = {index for index, node in enumerate(nodes) if _is_wrapped_float(node, fakes[index])}
        tensors = {
            at: each for at, each in enumerate(fakes) if isinstance(each, torch.Tensor) and at not in self._floats
        }
        self._tensors = list(tensors)
        self.weights = [index for index in tensors if _is_weight(example_inputs[index])]

        # Every convolution reaches tensor cores at a fixed image size, and has more templates to choose from there.
        has_conv = any(_name_of(node).startswith("conv") for node in module.graph.nodes)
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

        returned = module.graph.find_nodes(op="output")[0].args[0]
        self.results = [_result_form(getattr(node, "meta", {}).get("example_value")) for node in returned]

    @property
    def has_dynamic_axes(self) -> bool:
        return bool(self._dynamic_axes)

    @property
    def input_positions(self) -> list[int]:
        return sorted(set(self._tensors) - set(self.weights))

    def weight_versions(self, args: Sequence[Any]) -> dict[int, Hashable]:
        try:
            return {index: (args[index].data_ptr(), args[index]._version) for index in self.weights}
        except RuntimeError:  # a tensor made in inference mode does not count its changes
            self.make_inputs(self.weights)
            return {}

    def make_inputs(self, positions: Iterable[int]) -> None:
        self.weights = sorted(set(self.weights) - set(positions))

    def specialised_on(self, args: Sequence[Any], dynamic: bool) -> Hashable:
        """What a library fixes and Dynamo's guards do not."""
        free_axes, free_sizes = (self._dynamic_axes, self._sizes) if dynamic else ((), ())
        axes = (args[at[0]].shape[at[1]] for at in self._symbolic_axes if at not in free_axes)
        numbers = (args[at].item() if at in self._floats else args[at] for at in self._numbers if at not in free_sizes)
        return (*axes, *map(repr, numbers))

    def require_inference(self, args: Sequence[Any]) -> None:
        if any(result and result.requires_grad for result in self.results):
            raise Refused("its results need gradients, and tcsched computes none. Call it under torch.no_grad().")
        if any(torch.is_autocast_enabled(args[index].device.type) for index in self._tensors):
            raise Refused('it runs under autocast. Convert the module with .half(), or pass the option "cast".')

    def exported(self, args: Sequence[Any], dynamic: bool) -> tuple[torch.export.ExportedProgram, dict[int, Any]]:
        """The program, whose inputs are those at `input_positions`; and the results that are not tensors."""
        positions, sizes = self.input_positions, self._sizes if dynamic else {}
        constants: dict[int, Any] = {}

        def forward(module: torch.nn.Module, *inputs: torch.Tensor) -> list[torch.Tensor]:
            given = list(args)
            for index, tensor in zip(positions, inputs, strict=True):
                given[index] = tensor
            for index in self.weights:
                given[index] = module.get_buffer(self._names[index])
            for index, (tensor_index, axis) in sizes.items():
                given[index] = given[tensor_index].shape[axis]
            for index, number in numbers.items():
                given[index] = SimpleNamespace(item=lambda number=number: number)
            results = module.graph_module(*given)
            constants.update((at, each) for at, each in enumerate(results) if not isinstance(each, torch.Tensor))
            return [each for each in results if isinstance(each, torch.Tensor)]

        numbers = {index: args[index].item() for index in self._floats}
        wrapper = type("Wrapper", (torch.nn.Module,), {"forward": forward})()
        wrapper.graph_module = self.module
        for index in self.weights:
            wrapper.register_buffer(self._names[index], args[index].detach())
        free = self._dynamic_axes if dynamic else ()
        axes = tuple({axis: torch.export.Dim.AUTO for at, axis in free if at == index} or None for index in positions)
        inputs = tuple(args[index].detach() for index in positions)
        try:
            program = torch.export.export(wrapper, inputs, dynamic_shapes=(axes,) if free else None, strict=False)
        except CONVERSION_ERRORS as error:
            raise Refused(f"torch.export cannot trace it: {cause(error)}") from error
        if any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in constants.values()):
            raise Refused("it returns a number that is known only as it runs.")
        _require_no_shared_memory(program)
        return program, constants

    def as_eager(self, index: int, tensor: Any) -> torch.Tensor:
        """A result on the device and in the axis order that PyTorch would give it: later code may take a view of it."""
        form = self.results[index]
        tensor = torch.as_tensor(tensor, device=form.device if form else None)
        return tensor.permute(form.order).contiguous().permute(form.inverse) if form and form.order else tensor


def _result_form(fake: Any) -> SimpleNamespace | None:
    if not isinstance(fake, torch.Tensor):
        return None
    strides = [each.node.hint if isinstance(each, torch.SymInt) else each for each in fake.stride()]
    order = sorted(range(fake.ndim), key=lambda axis: -strides[axis]) if all(strides) else []
    order = [] if order == sorted(order) else order
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return SimpleNamespace(device=fake.device, requires_grad=fake.requires_grad, order=order, inverse=inverse)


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


def _name_of(node: torch.fx.Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""
