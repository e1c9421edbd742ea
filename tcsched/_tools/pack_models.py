"""Turning torch.export programs into a pack's models: a library without weights, and what checking it takes."""

import dataclasses
import io
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcsched._base.errors import Refused
from tcsched._base.file_kinds import is_pytorch_program
from tcsched._compiler.compile import compile
from tcsched._compiler.frontend.profiles import shapes_in
from tcsched._compiler.frontend.shapes import parse_shapes
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.model.agreement import TOLERANCES
from tcsched._runtime.model.manifest import Manifest, TensorInfo, read_manifest
from tcsched._runtime.model.usage import typical_sizes
from tcsched._search.pack.models import aten_graph
from tcsched._search.pack.models.records import GRAPH_FILE, LIBRARY_FILE, STORED_FILE, Case, PackedModel, RandomTensor
from tcsched._tools.targets import ModelOptions
from tcsched._tvm.vm import READING_BUILTINS, WRITTEN_IN_PYTHON

_HALF_WIDTH = math.sqrt(3)  # of a uniform distribution whose deviation is 1
_LEAST_DEVIATION = 0.02  # an untrained bias is all zeros, and a check could not see it left out


def compile_models(
    paths: Sequence[Path], gpu: Gpu, log: Path | None, given: ModelOptions
) -> Iterator[tuple[PackedModel, dict[str, bytes]]]:
    """Each with its files. A shape or a profile applies to the models that have its inputs."""
    programs = _read_programs(paths)
    given_shapes, profiles = parse_shapes(given.shapes), given.profiles
    inputs = {name: set(program.graph_signature.user_inputs) for name, program in programs.items()}
    for named in (*({name} for name in given_shapes), *(set(shapes_in(profile)) for profile in profiles)):
        if not any(named <= own for own in inputs.values()):
            raise Refused(f"no --model has these inputs: {', '.join(map(repr, sorted(named)))}.")
    for number, (name, own) in enumerate(inputs.items()):
        options = {
            "shapes": {each: shape for each, shape in given_shapes.items() if each in own},
            "profiles": [profile for profile in profiles if set(shapes_in(profile)) <= own],
            "cast": given.cast,
            "keep": given.keep,
        }
        try:
            yield _compiled(name, f"models/{number}", programs.pop(name), gpu, log=log, **options)
        except Refused as error:
            raise Refused(f"cannot pack the model {name!r}: {error}") from None


def _read_programs(paths: Sequence[Path]) -> dict[str, Any]:
    """By name."""
    for path in paths:
        if not path.is_file() or not is_pytorch_program(path):
            raise Refused(f"{str(path)!r} is not a file from torch.export.save, and a pack checks a model in PyTorch.")
    if len({path.stem for path in paths}) < len(paths):
        raise Refused("two models have one file name, so their results could not be told apart. Rename one.")
    from tcsched._compiler.frontend.torch.program import read_program

    return {path.stem: read_program(path) for path in paths}


def _compiled(name: str, folder: str, program: Any, gpu: Gpu, **options: Any) -> tuple[PackedModel, dict[str, bytes]]:
    with tempfile.TemporaryDirectory(prefix="tcsched-") as scratch:
        compiled = compile(program, gpu, Path(scratch, LIBRARY_FILE), weights=Path(scratch, "w.safetensors"), **options)
        manifest, library = read_manifest(compiled.path), compiled.path.read_bytes()
    dtypes = _dtypes_in(program) | {options["cast"]}
    _require_replayable(manifest, library, dtypes)
    if any(node.op == "get_attr" for node in program.graph.nodes):
        program = program.run_decompositions({})  # this inlines the blocks under `no_grad` and `autocast`
    tensors = {**program.constants, **program.state_dict}
    graph, stored = _described(program, manifest)
    np.savez(stored_file := io.BytesIO(), **{key: tensors[own].detach().cpu().numpy() for key, own in stored.items()})
    assert manifest.body
    model = PackedModel(
        name=name,
        folder=folder,
        checksum=manifest.checksum,
        tensor_core_share=compiled.report["tensor_core_share"],
        tolerance=max(TOLERANCES.get(dtype, 0) for dtype in ("float32", *dtypes)),
        cases=[_case(program, manifest, sizes) for sizes in manifest.profiles or [typical_sizes(manifest)]],
        outputs=[each.name for each in manifest.outputs],
        weights=[_like(tensors[weight.names[0]].detach().cpu().numpy()) for weight in manifest.weights],
        body=manifest.body,
        errors=manifest.errors,
        transforms=list(map(dataclasses.asdict, manifest.transforms)),
    )
    return model, {LIBRARY_FILE: library, GRAPH_FILE: json.dumps(graph).encode(), STORED_FILE: stored_file.getvalue()}


