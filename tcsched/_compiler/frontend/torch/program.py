"""Reading a torch.export program."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import tvm
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.main_function import build_main
from tcsched._compiler.frontend.ops.tensors import with_shape
from tcsched._compiler.frontend.relations import Learned
from tcsched._compiler.frontend.signature import Signature, default_output_names, refusing
from tcsched._compiler.frontend.source_weights import SourceWeights
from tcsched._compiler.frontend.torch.archive import read_archive
from tcsched._compiler.frontend.torch.call import dtype_name
from tcsched._compiler.frontend.torch.constants import as_array, require_dtype
from tcsched._compiler.frontend.torch.cuda_operators import with_replacements, without_cuda_operators
from tcsched._compiler.frontend.torch.decompositions import decomposition_table
from tcsched._compiler.frontend.torch.failures import refusal
from tcsched._compiler.frontend.torch.guards import conditions_of
from tcsched._compiler.frontend.torch.inputs import RelatingBuilder, declare_inputs
from tcsched._compiler.frontend.torch.recurrent import stand_in
from tcsched._compiler.frontend.torch.state import Buffer, changed_buffers, weight_named, with_own_buffers
from tcsched._compiler.frontend.torch.translator import Translator
from tcsched._compiler.frontend.torch.weights_apart import set_weights_apart
from tcsched._compiler.frontend.values import emit
from tcsched._tvm.aliases import Expr


def import_program(
    source: Path | torch.export.ExportedProgram,
    shapes: Any,
    *,
    may_write_inputs: bool = True,
    apart: SourceWeights | None = None,
) -> tvm.IRModule:
    with _quiet_torch():
        program = read_program(source) if isinstance(source, Path) else source
        _require_values(program)
        decomposed = _decomposed(program)
    kinds = {spec.kind.name for spec in decomposed.graph_signature.output_specs}
    if not may_write_inputs and any(kind.endswith("_MUTATION") for kind in kinds):
        raise Refused("it changes an input or a buffer in place. In training mode? Call .eval().")
    stored = {} if apart is None else set_weights_apart(decomposed, apart)
    signature, buffers = Signature(), changed_buffers(decomposed)
    for buffer in buffers:
        _declare_state(signature, buffer)
    while True:
        with contextlib.suppress(Learned):
            return _imported(program, decomposed, signature, shapes, stored, buffers)


def _declare_state(signature: Signature, buffer: Buffer) -> None:
    with refusing(f"cannot import the buffer {buffer.name!r}", (ValueError,)):
        require_dtype(buffer.initial.dtype)
    signature.add_state(buffer.name, buffer.initial.shape, dtype_name(buffer.initial.dtype))
    if buffer.initial.reshape(-1).view(torch.uint8).any():
        signature.initial_state[buffer.name] = as_array(buffer.initial)


def _imported(
    original: torch.export.ExportedProgram,
    exported: torch.export.ExportedProgram,
    signature: Signature,
    shapes: Any,
    stored: dict[str, Expr],
    buffers: Sequence[Buffer],
) -> tvm.IRModule:
    specs = exported.graph_signature
    placeholders = list(zip(specs.input_specs, exported.graph.find_nodes(op="placeholder"), strict=True))
    examples = {
        node.name: _example(node)
        for spec, node in placeholders
        if spec.kind == InputKind.USER_INPUT and not hasattr(spec.arg, "value")
    }
    extents = declare_inputs(signature, examples, exported.range_constraints, shapes)
    signature.relations.conditions += conditions_of((original, exported), examples, signature, extents)
    returned = [
        index
        for index, spec in enumerate(specs.output_specs)
        if spec.kind == OutputKind.USER_OUTPUT and isinstance(spec.arg, TensorArgument)
    ]
    updates = {
        index: signature.inputs[spec.target]
        for index, spec in enumerate(specs.output_specs)
        if spec.kind == OutputKind.USER_INPUT_MUTATION
    }
    if not returned and not updates:
        raise Refused("the program returns no tensor.")
    updates |= {buffer.result: signature.state[buffer.name] for buffer in buffers}
    state = {node: signature.state[buffer.name] for buffer in buffers for node in buffer.placeholders}
    signature.updated = list(updates.values())

    @signature.relations.learning_all()
    def emit_body() -> list[Expr]:
        translator, values = Translator(extents), []
        for spec, node in placeholders:
            if node.name in examples:
                values.append(with_shape(signature.inputs[node.name], extents.shape(examples[node.name])))
            elif node in state:
                values.append(state[node])
            elif isinstance(spec.arg, TensorArgument):
                translator.add_weight(weight := _weight(exported, spec.target), spec.target)
                values.append(emit(stored.get(spec.target, weight)))
            else:
                values.append(getattr(spec.arg, "value", None))
        results = translator.translate(exported.graph_module, values, [*returned, *updates])
        if translator.failures:
            raise refusal(translator.failures)
        with refusing("cannot import the program's outputs", (ValueError,)):
            results = translator.as_relax(results)
            return signature.results(results[: len(returned)], results[len(returned) :])

    mod = build_main(signature.params, emit_body, RelatingBuilder(signature.relations, signature.updated))
    return signature.record(mod, default_output_names(len(returned)))


def decomposed_program(source: Path | torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The program whose nodes are the imported model's layers."""
    with _quiet_torch():
        return _decomposed(read_program(source) if isinstance(source, Path) else source)


