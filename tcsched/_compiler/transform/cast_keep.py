"""`--keep`: the layers that a pattern names, and the variables that compute them once the graph is simplified."""

import difflib
import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tvm

from tcsched._base.errors import Refused
from tcsched._compiler.graph.attention import ATTENTION, AttentionCall
from tcsched._compiler.graph.exprs import op_name
from tcsched._compiler.graph.layers import label_named, label_of, layers_of
from tcsched._compiler.graph.rewrite import Graph, inspect
from tcsched._compiler.graph.subgraphs import bodies_of, nested_bindings
from tcsched._tvm.aliases import Expr

KEPT = "tcsched.kept"  # a module attribute: the names of the layers that the patterns matched

_MOST_SUGGESTIONS = 3


def keep_patterns(keep: Any, cast: str | None) -> list[str]:
    """What `keep=` gives: one pattern, several or None."""
    patterns = [] if keep is None else list(keep) if isinstance(keep, list | tuple | set | frozenset) else [keep]
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise Refused(f"keep takes names of layers, or patterns such as 'encoder.layer.3.*', not {keep!r}.")
    if patterns and cast is None:
        raise Refused("--keep names the layers that --cast leaves in float32, and there is no --cast.")
    return patterns


def matching_layers(names: Sequence[str], patterns: Iterable[str]) -> set[int]:
    """The places among `names` of the layers that any pattern names. Each pattern must name one."""
    places: dict[str, set[int]] = defaultdict(set)  # by each way to name a layer, or a module that it is in
    for place, name in enumerate(names):
        for path in (name, *_enclosing(_dotted(name)), *_enclosing(_module_path(name))):
            places[path].add(place)
    found: set[int] = set()
    for pattern in patterns:
        paths = [path for path in (pattern, _dotted(pattern)) if path in places] or [
            *fnmatch.filter(names, pattern),
            *fnmatch.filter(places, _dotted(pattern)),
        ]
        if not paths:
            raise Refused(_no_match(pattern, names))
        found.update(*(places[path] for path in paths))
    return found


def _dotted(name: str) -> str:
    return name.strip("/").replace("/", ".")


def _module_path(name: str) -> str:
    """PyTorch's exporter repeats a Sequential's name: the module `layer1.0.conv1` becomes `/layer1/layer1.0/conv1`."""
    parts = itertools.pairwise([*name.strip("/").split("/"), ""])
    return ".".join(part for part, inner in parts if not inner.startswith(f"{part}."))


def _enclosing(path: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    return [path[: end.start()] for end in re.finditer(r"(?<=.)(\.|$)", path)]


def _no_match(pattern: str, names: Sequence[str]) -> str:
    paths = list(dict.fromkeys(path for name in names for path in _enclosing(_module_path(name))))
    wanted = _dotted(pattern).removesuffix(".*")
    inside_others = [path for path in paths if fnmatch.fnmatchcase(path.lower(), f"*.{wanted.lower()}")]
    near = inside_others[:_MOST_SUGGESTIONS] or difflib.get_close_matches(wanted, paths, _MOST_SUGGESTIONS)
    hint = f"Did you mean {' or '.join(map(repr, near))}?"
    if not near:
        examples = ", ".join(map(repr, names[:: len(names) // _MOST_SUGGESTIONS or 1][:_MOST_SUGGESTIONS]))
        hint = f"Its layers have names such as {examples}." if names else "It has none."
    return f"--keep {pattern!r} matches no layer of the model. {hint}"


def with_nested_layers(mod: tvm.IRModule, kept: set[int]) -> set[int]:
    """With the layers in the branches or the body of a kept one.

    A branch that is known to run, a loop's first step and a matmul that was taken out of its loop are in no body any
    more. They follow their outer layer in the table.
    """
    layers, kept = layers_of(mod), set(kept)
    for label in [label for label in kept if layers[label].inner]:
        own = {layers[label].name, *layers[label].inner}
        end = next((at for at in range(label, len(layers)) if layers[at].name not in own), len(layers))
        kept.update(range(label, end))
    bindings = nested_bindings(mod, mod["main"].body) if kept else ()
    bodies = (body for each in bindings if label_of(each.var) in kept for body in bodies_of(mod, each.value))
    labels = (label_of(each.var) for body in bodies for each in nested_bindings(mod, body))
    return kept | {label for label in labels if label is not None}


def with_folded_layers(mod: tvm.IRModule, kept: Collection[int]) -> set[int]:
    """With each layer that a kept one has been folded into, as a convolution is into its batch norm."""
    if not kept:
        return set()
    layers, present = layers_of(mod), set()
    inspect(mod, lambda _, var, value: present.update(_own_labels(var, value)))
    computed_by: dict[int, set[int]] = defaultdict(set)
    for label in reversed(range(len(layers))):
        if label in present:
            computed_by[label] = {label}
        for source in layers[label].sources:
            computed_by[source] |= computed_by[label]
    # One that several layers read, such as a constant mask, is part of none of them.
    return {*kept, *(each for label in kept if len(computed_by[label]) == 1 for each in computed_by[label])}


def labels_by_variable(graph: Graph) -> dict[Expr, list[int]]:
    """The layers that each variable computes. One that a pass has left without a name belongs to its readers'."""
    labels: dict[Expr, list[int]] = {}
    for binding in reversed(graph.bindings):
        of_readers = (label for user in graph.users(binding.var) for label in labels[user][:1])
        labels[binding.var] = _own_labels(binding.var, binding.value) or list(dict.fromkeys(of_readers))
    return labels


def _own_labels(var: Expr, value: Expr) -> list[int]:
    steps = AttentionCall.of(value).steps if op_name(value) == ATTENTION else ()
    labels = map(label_named, (var.name, *(step.variable for step in steps)))
    return [label for label in labels if label is not None]
