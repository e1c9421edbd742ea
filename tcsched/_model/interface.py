"""Writing a model's inputs and outputs into its manifest."""

import platform
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tvm
from tvm import relax

from tcsched._frontend.signature import CONDITIONS, DERIVED_AXES, INPUT_NAMES, NOT_NEGATIVE, OUTPUT_NAMES
from tcsched._gpus import Gpu
from tcsched._graph.exprs import dtype_of, linear_terms, shape_of
from tcsched._model import manifest
from tcsched._model.relations import terms_text
from tcsched._relax.partition.dynamic import AxisRanges, axis_names
from tcsched._tvm.aliases import Dim, Target
from tcsched._version import VERSION


def describe_model(mod: tvm.IRModule, gpu: Gpu, target: Target) -> manifest.Manifest:
    main, ranges = mod["main"], AxisRanges.of(mod)
    names = mod.attrs.get(INPUT_NAMES) or [param.name for param in main.params]
    shapes = [shape_of(param) for param in main.params]
    axes = {dim.name for shape in shapes for dim in shape or () if isinstance(dim, relax.Var)}
    triple = str(target.host.attrs.get("mtriple", "")) if target.host else ""
    labels = {terms_text(_shown_terms(terms)): _shown(name) for name, terms in mod.attrs.get(DERIVED_AXES, {}).items()}
    derived: dict[str, dict[str, int]] = {}

    def plain(dim: Dim) -> int | str | None:
        if isinstance(dim, int | relax.Var):
            return dim if isinstance(dim, int) else _shown(dim.name)
        if (terms := linear_terms(dim)) is None or not axis_names(dim) <= axes:
            return None
        text = terms_text(_shown_terms(terms))
        derived[labels.get(text, text)] = _shown_terms(terms)
        return labels.get(text, text)

    inputs = [
        manifest.TensorInfo(str(name), dtype_of(param), None if shape is None else tuple(map(plain, shape)))
        for name, param, shape in zip(names, main.params, shapes, strict=False)
    ]
    bounds = {_shown(axis): [ranges.lowest.get(axis), ranges.highest.get(axis)] for axis in sorted(axes)}
    return manifest.Manifest(
        gpu=gpu.name,
        arch=gpu.arch,
        machine=triple.partition("-")[0] or platform.machine(),
        inputs=inputs,
        outputs=_outputs(mod, axes),
        axes=bounds | {axis: [None, None] for axis in derived},
        derived_axes=derived,
        not_negative=list(map(_shown_terms, mod.attrs.get(NOT_NEGATIVE, []))),
        conditions=list(map(str, mod.attrs.get(CONDITIONS, []))),
        versions={"tcsched": VERSION, "tvm": tvm.__version__},
    )


def _outputs(mod: tvm.IRModule, axes: set[str]) -> list[manifest.TensorInfo]:
    types = list(_leaves(mod["main"].ret_ty))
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


def _output(name: str, kind: Any, axes: set[str]) -> manifest.TensorInfo:
    if not isinstance(kind, relax.TensorType):
        return manifest.TensorInfo(name, None, None)
    result = relax.Var(name, kind)
    if (shape := shape_of(result)) is None:
        return manifest.TensorInfo(name, dtype_of(result), None if kind.ndim < 0 else (None,) * kind.ndim)
    return manifest.TensorInfo(name, dtype_of(result), tuple(_expression(dim, axes) for dim in shape))


def _expression(dim: Dim, axes: set[str]) -> int | str | None:
    """An output's extent in terms of the inputs' axes. None if it depends on their values."""
    if isinstance(dim, int) or not axis_names(dim) <= axes:
        return dim if isinstance(dim, int) else None
    return re.sub(r"T\.int64\((-?\d+)\)|\bT\.|\baxis_", lambda match: match[1] or "", str(dim))


def input_axes(mod: tvm.IRModule) -> dict[str, str]:
    """The manifest's name for each of the module's dynamic input axes."""
    dims = (dim for param in mod["main"].params for dim in shape_of(param) or ())
    return {dim.name: _shown(dim.name) for dim in dims if isinstance(dim, relax.Var)}


def with_manifest(mod: tvm.IRModule, described: manifest.Manifest) -> tvm.IRModule:
    builder = relax.BlockBuilder(mod)
    with builder.function(manifest.FUNCTION, []):
        builder.emit_func_output(tvm.ir.StringImm(described.encoded()))
    return builder.get()


def _shown_terms(terms: Mapping[str, int]) -> dict[str, int]:
    return {_shown(str(name)): int(factor) for name, factor in sorted(terms.items())}


def _shown(axis: str) -> str:
    """Without the prefix that importers add."""
    return axis.removeprefix("axis_")
