"""Which configs to measure next. The caller measures them and reports back, so there is no I/O here."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeGuard

import numpy as np

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.configs.rank import describe_kernels
from tcsched._kernels.cost.kernels import Kernels
from tcsched._kernels.cost.model import CostModel, shipped_model
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.kernel import Config
from tcsched._search.log.record import config_key
from tcsched._search.tuner.calibration import MOST_OBSERVATIONS, Posterior, Prior
from tcsched._search.tuner.surrogate import Examples, predict_errors, predict_failures
from tcsched._workloads.records import Workload

Describe: TypeAlias = Callable[[Workload, Gpu, Sequence[Config]], Kernels]

# Scores are logarithms of seconds, and the lowest is tried next.
_TREES_SHARE = 0.3  # of the predicted error; the Gaussian process gives the rest
_FAILURE_PENALTY = 2.0
_OPTIMISM = (0.5, 2.0)  # standard deviations taken off a score, in turn: to make sure, then to explore
_LARGEST_DEVIATION = 0.3  # else the first trials would all go to outlandish configs
_JITTER = 0.01
# The model is least sure between templates, so every so many trials go to the template that has had the fewest...
_TEMPLATE_PERIOD = 4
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
    """Proposes the cost model's best first, and then what the trials so far make promising or leave uncertain.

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
        model: CostModel | None = None,
        describe: Describe = describe_kernels,
    ) -> None:
        self._workload, self._gpu, self._model, self._describe = workload, gpu, model or shipped_model(), describe
        self._random = np.random.default_rng(seed % 2**64)
        distinct = {config_key(config): config for config in configs}
        self._configs = list(distinct.values())
        self._indices = {key: index for index, key in enumerate(distinct)}
        self._knobs = sorted({key for config in self._configs for key in config} - {"template"})
        self._templates = np.array([config["template"] for config in self._configs], str)
        self._features, self._estimates = self._encode(workload, self._configs)

        self._is_open = np.ones(len(self._configs), bool)
        self._told: dict[Hashable, Observation] = {}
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
        examples = self._examples_of(self._told.values(), 1.0) + self._other_examples
        posterior = self._posterior()
        scores = (
            self._estimates
            + _TREES_SHARE * predict_errors(examples, self._features, self._next_seed())
            + (1 - _TREES_SHARE) * posterior.mean
            + _FAILURE_PENALTY * predict_failures(examples, self._features, self._next_seed())
        )
        picked = []
        for _ in range(count):
            index = self._pick(scores, posterior.standard_deviation)
            self._is_open[index] = False
            posterior.count_as_tried(index)
            picked.append(dict(self._configs[index]))
        return picked

    def tell(self, config: Config, seconds: float | None) -> None:
        """Report a trial; `seconds` is None if it failed. Telling a config again replaces its result."""
        self._told[config_key(config)] = Observation(self._workload, dict(config), seconds)
        if (index := self._indices.get(config_key(config))) is not None:
            self._is_open[index] = False

    def _pick(self, scores: np.ndarray, deviations: np.ndarray) -> int:
        tried = len(self._configs) - self.remaining
        if tried:
            optimism = _OPTIMISM[tried % len(_OPTIMISM)]
            scores = (
                scores
                - optimism * np.minimum(deviations, _LARGEST_DEVIATION)
                + self._random.normal(0, _JITTER, len(scores))
            )
        eligible = self._is_open
        if tried % _TEMPLATE_PERIOD == _TEMPLATE_PERIOD - 1 and (owed := self._neglected_template()):
            eligible = eligible & (self._templates == owed)
        return int(np.argmin(np.where(eligible, scores, np.inf)))

    def _neglected_template(self) -> str | None:
        tried = self._templates[~self._is_open]
        trials, template = min((np.sum(tried == name), name) for name in np.unique(self._templates[self._is_open]))
        return template if trials < _TRIALS_OWED_TO_A_TEMPLATE else None

    def _posterior(self) -> Posterior:
        timed = {
            self._indices[key]: math.log(seen.seconds)
            for key, seen in self._told.items()
            if key in self._indices and _is_a_time(seen.seconds)
        }
        posterior = Posterior(self._prior, self._errors_elsewhere)
        fastest = sorted(timed, key=timed.__getitem__)[:MOST_OBSERVATIONS]
        for index in fastest:
            posterior.observe(index, timed[index] - self._estimates[index], timed[index] - timed[fastest[0]])
        for index in np.flatnonzero(~self._is_open).tolist():
            if index not in timed:
                posterior.count_as_tried(index)
        return posterior

    @functools.cached_property
    def _prior(self) -> Prior:
        kernels = self._describe(self._workload, self._gpu, self._configs)
        return Prior(self._estimates, self._model.sensitivities(kernels, self._gpu), self._points_of(self._configs))

    @functools.cached_property
    def _errors_elsewhere(self) -> np.ndarray:
        return predict_errors(self._other_examples, self._features, self._next_seed()).astype(float)

    def _next_seed(self) -> int:
        return int(self._random.integers(2**31))

    def _points_of(self, configs: Sequence[Config]) -> np.ndarray:
        """Configs as points: the logarithm of each knob, and an axis for each template."""
        knobs = np.array([[config.get(key, 0) for key in self._knobs] for config in configs], float)
        templates = np.array([config["template"] for config in configs], str)[:, None] == np.unique(self._templates)
        return np.hstack([np.log2(np.maximum(knobs, 0.5)).reshape(len(configs), len(self._knobs)), templates])

    def _encode(self, workload: Workload, configs: Sequence[Config]) -> tuple[np.ndarray, np.ndarray]:
        """The features that XGBoost sees, and the logarithms of the cost model's seconds."""
        simulation = self._model.simulate(self._describe(workload, self._gpu, configs), self._gpu)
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


def _is_a_time(seconds: float | None) -> TypeGuard[float]:
    return seconds is not None and 0 < seconds < math.inf


def _can_be_modelled(config: Config) -> bool:
    """A log may hold configs of templates, or with keys, that this release does not have."""
    rules = TEMPLATES.get(config.get("template", ""))
    return rules is not None and all(type(config.get(key)) is int and config[key] > 0 for key in rules.keys)
