"""Writing a model's inputs and outputs into its manifest."""

import platform
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax

from tcsched._base.sizes import Size, Stored, linear_size, parse, renamed, symbol
from tcsched._base.version import VERSION
from tcsched._compiler.graph.attributes import (
    CONDITIONS,
    DERIVED_AXES,
    INPUT_NAMES,
    NOT_NEGATIVE,
    OUTPUT_NAMES,
    shown_axis,
)
from tcsched._compiler.graph.exprs import axis_names, dtype_of, is_tensor, linear_terms, shape_of, simplified
from tcsched._compiler.graph.rewrite import public_functions
from tcsched._compiler.graph.state import INITIAL_STATE, Changes
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.model import manifest
from tcsched._tvm.aliases import Dim, Target
from tcsched._tvm.sizes import from_tir


def describe_functions(mod: tvm.IRModule, gpu: Gpu, target: Target) -> dict[str, manifest.Manifest]:
    """A manifest for each public function. What an importer has noted in the module is about `main`."""
    return {
        name: describe_model(mod if name == "main" else tvm.IRModule({"main": function}), gpu, target)
        for name, function in public_functions(mod).items()
    }


def describe_model(mod: tvm.IRModule, gpu: Gpu, target: Target) -> manifest.Manifest:
    main = mod["main"]
    # Callers give the inputs as they were before any was padded.
    given = relax.Function(Changes.of(mod).unpadded_params() or main.params, main.body, main.ret_ty, attrs=main.attrs)
    ranges, axes = AxisRanges.of_function(given), input_axes(given)
    params, derived_axes = _inputs(mod, given.params)
    inputs = params[: len(mod.attrs.get(INPUT_NAMES, params))]
    bounds = {axes[axis]: [ranges.lowest.get(axis), ranges.highest.get(axis)] for axis in sorted(axes)}
    triple = str(target.host.attrs.get("mtriple", "")) if target.host else ""
    return manifest.Manifest(
        gpu=gpu.name,
        arch=gpu.arch,
        machine=triple.partition("-")[0] or platform.machine(),
        inputs=inputs,
        outputs=_outputs(mod, axes),
        axes=bounds | {axis: [None, None] for axis in derived_axes},
        derived_axes=derived_axes,
        not_negative=list(map(_with_shown_names, mod.attrs.get(NOT_NEGATIVE, []))),
        conditions=list(map(_with_shown_names, mod.attrs.get(CONDITIONS, []))),
        **_changes(mod, inputs, params[len(inputs) :]),
        versions={"tcsched": VERSION, "tvm": tvm.__version__},
    )


def _changes(
    mod: tvm.IRModule, inputs: Sequence[manifest.TensorInfo], state: Sequence[manifest.TensorInfo]
) -> dict[str, Any]:
    """The manifest's fields for what a call changes."""
    changes, (params, _) = Changes.of(mod), _inputs(mod, mod["main"].params)
    initial = {name: place for place, name in enumerate(mod.attrs.get(INITIAL_STATE, {}))}
    lengths = {each.name: each.shape[0] for each in state if each.shape}

    def state_info(tensor: Any) -> manifest.StateInfo:
        name = tensor.name
        grows_along, size_of = changes.growing_axes.get(name), changes.padded_axes.get(name)
        return manifest.StateInfo(name, tensor.dtype, tensor.shape, initial.get(name), grows_along, size_of)

    return {
        "state": list(map(state_info, params[len(inputs) :])),
        "written_inputs": [inputs[at].name for at in changes.updated if at < len(inputs)],
        "growth": {lengths[name]: (_with_shown_names(size), most) for name, (size, most) in changes.growth.items()},
        "padded_inputs": {own.name: own.shape for own, each in zip(params, inputs, strict=False) if own != each},
    }


def input_axes(*functions: relax.Function) -> dict[str, str]:
    """The manifest's name for each dynamic axis of the functions' inputs."""
    dims = (dim for function in functions for param in function.params for dim in _dims(param) or ())
    return {dim.name: shown_axis(dim.name) for dim in dims if isinstance(dim, relax.Var)}


def _dims(param: relax.Var) -> Sequence[Dim] | None:
    """A tensor's shape, or the values of a parameter that is itself a shape, as `relax.frontend.nn` passes an int."""
    if isinstance(param.ty, relax.ShapeType):
        return None if param.ty.values is None else tuple(map(simplified, param.ty.values))
    return shape_of(param)


