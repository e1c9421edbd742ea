"""Where each layer's result is in an imported module, and how to make those results the module's outputs.

A layer goes by its label: its place in the module's table of layers.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.check.rankings import rankings_in
from tcsched._compiler.graph.attention import ATTENTION
from tcsched._compiler.graph.attributes import INPUT_NAMES, OUTPUT_NAMES
from tcsched._compiler.graph.exprs import GEMMS, dtype_of, is_float, is_known_dtype, op_name, shape_of, with_axes
from tcsched._compiler.graph.layers import label_of, layers_of
from tcsched._compiler.graph.rewrite import Graph, tidy, variables_in
from tcsched._compiler.graph.state import Changes
from tcsched._compiler.graph.subgraphs import bindings_in, bodies_of, nested_bindings
from tcsched._compiler.graph.views import VIEWS
from tcsched._compiler.transform.cast import NARROWED_LAYERS
from tcsched._compiler.transform.cast_exemptions import multiplied_operands
from tcsched._compiler.transform.cast_keep import labels_by_variable
from tcsched._runtime.model.manifest import Manifest
from tcsched._tvm.aliases import Expr

_MOST_ELEMENTS = 2**28  # of the results that one run gives


class LayerMap:
    """It holds variables but no weights, so it may outlive the module."""

    def __init__(self, mod: tvm.IRModule) -> None:
        main, layers = mod["main"], layers_of(mod)
        self.names, self.sources = [layer.name for layer in layers], [layer.sources for layer in layers]
        self.inputs = dict(zip(map(str, mod.attrs[INPUT_NAMES]), main.params, strict=False))
        # The layers of each operator that --cast narrowed. An attention has several.
        self.narrowed: list[list[int]] = json.loads(str(mod.attrs.get(NARROWED_LAYERS, "[]")))
        # For each layer inside a branch or a loop, the layer of `main` that runs it.
        self.enclosing = {
            inner: outer
            for binding in bindings_in(main.body)
            for body in bodies_of(mod, binding.value)
            for nested in nested_bindings(mod, body)
            if (outer := label_of(binding.var)) is not None and (inner := label_of(nested.var)) not in (None, outer)
        }
        graph = _graph_of(main)
        labels = labels_by_variable(graph)
        self.present = {label for own in labels.values() for label in own} | set(self.enclosing)
        results = _results(graph, main.params)
        # The variable in which the library holds each layer's result, where there is one.
        self.results = {label: _as_stored(graph, var) for label, var in results.items()}
        # The layers that round floats to 8 bits.
        self.quantizing = [label for label, var in results.items() if _is_quantized(graph, var)]
        self.rankings = rankings_in(graph, results, self.sources)
        readers = _narrowing_readers(graph, labels, {label for own in self.narrowed for label in own})
        # The narrowed layers that read a layer's result, or an input, as float16.
        values: dict[int | str, Expr] = {**self.inputs, **results}  # type: ignore[dict-item]
        self.readers = {value: readers[var] for value, var in values.items() if readers[var]}
        given = [next(iter(labels.get(var, ())), None) for var in result_variables(mod)]
        count = len(given) - len(Changes.of(mod).updated)
        # The layers that give the outputs, and those that give the new values of written inputs and state.
        self.outputs, self.updates = given[:count], given[count:]

    def ancestors(self, labels: Iterable[int], passes: Callable[[int], bool] = lambda _: True) -> set[int]:
        """These layers, and all that they depend on. Only the layers that pass are given, or looked behind."""
        found, pending = set(), list(labels)
        while pending:
            if (label := pending.pop()) not in found and passes(label):
                found.add(label)
                pending += self.sources[label]
        return found

    def descendants(self, labels: Iterable[int]) -> set[int]:
        """These layers, and all that depend on them."""
        found = set(labels)
        for label, sources in enumerate(self.sources):
            if not found.isdisjoint(sources):
                found.add(label)
        return found

    def launches(self, manifest: Manifest) -> dict[int, int]:
        """The number of the call that computes each layer. A layer's own number, negated, stands in for none."""
        numbers = {name: number for number, call in reversed(list(enumerate(manifest.calls))) for name in call.layers}
        return {label: numbers.get(name, -1 - label) for label, name in enumerate(self.names)}

    def stored(self, manifest: Manifest) -> list[int]:
        """The layers whose results the library writes to memory. As outputs, they leave its kernels as they are."""
        launches = self.launches(manifest)
        read = {
            source
            for label, sources in enumerate(self.sources)
            for source in sources
            if launches[source] >= 0 and launches[source] != launches[label]
        }
        return sorted(set(self.results) & {*read, *self.outputs, *self.updates, *self.enclosing.values()})

    def batches(self, labels: Iterable[int], inputs: Mapping[str, np.ndarray]) -> list[list[int]]:
        """The layers in order, in groups whose results fit in memory together."""
        sizes = {
            dim.name: size
            for name, array in inputs.items()
            for dim, size in zip(shape_of(self.inputs[name]) or (), array.shape, strict=False)
            if isinstance(dim, relax.Var)
        }
        batches: list[list[int]] = []
        total = elements = 0
        for label in sorted(labels):
            if label in self.results:  # one that is not counts as much as the one before it
                dims = [with_axes(dim, sizes) for dim in shape_of(self.results[label]) or ()]
                elements = math.prod(dim for dim in dims if isinstance(dim, int))
            if not batches or total + elements > _MOST_ELEMENTS:
                batches.append([])
                total = 0
            batches[-1].append(label)
            total += elements
        return batches


