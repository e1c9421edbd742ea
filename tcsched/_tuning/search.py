"""Which configs to measure next. The caller measures them and reports back, so there is no I/O here."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from tcsched._configs.templates import TEMPLATES
from tcsched._cost.model import simulate_configs
from tcsched._cost.physics import Simulation
from tcsched._gpus import Gpu
from tcsched._runtime.kernel import Config
from tcsched._tuning.surrogate import Examples, predict_corrections
from tcsched._workloads.records import Workload

Simulator: TypeAlias = Callable[[Workload, Gpu, Sequence[Config]], Simulation]

# Scores are logarithms of seconds. A config unlike any tried is worth a trial even if it looks this much slower.
_NOVELTY_BONUS = 0.25
_NOVELTY_DISTANCE = 4.0  # in doublings of knobs
_TEMPLATE_DISTANCE = 4.0
_JITTER = 0.02
# The model is least sure between templates, so every so many trials go to the template that has had the fewest...
_TEMPLATE_TURN = 4
# ... until it has had this many. From then on it competes on what was learnt.
_TRIALS_OWED_TO_A_TEMPLATE = 2
_OTHER_WORKLOAD_WEIGHT = 0.3
_MOST_TRIALS_OF_OTHER_WORKLOADS = 2000


class Observation(NamedTuple):
    """One trial on the GPU being tuned."""

    workload: Workload
    config: Config
    seconds: float | None  # None if it failed in any way


class Search:
    """Proposes the cost model's best first, and then what XGBoost makes of the trials so far.

    Trials of this workload in `history` count as told. Those of other workloads show where the cost model errs.
    """

    def __init__(
        self,
        workload: Workload,
        gpu: Gpu,
        configs: Sequence[Config],
        *,
        seed: int = 0,
        history: Iterable[Observation] = (),
        simulator: Simulator = simulate_configs,
    ) -> None:
        self._workload, self._gpu, self._simulator = workload, gpu, simulator
        self._random = np.random.default_rng(seed % 2**64)
        self._configs = list({_key(config): config for config in configs}.values())
        self._positions = {_key(config): position for position, config in enumerate(self._configs)}
        self._knobs = sorted({key for config in self._configs for key in config} - {"template"})
        self._templates = np.array([config["template"] for config in self._configs], str)
        self._points = self._points_of(self._configs)
        self._features, self._estimates = self._encode(workload, self._configs)

        self._is_open = np.ones(len(self._configs), bool)
        self._distance_to_tried = np.full(len(self._configs), np.inf)
        self._told: dict[frozenset[Any], Observation] = {}
        others = []
        for seen in history:
            if seen.workload == workload:
                self.tell(seen.config, seen.seconds)
            else:
                others.append(seen)
        self._other_examples = self._examples_of(others[-_MOST_TRIALS_OF_OTHER_WORKLOADS:], _OTHER_WORKLOAD_WEIGHT)

    @property
    def remaining(self) -> int:
        """How many configs were neither asked for nor told."""
        return int(self._is_open.sum())

    def ask(self, count: int) -> list[Config]:
        """Up to `count` new configs, the most promising first. None are left once the space is used up."""
        count = min(count, self.remaining)
        if count <= 0:
            return []
        scores = self._estimates.copy()
        if examples := self._examples_of(self._told.values(), 1.0) + self._other_examples:
            scores += predict_corrections(examples, self._features, seed=int(self._random.integers(2**31)))
        return [dict(self._configs[self._close(self._pick(scores))]) for _ in range(count)]

    def tell(self, config: Config, seconds: float | None) -> None:
        """Report a trial; `seconds` is None if it failed. Telling a config again replaces its result."""
        self._told[_key(config)] = Observation(self._workload, dict(config), seconds)
        if (position := self._positions.get(_key(config))) is not None:
            self._close(position)

    def _pick(self, scores: np.ndarray) -> int:
        tried = len(self._configs) - self.remaining
        if tried:
            novelty = 1 - np.exp(-self._distance_to_tried / _NOVELTY_DISTANCE)
            scores = scores - _NOVELTY_BONUS * novelty + self._random.normal(0, _JITTER, len(scores))
        eligible = self._is_open
        if tried % _TEMPLATE_TURN == _TEMPLATE_TURN - 1 and (owed := self._neglected_template()):
            eligible = eligible & (self._templates == owed)
        return int(np.argmin(np.where(eligible, scores, np.inf)))

    def _neglected_template(self) -> str | None:
        tried = self._templates[~self._is_open]
        trials, template = min((np.sum(tried == name), name) for name in np.unique(self._templates[self._is_open]))
        return template if trials < _TRIALS_OWED_TO_A_TEMPLATE else None

    def _close(self, position: int) -> int:
        self._is_open[position] = False
        distances = np.abs(self._points - self._points[position]).sum(axis=1)
        self._distance_to_tried = np.minimum(self._distance_to_tried, distances)
        return position

    def _points_of(self, configs: Sequence[Config]) -> np.ndarray:
        """Configs as points: the logarithm of each knob, and an axis for each template."""
        knobs = np.array([[config.get(key, 0) for key in self._knobs] for config in configs], float)
        templates = np.array([config["template"] for config in configs], str)[:, None] == np.unique(self._templates)
        logarithms = np.log2(np.maximum(knobs, 0.5)).reshape(len(configs), len(self._knobs))
        return np.hstack([logarithms, templates * _TEMPLATE_DISTANCE / 2])

    def _encode(self, workload: Workload, configs: Sequence[Config]) -> tuple[np.ndarray, np.ndarray]:
        """The features that XGBoost sees, and the logarithms of the cost model's seconds."""
        simulation = self._simulator(workload, self._gpu, configs)
        is_this_workload = np.full((len(configs), 1), workload == self._workload)
        features = np.hstack([simulation.feature_matrix, self._points_of(configs), is_this_workload])
        return features.astype(np.float32), np.log(simulation.seconds)

    def _examples_of(self, observations: Iterable[Observation], weight: float) -> list[Examples]:
        by_workload = defaultdict(list)
        for seen in observations:
            if _can_be_modelled(seen.config):
                by_workload[seen.workload].append(seen)
        examples = []
        for workload, trials in by_workload.items():
            features, estimates = self._encode(workload, [trial.config for trial in trials])
            measured = [math.log(trial.seconds) if _is_a_time(trial.seconds) else math.nan for trial in trials]
            examples.append(Examples(features, measured - estimates, np.full(len(trials), weight)))
        return examples


def _key(config: Mapping[str, Any]) -> frozenset[Any]:
    return frozenset(config.items())


def _is_a_time(seconds: float | None) -> TypeGuard[float]:
    return seconds is not None and 0 < seconds < math.inf


def _can_be_modelled(config: Config) -> bool:
    """A log may hold configs of templates, or with keys, that this release does not have."""
    rules = TEMPLATES.get(config.get("template", ""))
    return rules is not None and all(type(config.get(key)) is int and config[key] > 0 for key in rules.keys)
