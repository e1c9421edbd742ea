"""Profiles: the sizes of a model's inputs that matter to its user."""

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from tcsched._base.errors import Refused, unknown
from tcsched._compiler.frontend.shapes import Dynamic, parse_shapes, resolve_shapes
from tcsched._runtime.model.manifest import Manifest
from tcsched._runtime.model.relations import input_with, with_cache_lengths, with_derived_axes
from tcsched._runtime.serve.arguments import check_sizes

# A shape may itself have commas, so this is one that comes after a shape and before a name.
_BETWEEN_INPUTS = re.compile(r"(?<=[\d)\]])[,;\s]+(?=[^,;=\s]+\s*=)")
_EXAMPLE = "[{'input_ids': (1, 16)}, {'input_ids': (32, 128)}]"


def resolve_profiles(manifests: Sequence[Manifest], profiles: Any) -> list[dict[str, int]]:
    """The size of every dynamic axis in each. A profile maps inputs to shapes, or is text such as `a=1x16,b=1x8`.

    With several functions, a profile need not be for all. It gets the others' sizes from the first that has them.
    """
    listed = [profiles] if isinstance(profiles, Mapping | str) else profiles or []
    if not isinstance(listed, list | tuple) or not all(isinstance(each, Mapping | str) for each in listed):
        raise Refused(f"profiles is a list of inputs' shapes, as in {_EXAMPLE}, not {profiles!r:.80}.")
    resolved = []
    for profile in listed:
        try:
            resolved.append(_sizes_in_any(manifests, shapes_in(profile)))
        except Refused as error:
            raise Refused(f"in the profile {profile!r}, {error}") from None
    first = dict(ChainMap(*resolved))
    return [first | each for each in resolved]


def shapes_in(profile: Mapping[str, Any] | str) -> Mapping[str, Any]:
    return parse_shapes(_BETWEEN_INPUTS.split(profile.strip().rstrip(",;"))) if isinstance(profile, str) else profile


def given_sizes(manifest: Manifest, shapes: Any) -> dict[str, int]:
    """Of the dynamic axes that `shapes` gives a number. The caller checks their ranges, which may start at 0."""
    declared = {
        each.name: tuple(axis if isinstance(axis, int) else Dynamic(axis or "", low=0) for axis in each.shape or ())
        for each in manifest.inputs
    }
    given: dict[str, int] = {}
    for name, shape in resolve_shapes(declared, shapes, keep_dynamic=True, least=0).items():
        for own, axis in zip(declared[name], shape, strict=True):
            if isinstance(axis, Dynamic) and axis.high:
                raise Refused(f"the shape of {name!r} has the range {axis}, where one size is needed.")
            if isinstance(own, Dynamic) and isinstance(axis, int) and own.name:
                given[own.name] = axis
    return with_cache_lengths(manifest, given)


def _sizes_in_any(manifests: Sequence[Manifest], shapes: Mapping[str, Any]) -> dict[str, int]:
    """Each shape must fit an input of some function whose axes all get a size."""
    if len(manifests) == 1:
        return _all_sizes(manifests[0], shapes)
    names = list(dict.fromkeys(each.name for manifest in manifests for each in manifest.inputs))
    sizes: dict[str, int] = {}
    used: set[str] = set()
    refusals: dict[str, Refused] = {}
    for manifest in manifests:
        if own := {each.name: shapes[each.name] for each in manifest.inputs if each.name in shapes}:
            try:
                sizes |= _all_sizes(manifest, own)
                used.update(own)
            except Refused as error:
                refusals |= dict.fromkeys(own, error)
    for name in shapes:
        if name not in used:
            raise refusals.get(name) or Refused(unknown("input", name, names))
    return sizes


def _all_sizes(manifest: Manifest, shapes: Mapping[str, Any]) -> dict[str, int]:
    given = given_sizes(manifest, {name: (each,) if isinstance(each, int) else each for name, each in shapes.items()})
    given = dict.fromkeys(manifest.growth, 0) | given
    for axis in manifest.axes:
        if axis not in given and axis not in manifest.derived_axes:
            raise Refused(
                f"the axis {axis} of {input_with(manifest, axis)!r} has no size. A profile gives every dynamic axis "
                "one, and may name several inputs, as in --profile a=1x16,b=1x8."
            )
    sizes = with_derived_axes(manifest, given) | given
    check_sizes(manifest, sizes)
    return sizes