def _dtypes_in(program: Any) -> set[str]:
    """The float dtypes of its values, and int8 if it rounds a float to bytes."""

    def dtype_of(node: Any) -> str:
        return str(getattr(node.meta.get("val"), "dtype", "")).removeprefix("torch.")

    return {
        dtype_of(node).removeprefix("u")
        for node in program.graph.nodes
        if any("float" in dtype_of(each) for each in (node, *node.all_input_nodes))
    }


def _require_replayable(manifest: Manifest, library: bytes, dtypes: set[str]) -> None:
    if manifest.state or manifest.written_inputs:
        raise Refused("it changes a buffer or an input, and a pack times the same call many times.")
    if manifest.reads_conditions or any(name.encode() in library for name in (*READING_BUILTINS, WRITTEN_IN_PYTHON)):
        raise Refused("a shape or a branch depends on a tensor's values, so it cannot be timed as a CUDA graph.")
    if "bfloat16" in dtypes:
        raise Refused("a pack draws its values with NumPy, which has no bfloat16. Export it in float16 or float32.")


def _described(program: Any, manifest: Manifest) -> tuple[dict[str, Any], dict[str, str]]:
    """The graph, and by its key each tensor of the program's that the graph needs as it is."""
    signature = program.graph_signature
    inputs = {each.name: position for position, each in enumerate(manifest.inputs)}
    weights = {name: index for index, weight in enumerate(manifest.weights) for name in weight.names}
    placeholders: dict[str, Any] = {}
    stored: dict[str, str] = {}
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if node.name in inputs:
            placeholders[node.name] = {"input": inputs[node.name]}
        elif hasattr(spec.arg, "value"):
            placeholders[node.name] = spec.arg.value
        elif spec.target in weights:
            placeholders[node.name] = {"weight": weights[spec.target]}
        elif node.users:
            stored[key := f"tensor_{len(stored)}"] = spec.target
            placeholders[node.name] = {"stored": key}
    (results,) = program.graph.output_node().args
    outputs = [
        result
        for spec, result in zip(signature.output_specs, results, strict=True)
        if spec.kind.name == "USER_OUTPUT" and type(spec.arg).__name__ == "TensorArgument"
    ]
    return aten_graph.describe(program.graph, placeholders, outputs), stored


def _like(weight: np.ndarray) -> RandomTensor:
    """Values of the same scale, so that the model's activations stay about as large."""
    dtype, shape = weight.dtype.name, list(weight.shape)
    if weight.dtype.kind != "f":
        return RandomTensor(dtype, shape, int(weight.min(initial=0)), int(weight.max(initial=0)))
    values = weight[np.isfinite(weight)].astype(np.float32)
    if not values.size:
        return RandomTensor(dtype, shape, 0, 0)
    if values.min() >= 0 and (median := float(np.median(values))):  # a scale or a variance, which must stay positive
        return RandomTensor(dtype, shape, 0.7 * median, 1.3 * median)
    mean, deviation = float(values.mean()), float(values.std()) or _LEAST_DEVIATION
    return RandomTensor(dtype, shape, mean - _HALF_WIDTH * deviation, mean + _HALF_WIDTH * deviation)


def _case(program: Any, manifest: Manifest, sizes: dict[str, int]) -> Case:
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    inputs = [_random_input(each, nodes[each.name], sizes) for each in manifest.inputs]
    shapes = ("x".join(map(str, each.shape)) for each in inputs)
    return Case(",".join(f"{each.name}={shape}" for each, shape in zip(manifest.inputs, shapes, strict=True)), inputs)


def _random_input(wanted: TensorInfo, node: Any, sizes: dict[str, int]) -> RandomTensor:
    """An embedding's ids cover its table. Other wide integers are 0 or 1, which any index or mask may be."""
    dtype = str(wanted.dtype)
    shape = [axis if isinstance(axis, int) else sizes[str(axis)] for axis in wanted.shape or ()]
    if "float" in dtype:
        return RandomTensor(dtype, shape, -_HALF_WIDTH, _HALF_WIDTH)
    if dtype in ("int8", "uint8"):
        return RandomTensor(dtype, shape, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    tables = [user.args[0].meta["val"] for user in node.users if str(user.target) == "aten.embedding.default"]
    return RandomTensor(dtype, shape, 0, min((int(table.shape[0]) for table in tables), default=2) - 1)
