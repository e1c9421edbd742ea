"""Relations between a compiled model's dynamic axes, such as `total = past + 1`."""

import contextlib
import itertools
import random
from collections.abc import Mapping

from tcsched._base.conditions import holds
from tcsched._base.errors import Refused
from tcsched._base.sizes import Stored, evaluate, linear_size, names_in, parse
from tcsched._runtime.model.manifest import Manifest

_MOST_STEPS = 100
_MOST_ATTEMPTS, _ATTEMPTS_A_DOUBLING = 1000, 100


def inequality_text(not_negative: Stored) -> str:
    """`k to be at least n`, for `k - n`."""
    terms = _linear_terms(not_negative)
    added = linear_size({name: factor for name, factor in terms.items() if factor > 0})
    subtracted = linear_size({name: -factor for name, factor in terms.items() if factor < 0})
    return f"{added} to be at least {subtracted}"


def input_with(manifest: Manifest, axis: str) -> str:
    return next(each.name for each in (*manifest.inputs, *manifest.state_tensors) if axis in (each.shape or ()))


def check_relations(manifest: Manifest, sizes: Mapping[str, int]) -> None:
    for axis, size in manifest.derived_axes.items():
        if sizes[axis] != (needed := evaluate(size, sizes)):
            raise Refused(
                f"the axis {axis} of the input {input_with(manifest, axis)!r} has size {sizes[axis]}, and the model "
                f"needs {'' if size == axis else f'{axis} = {size} = '}{needed}, with {_given(size, sizes)}."
            )
    for size in manifest.not_negative:
        if evaluate(size, sizes) < 0:
            raise Refused(f"the model needs {inequality_text(size)}, and the inputs have {_given(size, sizes)}.")
    for condition in manifest.conditions:
        if not holds(condition, sizes):
            raise Refused(
                f"the model was traced for sizes where {condition}, and the inputs have {_given(condition, sizes)}. "
                "Export it again at these sizes."
            )


def with_derived_axes(manifest: Manifest, sizes: Mapping[str, int]) -> dict[str, int]:
    return {**sizes, **{axis: evaluate(size, sizes) for axis, size in manifest.derived_axes.items()}}


def with_cache_lengths(manifest: Manifest, given: Mapping[str, int]) -> dict[str, int]:
    """With the length of each growing cache that follows from the inputs' sizes, as from that of a mask."""
    sizes = dict(given)
    for axis, size in manifest.derived_axes.items():
        terms = _linear_terms(size)
        unknown = [name for name in terms if name and name not in sizes]
        if axis in sizes and len(unknown) == 1 and unknown[0] in manifest.growth:
            sizes[unknown[0]] = (sizes[axis] - evaluate(size, {**sizes, unknown[0]: 0})) // terms[unknown[0]]
    return sizes


def related_sizes(manifest: Manifest, sizes: Mapping[str, int]) -> dict[str, int]:
    """These sizes, changed until the relations hold, if a few steps do that. A bound is met exactly if it can be."""
    sizes = dict(sizes)
    for step, not_negative in enumerate(itertools.islice(itertools.cycle(manifest.not_negative), _MOST_STEPS)):
        excess = evaluate(not_negative, sizes)
        if step < len(manifest.not_negative) or excess < 0:
            terms = _linear_terms(not_negative)
            axis = max(filter(None, terms), key=terms.__getitem__)
            low, high = manifest.range_of(axis)
            size = max(sizes[axis] - excess // terms[axis], low)
            sizes[axis] = min(size, high or size)
    return with_derived_axes(manifest, sizes)


def admitted_sizes(manifest: Manifest, sizes: Mapping[str, int]) -> dict[str, int]:
    """Related sizes that also meet the model's conditions, if a search upwards from these finds some."""
    generator = random.Random(0)
    for attempt in range(_MOST_ATTEMPTS):
        spread = int(2 ** (attempt / _ATTEMPTS_A_DOUBLING)) - 1
        grown = {axis: size + generator.randint(0, spread) for axis, size in sizes.items()}
        tried = related_sizes(manifest, {axis: min(n, manifest.range_of(axis)[1] or n) for axis, n in grown.items()})
        with contextlib.suppress(Refused):
            check_relations(manifest, tried)
            return tried
    return related_sizes(manifest, sizes)


def _linear_terms(size: Stored) -> dict[str, int]:
    """The inverse of `linear_size`."""
    zeros = dict.fromkeys(names_in(parse(size)), 0)
    constant = evaluate(size, zeros)
    return {name: evaluate(size, {**zeros, name: 1}) - constant for name in zeros} | {"": constant}


def _given(size: Stored, sizes: Mapping[str, int]) -> str:
    return " and ".join(f"{name} = {sizes[name]}" for name in names_in(parse(size)))
