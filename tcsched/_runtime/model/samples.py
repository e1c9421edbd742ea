"""Made-up inputs for a compiled model."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tcsched._runtime.model.manifest import Manifest, TensorInfo
from tcsched._runtime.model.relations import admitted_sizes, with_derived_axes

_DYNAMIC_SIZES = (2, 19, 5, 11)
_MOST_CASES = 10


def sample_inputs(manifest: Manifest, sizes: dict[str, int] | None = None) -> dict[str, np.ndarray]:
    """Seeded random inputs. Wide integers are 0 or 1, which any index or mask may be."""
    generator, sizes = np.random.default_rng(0), sizes or small_sizes(manifest)
    return {wanted.name: _sample(wanted, sizes, generator) for wanted in manifest.inputs}


def sample_cases(manifest: Manifest) -> list[Iterator[dict[str, np.ndarray]]]:
    """Inputs with all those that choose branches at 1, then at 0, and then with each at each of its own values.

    Each case has them at some sizes, to try in turn, since what a branch needs of the axes is not in the manifest.
    Most often it is that some are equal.
    """
    sizes = [small_sizes(manifest)]
    has_branches = manifest.reads_conditions or manifest.condition_inputs is not None
    if has_branches and not manifest.growth:
        for length in (_DYNAMIC_SIZES[-1], 1):
            ranges = {axis: manifest.range_of(axis) for axis in manifest.axes}
            equal = {axis: min(max(length, low), high or 2**31) for axis, (low, high) in ranges.items()}
            sizes += [each for each in [admitted_sizes(manifest, equal)] if each not in sizes]

    def case(switches: Mapping[str, int]) -> Iterator[dict[str, np.ndarray]]:
        for inputs in (sample_inputs(manifest, each) for each in sizes):
            yield inputs | {name: np.full_like(inputs[name], value) for name, value in switches.items()}

    zeros = [dict.fromkeys(manifest.condition_inputs, 0)] if manifest.condition_inputs else []
    others = [
        {each.name: value}
        for each in manifest.inputs
        for value in manifest.condition_values.get(each.name, ())
        if value not in (0, 1) and np.array(value).astype(each.dtype) == value
    ]
    return list(map(case, [{}, *zeros, *others][:_MOST_CASES]))


def small_sizes(manifest: Manifest, lengths: Mapping[str, int] | None = None) -> dict[str, int]:
    """Of the dynamic axes. A growing cache is empty, or has the length that is given."""
    small = {
        axis: min(max(_DYNAMIC_SIZES[index % len(_DYNAMIC_SIZES)], low or 1), high or 2**31)
        for index, (axis, (low, high)) in enumerate(manifest.axes.items())
    }
    if not manifest.growth:
        return admitted_sizes(manifest, small)
    # Room is left for a second call.
    most = max(min(capacity for _, capacity in manifest.growth.values()) // 2, 1)
    small = {axis: max(min(size, most), manifest.range_of(axis)[0]) for axis, size in small.items()}
    return with_derived_axes(manifest, {**small, **(lengths or dict.fromkeys(manifest.growth, 0))})


def _sample(wanted: TensorInfo, sizes: dict[Any, int], generator: np.random.Generator) -> np.ndarray:
    shape = [axis if isinstance(axis, int) else sizes.get(axis, 1) for axis in wanted.shape or ()]
    if "float" in str(wanted.dtype):
        return np.asarray(generator.standard_normal(shape)).astype(wanted.dtype)
    if wanted.dtype in ("int8", "uint8"):
        return np.asarray(generator.integers(0, 256, shape)).astype(wanted.dtype)
    values = np.asarray(generator.random(shape) < 0.75).astype(wanted.dtype)
    # A mask that hides everything has no right answer.
    values[(..., slice(1)) if shape else ()] = 1
    return values
