"""What one run of a compiled model launches and holds, at given sizes of its axes. It is all read from the manifest."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tcsched._base.conditions import holds
from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import NOMINAL_AXIS, evaluate
from tcsched._runtime.model.manifest import Call, Manifest
from tcsched._runtime.model.relations import related_sizes, with_derived_axes


def typical_sizes(manifest: Manifest, given: Mapping[str, int] | None = None) -> dict[str, int]:
    """For each axis that is not given: the first profile's size, or else the nominal one."""
    ranges = {axis: manifest.range_of(axis) for axis in manifest.axes}
    sizes = {axis: min(max(low, NOMINAL_AXIS), high or 2**63) for axis, (low, high) in ranges.items()}
    if manifest.profiles and not given:
        return dict(manifest.profiles[0])
    sizes, given = sizes | next(iter(manifest.profiles), {}), given or {}
    sizes = {**related_sizes(manifest, {**sizes, **given}), **given}
    # The derived axes again, since meeting a bound may have moved one that was given.
    return {**with_derived_axes(manifest, sizes), **given}


def extents_of(call: Call, sizes: Mapping[str, int]) -> dict[str, int]:
    return {key: evaluate(size, sizes) for key, size in call.extents.items()}


def variant_of(manifest: Manifest, call: Call, sizes: Mapping[str, int]) -> dict[str, Any]:
    """The kernel that a tensor-core call's host function picks."""
    extents = extents_of(call, sizes)
    return next(each for each in manifest.variants[call.function] if holds(each["when"], extents))


def steps_of(call: Call, sizes: Mapping[str, int]) -> int:
    return evaluate(call.steps, sizes)


def launches_of(manifest: Manifest, call: Call, sizes: Mapping[str, int]) -> int:
    """In all the steps of the loops around it."""
    return steps_of(call, sizes) * launches_a_step(manifest, call, sizes)


def launches_a_step(manifest: Manifest, call: Call, sizes: Mapping[str, int]) -> int:
    """An empty result takes none, and nor does a branch that is not taken."""
    if not evaluate(call.when, sizes):
        return 0
    if call.schedule:
        return call.launches if evaluate(call.moved_bytes, sizes) else 0
    extents = extents_of(call, sizes)
    return int(evaluate(variant_of(manifest, call, sizes)["launches"], extents)) if all(extents.values()) else 0


def launches_in_loops(manifest: Manifest, shapes: Sequence[Sequence[int]]) -> int:
    """Of a call whose inputs have these shapes."""
    if not (calls := [call for call in manifest.calls if call.steps != 1]):
        return 0
    pairs = (
        pair
        for each, shape in zip(manifest.inputs, shapes, strict=False)
        for pair in zip(each.shape or (), shape, strict=False)
    )
    sizes = typical_sizes(manifest, {axis: size for axis, size in pairs if isinstance(axis, str)})
    return sum(launches_of(manifest, call, sizes) for call in calls)


def memory_of(manifest: Manifest, sizes: Mapping[str, int]) -> dict[str, int]:
    workspace = sum(evaluate(each, sizes) for each in manifest.storages)
    memory = {"weights": manifest.weight_bytes or 0, "workspace": workspace}
    if manifest.state:
        memory["state"] = sum(math.prod(each.shape_at(sizes)) * itemsize(each.dtype) for each in manifest.state)
    return memory
