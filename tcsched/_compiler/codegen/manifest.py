"""A manifest's entry for each call, written as the call is emitted, and the passes that list what the library keeps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import relax

from tcsched._base.sizes import Size, Symbolic, parse, stored
from tcsched._compiler.codegen.control_flow import reached_bindings
from tcsched._compiler.codegen.emitted import fallback_launches, key_of
from tcsched._compiler.codegen.interface import manifest_size
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.fallback.report import FallbackLaunch
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_constant, op_name, shape_of, simplified, size_of
from tcsched._compiler.graph.layers import label_of, layers_of, names_by_launch
from tcsched._compiler.graph.loops import NewState, is_loop, row_pitch, typical_steps
from tcsched._compiler.graph.rewrite import expressions_in
from tcsched._compiler.graph.state import SCATTER_ROWS
from tcsched._compiler.graph.subgraphs import subgraph_callee
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._compiler.partition.variants import Variant, condition_of
from tcsched._kernels.toolchain.dependent_launch import has_dependent_launch
from tcsched._runtime.kernel import Kernel
from tcsched._runtime.model.manifest import Call
from tcsched._tvm.aliases import Dim, Expr
from tcsched._workloads.records import Workload


def tensor_core_entry(function: str, extents: Mapping[str, Dim], axes: Mapping[str, str], ranges: AxisRanges) -> Call:
    return Call(function, extents={key: stored(_size(dim, axes, ranges)) for key, dim in extents.items()})


def fallback_entry(
    function: str, call: Expr, launches: Sequence[FallbackLaunch], axes: Mapping[str, str], ranges: AxisRanges
) -> Call:
    """A launch has nominal figures. They grow with the call's tensors, or with its results if it reads parts."""
    tensors, results = tensor_bytes(call), bytes_of(_results(call))
    if SCATTER_ROWS in launches[0].operators:  # it stores no more than it reads, however large its results are
        tensors = results = tensors[: -len(results)]
    first, moved = launches[0], sum(launch.least_bytes for launch in launches)
    reads_whole_tensors = moved >= ranges.nominal(simplified(sum(tensors)))
    largest = max((each for each in tensors if not isinstance(each, int)), key=ranges.nominal, default=1)

    def scaled(figure: int, dim: Dim) -> Size:
        size = _size(dim, axes, ranges)
        return figure if isinstance(size, int) else figure * size // (ranges.nominal(dim) or 1)

    return Call(
        function,
        schedule=first.schedule,
        operators=list(dict.fromkeys(first.operators)),
        launches=len(launches),
        moved_bytes=stored(scaled(moved, sum(tensors if reads_whole_tensors else results))),
        flops=stored(scaled(first.flops, largest)),
    )


def list_calls(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """Those that the module still makes, since a pass may have dropped a call, or merged two."""
    compilation.fallbacks = fallback_launches(mod, compilation)
    variants = {name: list(_entries(own, compilation.kernels)) for name, own in compilation.variants.items()}
    programmatic, ranges = has_dependent_launch(compilation.gpu), AxisRanges.of(mod)

    def launches(binding: relax.Binding) -> bool:
        return key_of(binding.value) in compilation.calls

    for name, manifest in compilation.manifests.items():
        reached = [
            each for each in reached_bindings(mod, mod[name].body, compilation.axes, launches) if launches(each[0])
        ]
        made = [(compilation.calls[key_of(each.binding.value)], each) for each in reached]
        labels = ({*call.labels, label_of(each.binding.var)} for call, each in made)
        layers = names_by_launch(layers_of(mod), ([each for each in own if each is not None] for own in labels))
        calls = [
            replace(call.entry, layers=names, when=stored(when), steps=stored(_size(steps, compilation.axes, ranges)))
            for (call, (_, when, steps)), names in zip(made, layers, strict=True)
        ]
        compilation.manifests[name] = replace(manifest, calls=calls, variants=variants, programmatic=programmatic)
    return mod


def list_memory(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    ranges, weight_bytes = AxisRanges.of(mod), _weight_bytes(mod)

    def nominal_bytes(binding: relax.Binding) -> int:
        return sum(ranges.nominal(simplified(each)) for each in _storage_bytes(mod, binding))

    for name, manifest in compilation.manifests.items():
        storages = [
            stored(size if when == 1 else Symbolic("select", (when, size, 0)))
            for binding, when, _ in reached_bindings(mod, mod[name].body, compilation.axes, nominal_bytes)
            for size in (_size(each, compilation.axes, ranges) for each in _storage_bytes(mod, binding) if when != 0)
        ]
        apart = manifest.weight_bytes or 0
        compilation.manifests[name] = replace(manifest, weight_bytes=weight_bytes + apart, storages=storages)
    return mod


def tensor_bytes(call: Expr) -> list[Dim]:
    """Of each input and each result of a call in destination-passing style."""
    return bytes_of([*getattr(call.args[1], "fields", ()), *_results(call)])


def _size(dim: Dim, axes: Mapping[str, str], ranges: AxisRanges) -> Size:
    return manifest_size(simplified(dim), axes, ranges.nominal)


def _entries(variants: Sequence[Variant], kernels: Mapping[Workload, Kernel]) -> Iterator[dict[str, object]]:
    """A kernel may hold other configs, for extents that its own does not suit. Their entries come first."""
    for variant in variants:
        kernel, serves = kernels[variant.built_as], parse(condition_of(variant.boxes))
        launches = stored(sum(launch.condition for launch in kernel.program.launches))
        others = ((Symbolic("and", (serves, when)), config) for when, config in kernel.program.other_configs)
        for when, config in (*others, (serves, kernel.config)):
            yield {"workload": str(variant.workload), "config": dict(config), "launches": launches, "when": str(when)}


def _results(call: Expr) -> list[Expr]:
    (kind,) = call.ty_args
    return [relax.Var("result", each) for each in getattr(kind, "fields", [kind])]


def bytes_of(tensors: Iterable[Expr]) -> list[Dim]:
    shapes = ((shape_of(each), dtype_of(each)) for each in tensors)
    return [size_of([*shape, tvm.DataType(dtype).itemsize]) for shape, dtype in shapes if shape is not None and dtype]


def _storage_bytes(mod: tvm.IRModule, binding: relax.Binding) -> list[Dim]:
    """Of what memory planning shares between tensors, or of a tensor that it leaves on its own.

    Beyond the tensors of one step, a loop has those that the step before it made, and the other rows of its stacks.
    """
    if is_loop(callee := subgraph_callee(mod, binding.value)):
        state, steps = NewState(callee), typical_steps(callee, binding.value)
        rows = [(dims_of(row), dtype_of(row)) for row in (call.args[1] for call in state.appends)]
        stacks = [(steps * row_pitch(*row) - size_of(row[0])) * tvm.DataType(row[1]).itemsize for row in rows]
        return [*bytes_of(state.carried), *stacks]
    if op_name(binding.value) == "memory.alloc_storage":
        return [binding.value.args[0].values[0]]
    return bytes_of([binding.var]) if op_name(binding.value) == "builtin.alloc_tensor" else []


def _weight_bytes(mod: tvm.IRModule) -> int:
    """The virtual machine keeps equal constants once."""
    constants = filter(is_constant, expressions_in(mod))
    return sum({tvm_ffi.structural_hash(each.value): sum(bytes_of([each])) for each in constants}.values())
