"""What one run of a compiled model launches and holds, at given sizes of its axes. It is all read from the manifest."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tcsched._model.formulas import value_of
from tcsched._model.manifest import Call, Manifest
from tcsched._model.relations import related_sizes
from tcsched._relax.partition.dynamic import NOMINAL_AXIS


def typical_sizes(manifest: Manifest, given: Mapping[str, int] | None = None) -> dict[str, int]:
    ranges = {axis: manifest.range_of(axis) for axis in manifest.axes}
    sizes = {axis: min(max(low, NOMINAL_AXIS), high or 2**63) for axis, (low, high) in ranges.items()}
    given = given or {}
    sizes = {**related_sizes(manifest, {**sizes, **given}), **given}
    # The derived axes again, since meeting a bound may have moved one that was given.
    return {**related_sizes(replace(manifest, not_negative=[]), sizes), **given}


def extents_of(call: Call, sizes: Mapping[str, int]) -> dict[str, int]:
    return {key: value_of(formula, sizes) for key, formula in call.extents.items()}


def variant_of(manifest: Manifest, call: Call, sizes: Mapping[str, int]) -> dict[str, Any]:
    """The kernel that a tensor-core call's host function picks."""
    size = math.prod(extents_of(call, sizes).values())
    return next(each for each in manifest.variants[call.function] if each["up_to"] is None or size <= each["up_to"])


def launches_of(manifest: Manifest, call: Call, sizes: Mapping[str, int]) -> int:
    """An empty result takes none."""
    if call.schedule:
        return call.launches if value_of(call.moved_bytes, sizes) else 0
    return variant_of(manifest, call, sizes)["launches"] if all(extents_of(call, sizes).values()) else 0


def memory_of(manifest: Manifest, sizes: Mapping[str, int]) -> dict[str, int]:
    workspace = sum(value_of(each, sizes) for each in manifest.storages)
    return {"weights": manifest.weight_bytes or 0, "workspace": workspace}