def read_program(path: Path) -> torch.export.ExportedProgram:
    with _quiet_torch():
        return read_archive(path)


@contextlib.contextmanager
def _quiet_torch() -> Iterator[None]:
    """PyTorch logs and warns of its own deprecated calls."""
    logger = logging.getLogger("torch.export")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)


def _require_values(program: torch.export.ExportedProgram) -> None:
    for name, weight in (program.state_dict | program.constants).items():
        if getattr(weight, "is_meta", False):
            raise Refused(f"weight {name!r} is a meta or fake tensor, so it has no values. Export it with its weights.")


def _decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    _forget_ranges_of_expressions(program)
    with refusing("PyTorch cannot reduce the program to its core operators"), _as_it_was_traced(program):
        program = with_replacements(with_own_buffers(program), stand_in)
        return without_cuda_operators(program).run_decompositions(decomposition_table())


def _as_it_was_traced(program: torch.export.ExportedProgram) -> contextlib.AbstractContextManager:
    """Only under `backed_size_oblivious` is `x[:2]` min(2, n) long. A file does not say that it was set."""
    shapes = (getattr(node.meta.get("val"), "shape", ()) for node in program.graph.nodes)
    sizes = {size.node.expr for shape in shapes for size in shape if isinstance(size, torch.SymInt)}
    is_oblivious = any(
        type(size).__name__ == "Min" and 2 in size.args and not has_free_unbacked_symbols(size) for size in sizes
    )
    return shapes_config.patch(backed_size_oblivious=True) if is_oblivious else contextlib.nullcontext()


def _forget_ranges_of_expressions(program: torch.export.ExportedProgram) -> None:
    """PyTorch's loader notes the range of `past + 1` as if that were a symbol, and its decomposition fails on that."""
    examples = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    for size in (size for example in examples for size in getattr(example, "shape", ())):
        if isinstance(size, torch.SymInt) and not size.node.expr.is_Symbol:
            size.node.shape_env.var_to_range.pop(size.node.expr, None)


def _example(placeholder: torch.fx.Node) -> torch.Tensor:
    example = placeholder.meta.get("val")
    if not isinstance(example, torch.Tensor):
        raise Refused(f"input {placeholder.name!r} is not a tensor, and only those can be compiled.")
    with refusing(f"cannot import the input {placeholder.name!r}", (ValueError,)):
        require_dtype(example.dtype)
    return example


def _weight(program: torch.export.ExportedProgram, name: str) -> torch.Tensor:
    return weight_named(program, name).detach().cpu().to_dense()
