"""Reading a torch.export program."""

import contextlib
import logging
import pickle
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import tvm
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from tvm import relax

from tcsched._errors import Refused
from tcsched._frontend.main_function import build_main
from tcsched._frontend.relax_module import import_module
from tcsched._frontend.signature import CONVERSION_ERRORS, LOWER_BOUNDS, UPPER_BOUNDS, cause, unsupported
from tcsched._frontend.torch.translator import KEPT_WHOLE, Translator, dtype_name, needed_nodes
from tcsched._graph.exprs import named_constant
from tcsched._tvm.aliases import Dim, Expr, PrimExpr
from tcsched._workloads.records import MAX_EXTENT

# torch.export marks an axis as starting from 2 so as not to specialise on it, and lets it be 1 at run time.
_LEAST_SYMBOLIC_EXTENT = 2


def import_program(program: Path | torch.export.ExportedProgram, shapes: Any) -> tvm.IRModule:
    with _quiet_torch():
        program = _decomposed(read_program(program) if isinstance(program, Path) else program)
    translator = Translator()
    _require_supported(program, translator)

    symbols: dict[str, PrimExpr] = {}
    inputs, weights, placeholders = [], {}, {}
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        example = node.meta.get("val")
        if not isinstance(spec.arg, TensorArgument):
            if not hasattr(spec.arg, "value"):
                raise Refused(f"input {node.name!r} is not a tensor, and only those can be compiled.")
            placeholders[node.name] = spec.arg.value
            continue
        shape = [_extent(translator, size, symbols) for size in example.shape]
        var = placeholders[node.name] = relax.Var(node.name, relax.TensorType(shape, dtype_name(example.dtype)))
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(var)
        else:
            weights[var] = named_constant(_array(program, spec.target), spec.target)

    def emit_body(builder: relax.BlockBuilder) -> list[Expr]:
        translator.block_builder = builder
        results = translator.translate(program.graph_module, placeholders)
        outputs = [
            result
            for result, spec in zip(results, program.graph_signature.output_specs, strict=True)
            if spec.kind == OutputKind.USER_OUTPUT and isinstance(spec.arg, TensorArgument)
        ]
        if not outputs:
            raise Refused("the program returns no tensor.")
        return outputs

    mod = build_main([*inputs, *weights], emit_body)
    mod["main"] = mod["main"].bind_params(weights).with_attrs(_bounds(program, symbols))
    return import_module(mod, shapes)


def read_program(path: Path) -> torch.export.ExportedProgram:
    try:
        # PyTorch judges a path by its suffix, but reads any open file.
        with path.open("rb") as file, _quiet_torch():
            return torch.export.load(file)
    except (*CONVERSION_ERRORS, OSError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise Refused(
            f"{str(path)!r} is not a file from torch.export.save, or is corrupt, or is from a newer PyTorch than "
            f"{torch.__version__}. If it returns a library's own output class, export a wrapper that returns tensors."
        ) from error


@contextlib.contextmanager
def _quiet_torch() -> Iterator[None]:
    """PyTorch logs a traceback for a file that it cannot read, and warns of its own deprecated calls."""
    logger = logging.getLogger("torch.export")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            yield
    finally:
        logger.setLevel(level)


def _decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The program in core operators, with nothing done in place."""
    table = torch.export.default_decompositions()
    for op in KEPT_WHOLE:
        table.pop(op, None)
    try:
        program = program.run_decompositions(table)
    except CONVERSION_ERRORS as error:
        raise Refused(f"PyTorch cannot reduce the program to its core operators: {cause(error)}") from error
    for spec in program.graph_signature.output_specs:
        if spec.kind == OutputKind.BUFFER_MUTATION:
            raise Refused(
                f"the program changes its buffer {spec.target!r}, and a compiled model keeps no state. "
                "If it is in training mode, export model.eval()."
            )
    return program


def _require_supported(program: torch.export.ExportedProgram, translator: Translator) -> None:
    strangers = defaultdict(list)
    for module in program.graph_module.modules():
        for node in needed_nodes(module) if isinstance(module, torch.fx.GraphModule) else ():
            if node.op == "call_function" and not translator.supports(node):
                strangers[str(node.target)].append(node.name)
    if strangers:
        raise unsupported(strangers)


def _extent(translator: Translator, size: int | torch.SymInt, symbols: dict[str, PrimExpr]) -> Dim:
    if isinstance(size, int) or size.node.expr.is_Integer:
        return int(size)
    return translator.symbolic_extent(size.node.expr, symbols)


def _bounds(program: torch.export.ExportedProgram, symbols: dict[str, PrimExpr]) -> dict[str, dict[str, int]]:
    ranges = {str(symbol): ends for symbol, ends in program.range_constraints.items() if str(symbol) in symbols}
    return {
        LOWER_BOUNDS: {name: int(ends.lower) for name, ends in ranges.items() if ends.lower > _LEAST_SYMBOLIC_EXTENT},
        UPPER_BOUNDS: {name: int(ends.upper) for name, ends in ranges.items() if ends.upper <= MAX_EXTENT},
    }


def _array(program: torch.export.ExportedProgram, name: str) -> np.ndarray:
    tensor = program.state_dict[name] if name in program.state_dict else program.constants[name]
    if tensor.is_meta:
        raise Refused(f"weight {name!r} is on the meta device, so it has no values. Export the model with its weights.")
    tensor = tensor.detach().cpu().to_dense()
    return (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )
