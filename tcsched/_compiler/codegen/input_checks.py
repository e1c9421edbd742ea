"""Host functions by which a library checks its own inputs, for callers who load it with plain TVM.

They refuse what `serve/arguments.py` refuses. The virtual machine has checked each dtype and rank before them.
"""

from collections.abc import Iterator, Mapping

import tvm
from tvm import tirx

from tcsched._base.conditions import parse_condition
from tcsched._base.sizes import Size, names_in, parse, symbol
from tcsched._compiler.graph.attributes import INPUT_NAMES
from tcsched._compiler.graph.exprs import is_tensor
from tcsched._runtime.arguments import ALIGNMENT
from tcsched._runtime.model.manifest import Manifest, TensorInfo
from tcsched._runtime.model.relations import inequality_text, input_with
from tcsched._tvm.aliases import PrimExpr, PrimFunc, Stmt
from tcsched._tvm.sizes import as_tir, truth
from tcsched._tvm.statements import data_of, extent_of, require


def input_checks(mod: tvm.IRModule, manifests: Mapping[str, Manifest]) -> dict[str, PrimFunc]:
    """By the name of each public function. Each takes those of its function's arguments that are tensors."""
    checks = {}
    for name, manifest in manifests.items():
        tensors = [each for each, param in zip(manifest.arguments, mod[name].params, strict=True) if is_tensor(param)]
        # An importer takes an axis to start at 1. Relax itself lets it be empty.
        default_low = int(name == "main" and INPUT_NAMES in mod.attrs)
        params = [tirx.Var(f"input{number}", "handle") for number in range(len(tensors))]
        statements = list(_checks(manifest, list(zip(tensors, params, strict=True)), default_low))
        if statements:
            checks[name] = tirx.PrimFunc(params, tirx.SeqStmt([*statements, tirx.Evaluate(0)]))
    return checks


def _checks(manifest: Manifest, inputs: list[tuple[TensorInfo, PrimExpr]], default_low: int) -> Iterator[Stmt]:
    sizes: dict[str, PrimExpr] = {}
    for wanted, tensor in inputs:
        name = f"the input {wanted.name!r}"
        is_aligned = tirx.reinterpret("uint64", data_of(tensor)) % tirx.const(ALIGNMENT, "uint64") == 0
        yield require(is_aligned, f"{name} must start on a {ALIGNMENT}-byte boundary. Pass a copy of the view.")
        for position, axis in enumerate(wanted.shape or ()):
            size, where = extent_of(tensor, position), f"axis {position} of {name}"
            if isinstance(axis, int):
                yield require(size == axis, f"{where} must have size {axis}: the model takes {wanted.type}.")
            elif axis in sizes:
                yield require(size == sizes[axis], f"{where} must be as long as the other axes named {axis}.")
            elif axis is not None:
                sizes[axis] = tirx.Var("size", "int64")
                yield tirx.Bind(sizes[axis], size)
                low, high = manifest.axes[axis]
                low = default_low if low is None else low
                limits = f"{low} to {high}" if high else f"{low} or more"
                is_within = tirx.all(size >= low, size <= high) if high else size >= low
                yield require(is_within, f"{where}, {axis}, is out of range: the model is compiled for {limits}.")
    yield from _relation_checks(manifest, sizes)


def _relation_checks(manifest: Manifest, sizes: Mapping[str, PrimExpr]) -> list[Stmt]:
    statements: list[Stmt] = []

    def variable_for(value: PrimExpr) -> PrimExpr:
        """A division uses its operands several times, so nested ones would grow exponentially."""
        variable = tirx.Var("value", value.ty.dtype)
        statements.append(tirx.Bind(variable, value))
        return variable

    def can_check(*parts: Size) -> bool:
        """A padded input does not show its own size."""
        return all(name in sizes for part in parts for name in names_in(part))

    for axis, size in manifest.derived_axes.items():
        if not can_check(symbol(axis), parse(size)):
            continue
        message = f"the axis {axis} of the input {input_with(manifest, axis)!r} must have size {size}."
        statements.append(require(sizes[axis] == as_tir(parse(size), sizes), message))
    for size in (each for each in manifest.not_negative if can_check(parse(each))):
        statements.append(require(as_tir(parse(size), sizes) >= 0, f"the model needs {inequality_text(size)}."))
    for condition in (each for each in manifest.conditions if can_check(parse_condition(each))):
        holds = truth(as_tir(parse_condition(condition), sizes, variable_for))
        message = f"the model was traced for sizes where {condition}. Export it again at these sizes."
        statements.append(require(holds, message))
    return statements