def manifest_size(dim: Dim, axes: Mapping[str, str], estimate: Callable[[Dim], int]) -> Size:
    """`axes` is from `input_axes`. A part that is not integer arithmetic on them counts as its estimate."""

    def leaf(part: Dim) -> Size:
        return symbol(axes[part.name]) if isinstance(part, relax.Var) and part.name in axes else estimate(part)

    return from_tir(dim, leaf)


def with_manifest(mod: tvm.IRModule, described: manifest.Manifest) -> tvm.IRModule:
    builder = relax.BlockBuilder(mod)
    with builder.function(manifest.FUNCTION, []):
        builder.emit_func_output(tvm.ir.StringImm(described.encoded()))
    if initial := mod.attrs.get(INITIAL_STATE):
        with builder.function(manifest.INITIAL_STATE, []):
            builder.emit_func_output(relax.Tuple(list(initial.values())))
    return builder.get()


def _inputs(mod: tvm.IRModule, params: Sequence[relax.Var]) -> tuple[list[manifest.TensorInfo], dict[str, Stored]]:
    """The inputs and the state, and the size of each of their axes that follows from others, such as `past + 1`."""
    names_by_size = {str(size): shown_axis(str(name)) for name, size in mod.attrs.get(DERIVED_AXES, {}).items()}
    derived_axes: dict[str, Stored] = {}
    inputs = []
    axes = {dim.name for param in params for dim in shape_of(param) or () if isinstance(dim, relax.Var)}

    def axis_of(dim: Dim, of_tensor: bool) -> int | str | None:
        if isinstance(dim, int | relax.Var):
            return dim if isinstance(dim, int) else shown_axis(dim.name)
        if not of_tensor or (terms := linear_terms(dim)) is None or not axis_names(dim).issubset(axes):
            return None
        size = str(linear_size(terms))
        name = names_by_size.get(size) or _with_shown_names(size)  # an axis with no name is called by its size
        derived_axes[name] = _with_shown_names(size)
        return name

    names, state = list(mod.attrs.get(INPUT_NAMES, ())), Changes.of(mod).state
    names += [state.get(param.name, param.name) for param in params[len(names) :]]
    for name, param in zip(names, params, strict=False):
        dims = _dims(param)
        shape = None if dims is None else tuple(axis_of(dim, is_tensor(param)) for dim in dims)
        inputs.append(manifest.TensorInfo(str(name), dtype_of(param) or None, shape))
    return inputs, derived_axes


def _outputs(mod: tvm.IRModule, axes: Collection[str]) -> list[manifest.TensorInfo]:
    types = list(_leaves(mod["main"].ret_ty))
    # A function's type drops the whole shape of a result if one of its extents depends on data.
    if len(own := list(_leaves(mod["main"].body.body.ty))) == len(types):
        types = [
            inner if getattr(outer, "shape", ()) is None else outer for outer, inner in zip(types, own, strict=True)
        ]
    del types[len(types) - len(Changes.of(mod).updated) :]
    names = list(map(str, mod.attrs.get(OUTPUT_NAMES, [])))
    if len(names) != len(types):
        names = [f"output_{index}" for index in range(len(types))]
    return [_output(name, kind, axes) for name, kind in zip(names, types, strict=True)]


def _leaves(kind: Any) -> Iterator[Any]:
    if isinstance(kind, relax.TupleType):
        for field in kind.fields:
            yield from _leaves(field)
    else:
        yield kind


def _output(name: str, kind: Any, axes: Collection[str]) -> manifest.TensorInfo:
    if not isinstance(kind, relax.TensorType):
        return manifest.TensorInfo(name, None, None)
    result = relax.Var(name, kind)
    if (shape := shape_of(result)) is None:
        return manifest.TensorInfo(name, dtype_of(result), None if kind.ndim < 0 else (None,) * kind.ndim)
    return manifest.TensorInfo(name, dtype_of(result), tuple(_expression(dim, axes) for dim in shape))


def _expression(dim: Dim, axes: Collection[str]) -> int | str | None:
    """An output's extent in terms of the inputs' axes. None if it depends on their values."""
    if isinstance(dim, int) or not axis_names(dim).issubset(axes):
        return dim if isinstance(dim, int) else None
    return re.sub(r"T\.int64\((-?\d+)\)|\bT\.|\baxis_", lambda match: match[1] or "", str(dim))


def _with_shown_names(size: str) -> str:
    return str(renamed(parse(size), shown_axis))
