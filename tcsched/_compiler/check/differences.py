"""Comparing a model with its source layer by layer, and following a difference back from an output."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tcsched._compiler.check.layer_map import LayerMap
from tcsched._compiler.check.source_layers import Results
from tcsched._runtime.model.agreement import Agreement, compare

# An error may shrink on its way, as where it is added to a residual. It is followed to this share of the tolerance.
_FOLLOWED = 0.25

Agreements = dict[int, Agreement]  # of one call, by layer


@dataclass(frozen=True)
class Difference:
    """The first layer that differs, of those that were compared."""

    layer: int
    call: int
    agreement: Agreement


def compare_layers(layers: LayerMap, found: Results, wanted: Results, tolerance: float) -> Agreements:
    """Of a layer's results, the nearest counts. One of another shape, such as a padded cache, is left out."""
    agreements = {}
    for label, (array, *_) in found.items():
        alike = (each for each in wanted.get(label, ()) if each.shape == array.shape)
        if compared := [compare(layers.names[label], array, each, tolerance) for each in alike]:
            agreements[label] = min(compared, key=_error)
    return agreements


def first_difference(
    layers: LayerMap, calls: Sequence[Agreements], ends: Sequence[Iterable[int]], tolerance: float
) -> Difference | None:
    """Of the layers from which an error leads without a break to one of a call's `ends`.

    A difference that later layers undo is no fault, as when a ReLU follows an overflow to −∞.
    """
    for call, (agreements, own_ends) in enumerate(zip(calls, ends, strict=False)):
        spoiled = layers.ancestors(own_ends, _has_error(agreements, _FOLLOWED * tolerance))
        if wrong := [label for label in spoiled if label in agreements and not agreements[label].ok]:
            return Difference(min(wrong), call, agreements[min(wrong)])
    return None


def _has_error(agreements: Mapping[int, Agreement], least: float) -> Callable[[int], bool]:
    """A layer that was not compared may have one."""
    return lambda label: label not in agreements or not agreements[label].ok or _error(agreements[label]) > least


def _error(agreement: Agreement) -> float:
    return np.inf if agreement.relative_error is None else agreement.relative_error