def with_outputs(mod: tvm.IRModule, variables: Sequence[Expr]) -> tvm.IRModule:
    """A module that gives these variables of `main` in place of its outputs, and still changes its state."""
    main, builder = mod["main"], relax.BlockBuilder(mod)
    leaves = result_variables(mod)
    fields = [*variables, *leaves[len(leaves) - len(Changes.of(mod).updated) :]]
    # A dataflow variable cannot be read after its block.
    outer = {var: relax.Var(var.name, var.ty) for var in fields if isinstance(var, relax.DataflowVar)}

    def with_outer_variables(block: relax.BindingBlock) -> relax.BindingBlock:
        added = [relax.VarBinding(outer[each.var], each.var) for each in block.bindings if each.var in outer]
        return type(block)([*block.bindings, *added])

    outputs = builder.normalize(relax.Tuple([outer.get(var, var) for var in fields]))
    result = relax.Var("outputs", outputs.ty)
    blocks = [*map(with_outer_variables, main.body.blocks), relax.DataflowBlock([relax.VarBinding(result, outputs)])]
    mod = mod.with_attr(OUTPUT_NAMES, [f"layer {number}" for number in range(len(variables))])
    mod["main"] = relax.Function(main.params, relax.SeqExpr(blocks, result), result.ty, main.is_pure, main.attrs)
    return tidy(relax.transform.Normalize()(mod))


def result_variables(mod: tvm.IRModule) -> list[Expr]:
    """The outputs, and then the new value of each parameter that changes."""
    graph = _graph_of(mod["main"])

    def leaves(result: Expr) -> list[Expr]:
        value = graph.value(result)
        return (
            [leaf for field in value.fields for leaf in leaves(field)] if isinstance(value, relax.Tuple) else [result]
        )

    return leaves(mod["main"].body.body)


def _graph_of(function: relax.Function) -> Graph:
    return Graph(relax.BindingBlock(bindings_in(function.body))).as_given()


def _results(graph: Graph, params: Sequence[Expr]) -> dict[int, Expr]:
    """Each layer's last tensor. What weights alone give is left out, since a library may hold it packed or folded."""
    varying, scaled, results = set(params), _scaled_for_attention(graph), dict[int, Expr]()
    for var, value in ((binding.var, binding.value) for binding in graph.bindings):
        if not varying.isdisjoint(variables_in(value)):
            varying.add(var)
            is_plain = is_known_dtype(dtype_of(var)) and shape_of(var) is not None and var not in scaled
            if is_plain and (label := label_of(var)) is not None:
                results[label] = var
    return results


def _scaled_for_attention(graph: Graph) -> set[Expr]:
    """`scale_scores` moves a factor across the views before an attention, which then differ from their layers."""
    scaled: set[Expr] = set()
    attentions = (binding.value for binding in graph.bindings if op_name(binding.value) == ATTENTION)
    for var in (arg for call in attentions for arg in call.args[:2]):
        views = []
        while (source := graph.operand(var, "astype", *VIEWS)) is not None:
            views.append(var)
            var = source
        factor = graph.operand(var, "multiply")
        if isinstance(factor, relax.Var) and label_of(factor) == label_of(var):
            scaled.update(views, [var])
    return scaled


def _is_quantized(graph: Graph, var: Expr) -> bool:
    real = graph.operand(var, "quantize", "astype")
    return real is not None and is_float(dtype_of(real)) and dtype_of(var) in ("int8", "uint8")


def _as_stored(graph: Graph, var: Expr) -> Expr:
    """A result that is only read as float16 is rounded by the kernel that computes it."""
    users = graph.users(var)
    is_rounded = all(op_name(graph.given(user)) == "astype" and dtype_of(user) == "float16" for user in users)
    return users[0] if users and is_rounded and all(label_of(user) is None for user in users) else var


def _narrowing_readers(
    graph: Graph, labels: Mapping[Expr, list[int]], narrowed: Collection[int]
) -> dict[Expr, set[int]]:
    readers: dict[Expr, set[int]] = defaultdict(set)
    for var, value in ((binding.var, binding.value) for binding in reversed(graph.bindings)):
        if op_name(value) in (*GEMMS, ATTENTION):
            for operand in multiplied_operands(value):
                readers[operand].update(label for label in labels[var][:1] if label in narrowed)
        elif dtype_of(var) == "float16" or isinstance(value, relax.Tuple):
            for operand in variables_in(value):
                readers[operand] |= readers[var]
    return readers
