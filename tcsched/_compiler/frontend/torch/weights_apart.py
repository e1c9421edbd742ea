"""Which of a program's tensors a checkpoint gives: those of its `state_dict()`, but for masks, indices and scalars."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import torch
from torch.export.graph_signature import InputKind, InputSpec

from tcsched._compiler.frontend.source_weights import SourceWeights, is_mask, is_symmetric_zero_point, may_be_learned
from tcsched._compiler.frontend.torch.call import operator_named
from tcsched._compiler.frontend.torch.constants import as_array, is_supported
from tcsched._tvm.aliases import Expr


def set_weights_apart(program: torch.export.ExportedProgram, source: SourceWeights) -> dict[str, Expr]:
    """The stored weights that take the place of parameters and buffers, by name."""
    specs, placeholders = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    read = {spec.target for spec, node in zip(specs, placeholders, strict=True) if node.users}
    fixed = {spec.target for spec in program.graph_signature.output_specs}  # the program changes these
    fixed |= {spec.target for spec, node in zip(specs, placeholders, strict=True) if _has_its_scale_in_the_graph(node)}
    tied: dict[Hashable, list[InputSpec]] = defaultdict(list)
    for spec in specs:
        if spec.kind == InputKind.PARAMETER or (spec.kind == InputKind.BUFFER and spec.persistent):
            tied[_place_of(program.state_dict[spec.target])].append(spec)
    stored: dict[str, Expr] = {}
    for group in tied.values():
        names = [str(spec.target) for spec in group]
        tensor = program.state_dict[names[0]]
        if read.isdisjoint(names) or not is_supported(tensor.dtype):
            continue
        array = as_array(tensor.detach().cpu().to_dense().resolve_neg())
        if fixed.isdisjoint(names) and _is_learned(array, group[0].kind == InputKind.PARAMETER):
            stored |= dict.fromkeys(names, source.store(names, array))
        else:
            source.fix(names, array)
    return stored


def _has_its_scale_in_the_graph(weight: torch.fx.Node) -> bool:
    """A checkpoint does not give that scale, and another model's integers would mean nothing with it."""
    return any(user.target is operator_named("quantized_decomposed::dequantize_per_tensor") for user in weight.users)


def _place_of(tensor: torch.Tensor) -> Hashable:
    if tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_learned(array: np.ndarray, is_parameter: bool) -> bool:
    if array.dtype == np.int32:  # a matrix of them holds packed weights
        return array.ndim > 1 and bool(array.size)
    if not may_be_learned(array):
        return False
    return is_parameter or not (array.ndim == 0 or is_mask(array) or is_symmetric_zero_point(array))
