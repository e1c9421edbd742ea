"""Writing a model's inputs and outputs into its manifest."""

import platform
import re
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax

from tcsched._frontend.signature import INPUT_NAMES, OUTPUT_NAMES
from tcsched._gpus import Gpu
from tcsched._graph.exprs import dtype_of, shape_of
from tcsched._model import manifest
from tcsched._relax.partition.dynamic import AxisRanges, axis_names
from tcsched._tvm.aliases import Dim, Target
from tcsched._version import VERSION


def describe_model(mod: tvm.IRModule, gpu: Gpu, target: Target) -> manifest.Manifest:
    main, ranges = mod["main"], AxisRanges.of(mod)
    names = mod.attrs.get(INPUT_NAMES) or [param.name for param in main.params]
    shapes = [shape_of(param) for param in main.params]
    axes = {dim.name for shape in shapes for dim in shape or () if isinstance(dim, relax.Var)}
    triple = str(target.host.attrs.get("mtriple", "")) if target.host else ""
    return manifest.Manifest(
        gpu=gpu.name,
        arch=gpu.arch,
        machine=triple.partition("-")[0] or platform.machine(),
        inputs=[
            manifest.TensorInfo(str(name), dtype_of(param), None if shape is None else tuple(map(_plain, shape)))
            for name, param, shape in zip(names, main.params, shapes, strict=False)
        ],
        outputs=_outputs(mod, axes),
        axes={_shown(axis): [ranges.lowest.get(axis), ranges.highest.get(axis)] for axis in sorted(axes)},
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


def _plain(dim: Dim) -> int | str | None:
    return _shown(dim.name) if isinstance(dim, relax.Var) else dim if isinstance(dim, int) else None


def _shown(axis: str) -> str:
    """Without the prefix that importers add."""
    return axis.removeprefix("axis_")
