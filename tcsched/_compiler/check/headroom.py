"""The narrowed values that come near float16's limit on a check's inputs, and so may pass it on others."""

import math
from typing import Any

from tcsched._compiler.check.rebuilds import Attempt
from tcsched._compiler.check.search import pattern_for
from tcsched._compiler.check.source_layers import SourceLayers
from tcsched._compiler.transform.cast_exemptions import FLOAT16_MAX

_NEAR = FLOAT16_MAX / 4


def near_limit(passed: Attempt, source: SourceLayers) -> list[dict[str, Any]]:
    """The report's entries, largest first. Each names the layer where the values first came near, or an input."""
    layers = passed.layers
    operands = (each for own in layers.narrowed for label in own for each in layers.sources[label])
    labels = {*layers.stored(passed.manifest), *operands}.intersection(layers.readers)
    largest: dict[Any, float] = {**source.largest_inputs(), **source.largest(labels)}
    near = [value for value in largest if _NEAR <= largest[value] < math.inf]
    earlier = source.largest(layers.ancestors(labels.intersection(near)))
    groups: dict[int | str, list[int | str]] = {}
    for value in near:
        origin = value if isinstance(value, str) else min(layers.ancestors([value], lambda at: earlier[at] >= _NEAR))
        groups.setdefault(origin, []).append(value)

    def entry(origin: int | str, values: list[int | str]) -> dict[str, Any]:
        readers = source.narrowed_among(reader for value in values for reader in layers.readers[value])
        return {
            "layer": None if isinstance(origin, str) else layers.names[origin],
            "input": origin if isinstance(origin, str) else None,
            "largest": max(largest[value] for value in values),
            "keep": list(dict.fromkeys(pattern_for(layers.names[label]) for label in sorted(readers))),
        }

    return sorted((entry(*each) for each in groups.items()), key=lambda each: -each["largest"])
