"""The source model's own layer names, and how they reach the launches that compute them.

A variable that a layer computes is named `layer12_`, by that layer's place in a table which the module holds. Passes
keep variables' names, and a model's own text never reaches generated code.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field

import tvm
import tvm_ffi
from tvm import relax

from tcsched._compiler.graph.subgraphs import bindings_in, bodies_of, subgraphs_of
from tcsched._tvm.aliases import Expr

LAYERS = "tcsched.layers"
_MARK = "tcsched_begin_layer"
_LABEL = re.compile(r"layer(\d+)")


@dataclass(frozen=True)
class Layer:
    name: str
    sources: list[int]  # the layers whose results it reads
    inner: list[str] = field(default_factory=list)  # the names of the layers in its branches or its body


def begin_layer(builder: relax.BlockBuilder, name: str, inner: Iterable[str] = ()) -> None:
    """What `builder` emits from here on belongs to this layer. The mark is dead code, which `label_layers` reads."""
    builder.emit(tvm.ir.StringImm(json.dumps([name, *inner])), _MARK)


def layer_begun_by(binding: relax.Binding) -> Layer | None:
    if not (binding.var.name.startswith(_MARK) and isinstance(binding.value, tvm.ir.StringImm)):
        return None
    name, *inner = json.loads(str(binding.value.value))
    return Layer(name, [], inner)


def label_layers(mod: tvm.IRModule, entry: str = "main", *, by_variable: bool = False) -> tvm.IRModule:
    """Name the entry function's variables after their layers. With `by_variable`, each binding is a layer."""
    layers: list[Layer] = []
    labels: dict[Expr, int] = {}

    def label(sequence: relax.SeqExpr, own: int | None) -> None:
        for binding in bindings_in(sequence):
            var, value = binding.var, binding.value
            if (begun := layer_begun_by(binding)) is not None:
                own = len(layers)
                layers.append(begun)
            elif isinstance(value, relax.Var) and value in labels:
                labels[var] = labels[value]
            else:
                if by_variable:
                    own = len(layers)
                    layers.append(Layer(var.name, []))
                if own is not None:
                    labels[var] = own
                    read = {labels[used] for used in relax.analysis.free_vars(value) if used in labels}
                    layers[own].sources.extend(sorted(read - {own, *layers[own].sources}))
                for body in bodies_of(mod, value):
                    label(body, own)

    label(mod[entry].body, None)
    renamed = {var: type(var)(name_for(index), var.ty) for var, index in labels.items()}
    mod = mod.clone().with_attr(LAYERS, json.dumps(list(map(astuple, layers))))
    for name in (entry, *subgraphs_of(mod)):
        mod[name] = tvm_ffi.structural_map(mod[name], (relax.Var, lambda var: renamed.get(var, var)))
    return mod


def layers_of(mod: tvm.IRModule) -> list[Layer]:
    return [Layer(*fields) for fields in json.loads(str(mod.attrs.get(LAYERS, "[]")))]


def name_for(label: int) -> str:
    """It does not end in a digit, since TVM makes a second variable of one name unique by appending a number."""
    return f"layer{label}_"


def label_of(var: Expr) -> int | None:
    """The place of a variable's layer in the table."""
    return label_named(var.name)


def label_named(name: str) -> int | None:
    return int(match[1]) if (match := _LABEL.match(name)) else None


def names_by_launch(layers: list[Layer], results: Iterable[Iterable[int]]) -> list[list[str]]:
    """The layers that each launch computes, given those of its results and the launches in order.

    A layer that has no launch of its own was fused into the first launch that depends on it.
    """
    claimed: set[int] = set()
    named = []
    for labels in results:
        own = {label for label in labels if label < len(layers)}
        pending = [source for label in own for source in layers[label].sources]
        while pending:
            if (source := pending.pop()) not in claimed and source not in own:
                own.add(source)
                pending += layers[source].sources
        claimed |= own
        named.append(list(dict.fromkeys(layers[label].name for label in sorted(own))))
    return named


def bindings_of(function: relax.Function) -> list[relax.Binding]:
    return bindings_in(function.body)
