"""What the source model's layers give on the check's inputs, as it is and with rounding to float16."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from tcsched._base.steps import begin_step
from tcsched._compiler.check.layer_map import LayerMap
from tcsched._compiler.check.references import Source
from tcsched._compiler.check.runs import Calls
from tcsched._compiler.check.tolerance import compare_scores
from tcsched._compiler.check.traces.base import Trace
from tcsched._compiler.frontend.load import form_of
from tcsched._runtime.model.agreement import compare

Results = dict[int, list[np.ndarray]]  # of one call, by layer
_MASKED = -9e8  # masks put -1e9 or less in a score's place, which is no measure of a layer's values


class SourceLayers:
    def __init__(self, source: Source, calls: Calls, layers: LayerMap) -> None:
        begin_step("running the source model's layers")
        self._trace, self._calls, self._layers = _trace_of(source, calls), calls, layers
        varying = layers.descendants([*layers.results, *self._multiplying(range(len(layers.names)))])
        # A layer that only prepares a weight is never at fault, and its result may be huge.
        self._largest = {label: 0.0 for label in range(len(layers.names)) if label not in varying}
        self._in_place_of_outputs = _before_final_rankings(layers)
        # For each narrowed operator, by the layer that names it: the layers that can be made to round as it does.
        self.narrowed: dict[int, set[int]] = {}
        self._naming: dict[int, int] = {}
        for own in filter(None, layers.narrowed):
            multiplying = self._multiplying(own) or self._multiplying(self._folded_into(own))
            self._naming |= dict.fromkeys([*own, *multiplying], first := min(multiplying or own))
            self.narrowed.setdefault(first, set()).update(multiplying)

    def narrowed_among(self, labels: Iterable[int]) -> set[int]:
        """The layers that name the narrowed operators that these layers belong to."""
        return {self._naming[label] for label in labels if label in self._naming}

    def first_multiplying(self, labels: Iterable[int], otherwise: int) -> int:
        return min(self._multiplying(labels), default=otherwise)

    def largest_inputs(self) -> dict[str, float]:
        """The largest magnitude of each input that is narrowed."""
        narrowed = (name for name in self._layers.inputs if name in self._layers.readers)
        return {name: _largest_in([inputs[name] for inputs in self._calls.inputs]) for name in narrowed}

    def results(self, labels: Collection[int], rounding: Iterable[int] = ()) -> list[Results]:
        """In each call. `rounding` names narrowed operators."""
        names = self._layers.names
        runs = self._trace.run({names[label] for label in labels}, self._rounded(rounding))
        return [{label: run.results[names[label]] for label in labels if run.results.get(names[label])} for run in runs]

    def going_on_from(self, calls: Sequence[Results]) -> Iterator[tuple[Results, list[np.ndarray]]]:
        """In each call, these layers' own results and the outputs, when what follows them reads the given results."""
        names = self._layers.names
        runs = self._trace.run_given([{names[label]: array for label, (array,) in each.items()} for each in calls])
        for given, run in zip(calls, runs, strict=True):
            yield {label: run.results[names[label]] for label in given if run.results.get(names[label])}, run.outputs

    def largest(self, labels: Iterable[int]) -> Mapping[int, float]:
        """The largest magnitude that each of these layers gives, and those asked for before. It may be infinite."""
        for batch in self._layers.batches(set(labels) - set(self._largest), self._calls.inputs[0]):
            calls = self.results(batch)
            for label in batch:
                self._largest[label] = _largest_in([array for call in calls for array in call.get(label, ())[:1]])
        return self._largest

    def agrees(self, rounding: Iterable[int], tolerance: float) -> bool:
        """Whether its outputs stay within the tolerance when these narrowed operators round."""
        pairs = (
            pair
            for calls in zip(self._watched(rounding), self._exact, strict=True)
            for pair in zip(*calls, strict=True)
        )
        comparison = compare_scores if self._in_place_of_outputs else compare
        return all(comparison("", found, wanted, tolerance).ok for found, wanted in pairs)

    @functools.cached_property
    def _exact(self) -> list[list[np.ndarray]]:
        return self._watched(())

    def _watched(self, rounding: Iterable[int]) -> list[list[np.ndarray]]:
        if not self._in_place_of_outputs:
            return [run.outputs for run in self._trace.run((), self._rounded(rounding))]
        return [
            [array for own in call.values() for array in own]
            for call in self.results(self._in_place_of_outputs, rounding)
        ]

    def _rounded(self, rounding: Iterable[int]) -> set[str]:
        return {self._layers.names[label] for each in rounding for label in self.narrowed[each]}

    def _multiplying(self, labels: Iterable[int]) -> list[int]:
        return [label for label in labels if self._layers.names[label] in self._trace.multiplying]

    def _folded_into(self, labels: Collection[int]) -> set[int]:
        """A convolution that has taken in its batch norm has that layer's label."""
        return self._layers.ancestors(labels, lambda label: label in labels or label not in self._layers.present)


def _before_final_rankings(layers: LayerMap) -> set[int]:
    """Any rounding may reorder what a model ranks last, so these layers must agree in place of its outputs."""
    finals = {label: ranking for label, ranking in layers.rankings.items() if ranking.is_final and ranking.scores}
    chosen, ends = layers.descendants(finals), {each for each in (*layers.outputs, *layers.updates) if each is not None}
    if chosen.isdisjoint(ends):
        return set()
    return ends.union(*(ranking.scores for ranking in finals.values())) - chosen


def _largest_in(arrays: Sequence[np.ndarray]) -> float:
    floats = (array.astype(np.float32, copy=False) for array in arrays if "float" in array.dtype.name)
    return max((float(abs(array).max(initial=0, where=array > _MASKED)) for array in floats), default=0)


def _trace_of(source: Source, calls: Calls) -> Trace:
    if (form := form_of(source.model)) == "onnx":
        from tcsched._compiler.check.traces.of_onnx import OnnxTrace

        return OnnxTrace(source, calls)
    if form == "torch":
        from tcsched._compiler.check.traces.of_torch import TorchTrace

        return TorchTrace(source, calls)
    from tcsched._compiler.check.traces.of_relax import RelaxTrace

    return RelaxTrace(source, calls)
