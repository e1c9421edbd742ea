"""Why a check failed: the first layer at fault, and what `--keep` must add for it to pass.

The source model runs in far less time than a library takes to build. So the search runs the source, with the
narrowed layers' operands rounded to float16. Libraries are built only to try what it finds, and to measure.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tcsched._base.steps import begin_step
from tcsched._compiler.check.differences import Agreements, Difference, compare_layers, first_difference
from tcsched._compiler.check.rebuilds import Attempt, Rebuilds
from tcsched._compiler.check.search import fewest, pattern_for
from tcsched._compiler.check.source_layers import SourceLayers
from tcsched._compiler.check.ties import judged
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS
from tcsched._compiler.graph.exprs import dtype_of
from tcsched._compiler.transform.cast_exemptions import FLOAT16_MAX

# The source rounds nearly as the library does, so it is held to a share of the tolerance: the first, and then the next.
_MARGINS = (0.8, 0.3)
_MOST_UNEXPLAINED = 2  # faults that only a library shows, each of which takes two builds to mend
_MOST_PATTERNS = 8  # beyond this many, keeping every narrowed layer is written as `*`
_LEAST_NORMAL = float(np.finfo(np.float16).smallest_normal)


class _Cause(NamedTuple):
    layer: int
    kind: str
    reaches: float | None = None  # the largest magnitude, in the source, of the values that do not fit float16


class Diagnosis:
    def __init__(self, failed: Attempt, source: SourceLayers, rebuilds: Rebuilds) -> None:
        self._failed, self._source, self._rebuilds = failed, source, rebuilds
        self._layers, self._narrowed = failed.layers, set(source.narrowed)
        self._needed = functools.cache(self._search)

    def fault(self) -> dict[str, Any] | None:
        """The report's entry. None if no layer gives the output that differs."""
        begin_step("looking for the layer at fault")
        remedy = self._remedy()
        needed = self._needed(_MARGINS[0]) if remedy else set()
        difference = self._difference(self._failed, is_simulated=True) if needed else self._first_difference
        if difference is None:
            return None
        launch = self._launch_of(self._failed, difference.layer)
        cause = self._cause_in_cast(launch, needed) or self._overflow_in_model(launch)
        measured = self._measured({*launch, *([cause.layer] if cause else [])}, difference, bool(needed))
        found = first_difference(self._layers, [measured], [[difference.layer]], self._failed.tolerance)
        if cause is None and found is None:  # a fault that goes away once the launch's layers are apart is its kernel's
            cause, measured = _Cause(self._source.first_multiplying(launch, difference.layer), "unknown"), {}
        found = found or difference
        cause = cause or _Cause(found.layer, "unknown")
        return {
            "layer": self._layers.names[cause.layer],
            "cause": cause.kind,
            "reaches": cause.reaches,
            "result": dataclasses.asdict(measured[cause.layer]) if cause.layer in measured else None,
            "first_difference": dataclasses.asdict(found.agreement),
            "keep": self._patterns(remedy) if remedy else [],
        }

    def _remedy(self) -> set[int] | None:
        """Narrowed layers with which in float32 a library has passed the check."""
        kept, attempt = set[int](), self._failed

        def additions() -> Iterator[set[int]]:
            if self._needed(_MARGINS[0]):
                yield from (self._with_origins(self._needed(margin)) for margin in _MARGINS)
            for _ in range(_MOST_UNEXPLAINED):
                if not (suspects := self._suspects(attempt) - kept):
                    break
                yield self._with_origins(suspects)
            yield self._narrowed

        for added in additions() if self._narrowed else ():
            if not added <= kept:
                kept |= added
                attempt = self._rebuilds.keeping(self._failed.build, self._patterns(kept))
                if judged(attempt, lambda: self._source, self._rebuilds)[0].ok:
                    return kept
        return None

    def _search(self, margin: float) -> set[int]:
        """The fewest narrowed layers that the source must not round for its outputs to agree."""

        def suffice(kept: set[int]) -> bool:
            return self._source.agrees(self._narrowed - kept, margin * self._failed.tolerance)

        return set() if not self._narrowed or suffice(set()) else fewest(sorted(self._narrowed), suffice)

    def _suspects(self, attempt: Attempt) -> set[int]:
        difference = self._first_difference if attempt is self._failed else self._difference(attempt)
        return self._nearest(self._launch_of(attempt, difference.layer), self._narrowed) if difference else set()

    def _nearest(self, launch: set[int], narrowed: set[int]) -> set[int]:
        """Of these narrowed layers, those of the launch, or else those that lead to it with no other between."""
        between = self._layers.ancestors(launch, lambda label: not self._source.narrowed_among([label]) & narrowed)
        before = (source for label in between for source in self._layers.sources[label])
        return self._source.narrowed_among(launch) & narrowed or self._source.narrowed_among(before) & narrowed

    def _with_origins(self, narrowed: set[int]) -> set[int]:
        """With each narrowed layer whose result does not fit float16 when one of these reads it."""
        self._source.largest(self._layers.ancestors(narrowed))  # in one run
        causes = filter(None, map(self._out_of_range, narrowed))
        return narrowed | self._source.narrowed_among(cause.layer for cause in causes)

    def _patterns(self, kept: set[int]) -> list[str]:
        if kept == self._narrowed and len(kept) > _MOST_PATTERNS:
            return ["*"]
        return list(dict.fromkeys(pattern_for(self._layers.names[label]) for label in sorted(kept)))

    @functools.cached_property
    def _first_difference(self) -> Difference | None:
        return self._difference(self._failed)

    def _difference(self, attempt: Attempt, *, is_simulated: bool = False) -> Difference | None:
        """Among the results that the library stores. If none differs, it is the layer that gives a wrong output."""
        layers = attempt.layers
        call = next(number for number, outputs in enumerate(attempt.outputs) if not all(each.ok for each in outputs))
        given = zip([*layers.outputs, *layers.updates], attempt.outputs[call], strict=False)
        wrong = {label: output for label, output in given if label is not None and not output.ok}
        # What an earlier call wrote into the state may be at fault.
        ends = [*[[label for label in layers.updates if label is not None]] * call, list(wrong)]
        relevant = layers.ancestors(label for own in ends for label in own)
        calls = self._compared(attempt, relevant.intersection(layers.stored(attempt.manifest)), is_simulated)
        found = first_difference(layers, calls, ends, attempt.tolerance)
        if found or not wrong:
            return found
        return Difference(min(wrong), call, dataclasses.replace(wrong[min(wrong)], name=layers.names[min(wrong)]))

    def _compared(self, attempt: Attempt, labels: Iterable[int], is_simulated: bool = False) -> list[Agreements]:
        calls: list[Agreements] = [{} for _ in attempt.outputs]
        for batch in attempt.layers.batches(labels, self._rebuilds.calls.inputs[0]):
            if is_simulated:
                found = self._source.results(batch, self._narrowed)
            else:
                found = self._rebuilds.results(attempt.build, batch)
            for agreements, ours, theirs in zip(calls, found, self._source.results(batch), strict=True):
                agreements |= compare_layers(attempt.layers, ours, theirs, attempt.tolerance)
        return calls

    def _launch_of(self, attempt: Attempt, label: int) -> set[int]:
        """The layers that lead to this one within its launch, and those that run inside it."""
        layers, launches = attempt.layers, attempt.layers.launches(attempt.manifest)
        inside = {inner for inner, outer in layers.enclosing.items() if outer == label}
        return inside | layers.ancestors([label], lambda each: launches[each] == launches[label])

    def _cause_in_cast(self, launch: set[int], needed: set[int]) -> _Cause | None:
        if not needed:
            return next(filter(None, map(self._out_of_range, sorted(self._source.narrowed_among(launch)))), None)
        blamed = min(self._nearest(launch, needed) or needed)
        return self._out_of_range(blamed) or _Cause(blamed, "rounding")

    def _out_of_range(self, narrowed: int) -> _Cause | None:
        """If an operand of this layer does not fit float16, the layer where its values left that range is at fault."""
        for name, reaches in self._source.largest_inputs().items():
            if FLOAT16_MAX < reaches < np.inf and narrowed in self._source.narrowed_among(self._layers.readers[name]):
                return _Cause(narrowed, "input overflow", reaches)
        own = self._source.narrowed[narrowed] or {narrowed}
        operands = {source for label in own for source in self._layers.sources[label]}
        largest = self._source.largest(self._layers.ancestors(operands))
        for kind, (low, high) in (("overflow", (FLOAT16_MAX, np.inf)), ("underflow", (0, _LEAST_NORMAL))):
            outside = {label for label, reaches in largest.items() if low < reaches < high}
            if chain := self._layers.ancestors(operands, outside.__contains__):
                return _Cause(min(chain), kind, largest[min(chain)])
        return None

    def _overflow_in_model(self, launch: set[int]) -> _Cause | None:
        """onnxruntime computes a float16 model in float32, and shows an overflow only in a result that is asked for."""
        near = {*launch, *(source for label in launch for source in self._layers.sources[label])}
        if not any(dtype_of(var) == "float16" for label, var in self._layers.results.items() if label in near):
            return None
        largest = self._source.largest(self._layers.ancestors(near))
        chain = self._layers.ancestors(near, lambda label: largest[label] == np.inf)
        return _Cause(min(chain), "model overflow") if chain else None

    def _measured(self, labels: set[int], difference: Difference, is_simulated: bool) -> Agreements:
        """The library's own results for these layers, each in a tensor of its own."""
        labels = labels.intersection(self._layers.results)
        if labels <= {difference.layer} and not is_simulated:
            return {difference.layer: difference.agreement}
        with contextlib.suppress(*CONVERSION_ERRORS):  # what has been found is still worth telling
            return self._compared(self._failed, labels)[difference.call]
        return {}
