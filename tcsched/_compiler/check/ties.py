"""Telling a fault in a library from values that lie next to a tie.

The last bit of a float decides which integer such a value is quantized to. Later layers then round many more values
another way, until the two runs are as far apart as the quantization's own error. So the source is run again, and at
each quantization goes on from the library's integers. Each stretch between two of those must then agree as floats do.

Likewise, a small error decides which of two close scores comes first, and so the order and even the number of a
detector's rows. The scores must then agree, and the source must give the library's outputs from the library's scores.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tcsched._base.steps import begin_step
from tcsched._compiler.check.rebuilds import Attempt, Rebuilds, compare_outputs
from tcsched._compiler.check.source_layers import SourceLayers
from tcsched._compiler.check.tolerance import compare_scores
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS

_NOTABLE_ERROR = 1e-2  # a smaller one is not worth a second build
# A relative error of e moves a value by about 100 e steps, and so moves that share of all values across a tie.
_STEPS = 100
_MOST_DIFFERING = 0.1  # whatever the tolerance; a wrong zero point or rounding mode moves half or more


def judged(attempt: Attempt, source: Callable[[], SourceLayers], rebuilds: Rebuilds) -> tuple[Attempt, dict[str, Any]]:
    """The attempt, passed if ties explain its difference, and the report's entries on those."""
    ties = ranks = None
    with contextlib.suppress(*CONVERSION_ERRORS):  # the verdict stands without them
        if _may_have_ties(attempt):
            ties = _ties_in(attempt, source(), rebuilds)
        if not ties and _may_be_reordered(attempt):
            ranks = _ranks_in(attempt, source(), rebuilds)
    return _as_passed(attempt) if ties or ranks else attempt, {"ties": ties, "ranks": ranks}


def _may_have_ties(attempt: Attempt) -> bool:
    outputs = (output for call in attempt.outputs for output in call)
    is_notable = not attempt.ok or any((output.relative_error or 0) > _NOTABLE_ERROR for output in outputs)
    return is_notable and bool(attempt.layers.quantizing)


def _ties_in(attempt: Attempt, source: SourceLayers, rebuilds: Rebuilds) -> dict[str, Any] | None:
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
            if steps.max(initial=0) > 1 or count > max(min(_STEPS * tolerance, _MOST_DIFFERING) * array.size, 1):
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


def _may_be_reordered(attempt: Attempt) -> bool:
    """Whether some output disagrees, and each that does is chosen by scores that the model computes."""
    layers = attempt.layers
    chosen = layers.descendants(label for label, ranking in layers.rankings.items() if ranking.scores)
    pairs = (pair for call in attempt.outputs for pair in zip([*layers.outputs, *layers.updates], call, strict=False))
    return not attempt.ok and bool(chosen) and all(output.ok or label in chosen for label, output in pairs)


def _ranks_in(attempt: Attempt, source: SourceLayers, rebuilds: Rebuilds) -> dict[str, Any] | None:
    """The report's entry, if close scores explain the whole difference."""
    begin_step("comparing the scores")
    layers, tolerance = attempt.layers, attempt.tolerance
    ours = rebuilds.results(attempt.build, sorted({each for own in layers.rankings.values() for each in own.scores}))
    scores, wanted = [], []
    for own, (theirs, outputs) in zip(ours, source.going_on_from(ours), strict=True):
        if own.keys() != theirs.keys() or len(outputs) != len(attempt.found[0]):
            return None
        scores += [compare_scores(layers.names[label], own[label][0], theirs[label][0], tolerance) for label in own]
        wanted.append(outputs)
    agreements = [output for call in compare_outputs(attempt.found, wanted, tolerance) for output in call]
    if not all(each.ok for each in (*scores, *agreements)):
        return None
    errors = [{"name": each.name, "relative_error": each.relative_error} for each in scores]
    return {"scores": errors, "tolerance": tolerance, "outputs": list(map(dataclasses.asdict, agreements))}


def _as_passed(attempt: Attempt) -> Attempt:
    outputs = [[dataclasses.replace(each, ok=True, mismatch=None) for each in call] for call in attempt.outputs]
    return dataclasses.replace(attempt, outputs=outputs)
