"""The buffers that a program changes, which are a compiled model's state."""

import copy
import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, OutputKind, TensorArgument

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.torch.call import written_nodes
from tcsched._cuda.tensors.layout import share_memory

_STATISTICS = ("running_mean", "running_var")


def weight_named(program: ExportedProgram, name: str) -> torch.Tensor:
    return program.state_dict[name] if name in program.state_dict else program.constants[name]


def with_own_buffers(program: ExportedProgram) -> ExportedProgram:
    """Each tensor that the program changes is one buffer, with memory of its own.

    A tensor that a module reaches through another object, as through transformers' caches, is exported twice: as a
    buffer, and as a constant that shares its memory. PyTorch cannot decompose that.
    """
    specs, written = program.graph_signature.input_specs, written_nodes(program.graph_module)
    nodes = program.graph.find_nodes(op="placeholder")
    tensors = {
        at: weight_named(program, spec.target)
        for at, spec in enumerate(specs)
        if spec.kind != InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument)
    }
    changed = [at for at in tensors if nodes[at] in written]
    if not changed:
        return program
    program, new_specs = copy.copy(program), dict(enumerate(specs))
    program._graph_module = copy.deepcopy(program.graph_module)
    program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)
    nodes = program.graph.find_nodes(op="placeholder")
    for equal in _aliases(changed, tensors, specs, nodes):
        own, *others = equal  # a buffer comes before a constant
        for at in others:
            nodes[at].replace_all_uses_with(nodes[own])
            program.graph.erase_node(nodes[at])
            target = new_specs.pop(at).target
            (program.state_dict if target in program.state_dict else program.constants).pop(target)
        values = program.state_dict if specs[own].target in program.state_dict else program.constants
        values[specs[own].target] = tensors[own].detach().clone()
        if specs[own].kind == InputKind.PARAMETER:
            values[specs[own].target] = torch.nn.Parameter(values[specs[own].target], requires_grad=False)
        elif specs[own].kind == InputKind.CONSTANT_TENSOR:
            new_specs[own] = dataclasses.replace(specs[own], kind=InputKind.BUFFER, persistent=False)
    program._graph_signature = ExportGraphSignature(list(new_specs.values()), program.graph_signature.output_specs)
    program.graph_module.recompile()
    return program


def _aliases(
    changed: Iterable[int], tensors: dict[int, torch.Tensor], specs: Sequence[InputSpec], nodes: Sequence[fx.Node]
) -> list[list[int]]:
    """For each tensor that is changed, the places of the inputs that are that very tensor."""

    def memory(at: int) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
        return tensors[at].data_ptr(), tensors[at].itemsize, tuple(tensors[at].shape), tensors[at].stride()

    by_storage = defaultdict(list)
    for at, tensor in tensors.items():
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.numel():
            by_storage[tensor.untyped_storage().data_ptr()].append(at)
    groups = {}
    for own in changed:
        near = by_storage[tensors[own].untyped_storage().data_ptr()] or [own]
        equal = [at for at in near if (memory(at), tensors[at].dtype) == (memory(own), tensors[own].dtype)]
        for at in near:
            if at not in equal and nodes[at].users and share_memory(memory(own), memory(at)):
                raise Refused(
                    f"the program changes {specs[own].target!r}, which shares a part of its memory with "
                    f"{specs[at].target!r}. Keep one of them, and take the other from it in forward()."
                )
        groups[equal[0]] = equal
    return list(groups.values())


@dataclasses.dataclass(frozen=True)
class Buffer:
    name: str
    initial: torch.Tensor
    placeholders: list[fx.Node]  # several, if they are always equal
    result: int  # the place of its new value among the graph's outputs


def changed_buffers(program: ExportedProgram) -> list[Buffer]:
    """Of a decomposed program. One that cannot affect any output is left out."""
    specs = program.graph_signature
    placeholders = zip(specs.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    nodes = {spec.target: node for spec, node in placeholders}
    buffers = [
        Buffer(spec.target, weight_named(program, spec.target).detach().cpu(), [nodes[spec.target]], at)
        for at, spec in enumerate(specs.output_specs)
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    ]
    for buffer in buffers:
        if buffer.name.endswith(_STATISTICS) and "batch_norm" in str(_results(program)[buffer.result].meta):
            raise Refused(f"the program changes its buffer {buffer.name!r}, as in training. Export model.eval().")
    return _merged(program, _read(program, buffers)) if buffers else []


def _results(program: ExportedProgram) -> Sequence[fx.Node]:
    return program.graph.output_node().args[0]


def _read(program: ExportedProgram, buffers: Sequence[Buffer]) -> list[Buffer]:
    """Those whose old values matter."""
    results = _results(program)
    updates = {buffer.placeholders[0]: results[buffer.result] for buffer in buffers}
    places = {buffer.result for buffer in buffers}
    pending = [node for at, node in enumerate(results) if at not in places and isinstance(node, fx.Node)]
    pending += [node for node in program.graph.nodes if node.op == "call_function" and "assert" in str(node.target)]
    needed = set()
    while pending:
        if (node := pending.pop()) in needed or node.target is torch.ops.aten._assert_tensor_metadata.default:
            continue
        needed.add(node)
        is_copy = node.target is torch.ops.aten.copy.default  # which takes only the shape of its first argument
        pending += [updates[node]] if node in updates else node.all_input_nodes[-1 if is_copy else 0 :]
    return [buffer for buffer in buffers if buffer.placeholders[0] in needed]


def _merged(program: ExportedProgram, buffers: Sequence[Buffer]) -> list[Buffer]:
    """Buffers that start equal and are changed alike stay equal, as the length that each layer of a cache keeps.

    All that start equal are taken for one, and they are parted until those that are left have equal new values.
    """
    classes = _grouped(buffers, [_content(buffer.initial) for buffer in buffers])
    while True:
        numbers = _value_numbers(program.graph, classes)
        keys = [(numbers[each.placeholders[0]], numbers[_results(program)[each.result]]) for each in buffers]
        if len(parted := _grouped(buffers, keys)) == len(classes):
            return [dataclasses.replace(own[0], placeholders=[each.placeholders[0] for each in own]) for own in parted]
        classes = parted


def _content(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.shape, hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy()).digest()


def _grouped(buffers: Sequence[Buffer], keys: Sequence[Hashable]) -> list[list[Buffer]]:
    groups = defaultdict(list)
    for buffer, key in zip(buffers, keys, strict=True):
        groups[key].append(buffer)
    return list(groups.values())


def _value_numbers(graph: fx.Graph, classes: Sequence[Sequence[Buffer]]) -> dict[fx.Node, fx.Node]:
    """For each node, the first that computes the same, if the buffers of each class are equal."""
    numbers = {buffer.placeholders[0]: own[0].placeholders[0] for own in classes for buffer in own}
    first: dict[Hashable, fx.Node] = {}
    for node in graph.nodes:
        if node not in numbers:
            operands = fx.map_arg((node.args, node.kwargs), lambda each: [numbers[each]])
            numbers[node] = first.setdefault((node.op, node.target, repr(operands)), node)
    return numbers
