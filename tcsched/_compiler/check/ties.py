"""Telling a fault in a quantized model's library from values that lie next to a tie.

The last bit of a float decides which integer such a value becomes. Later layers then round many more values another
way, until the two runs are as far apart as the quantization's own error. So the source is run again, and at each
quantization goes on from the library's integers. Each stretch between two of those must then agree as floats do.
"""

import dataclasses
from typing import Any

import numpy as np

from tcsched._base.steps import begin_step
from tcsched._compiler.check.rebuilds import Attempt, Rebuilds, compare_outputs
from tcsched._compiler.check.source_layers import SourceLayers

_NOTABLE_ERROR = 1e-2  # a smaller one is not worth a second build
# A relative error of e moves a value by about 100 e steps, and so moves that share of all values across a tie.
_STEPS = 100


def may_have_ties(attempt: Attempt) -> bool:
    outputs = (output for call in attempt.outputs for output in call)
    is_notable = not attempt.ok or any((output.relative_error or 0) > _NOTABLE_ERROR for output in outputs)
    return is_notable and bool(attempt.layers.quantizing)


def ties_in(attempt: Attempt, source: SourceLayers, rebuilds: Rebuilds) -> dict[str, Any] | None:
    """The report's entry, if ties explain the whole difference."""
    found, tolerance = attempt.found, attempt.tolerance_of_floats
    begin_step("comparing the quantized values")
    ours = rebuilds.results(attempt.build, attempt.layers.quantizing)
    values, differing, first = 0, 0, None
    wanted = []
    for own, (theirs, outputs) in zip(ours, source.going_on_from(ours), strict=True):
        wanted.append(outputs)
        for label, (array, *_) in sorted(own.items()):
            other = theirs.get(label, [None])[0]
            if other is None or other.shape != array.shape:
                return None
            steps = abs(array.astype(np.int16) - other)
            count = int(np.count_nonzero(steps))
            if steps.max(initial=0) > 1 or count > max(_STEPS * tolerance * array.size, 1):
                return None
            values, differing = values + array.size, differing + count
            first = attempt.layers.names[label] if count and first is None else first
    if [*map(len, found)] != [*map(len, wanted)]:
        return None
    agreements = [output for call in compare_outputs(found, wanted, tolerance) for output in call]
    if not differing or not all(output.ok for output in agreements):
        return None
    outputs_given = list(map(dataclasses.asdict, agreements))
    return {"values": values, "differing": differing, "first": first, "tolerance": tolerance, "outputs": outputs_given}


def as_passed(attempt: Attempt) -> Attempt:
    outputs = [[dataclasses.replace(each, ok=True, mismatch=None) for each in call] for call in attempt.outputs]
    return dataclasses.replace(attempt, outputs=outputs)
