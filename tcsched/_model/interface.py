"""Writing a model's inputs and outputs into its manifest."""

import platform

import tvm
from tvm import relax

from tcsched._frontend.signature import INPUT_NAMES, OUTPUT_NAMES
from tcsched._gpus import Gpu
from tcsched._graph.exprs import dtype_of, shape_of
from tcsched._model import manifest
from tcsched._relax.partition.dynamic import AxisRanges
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
            manifest.Input(str(name), dtype_of(param), None if shape is None else list(map(_plain, shape)))
            for name, param, shape in zip(names, main.params, shapes, strict=False)
        ],
        outputs=list(map(str, mod.attrs.get(OUTPUT_NAMES, []))),
        axes={_shown(axis): [ranges.lowest.get(axis), ranges.highest.get(axis)] for axis in sorted(axes)},
        versions={"tcsched": VERSION, "tvm": tvm.__version__},
    )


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
