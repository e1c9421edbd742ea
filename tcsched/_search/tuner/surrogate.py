"""What XGBoost learns during a search: how far off the cost model is, and which configs fail."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ROUNDS = 40
_SETTINGS = {
    "eta": 0.15,
    "max_depth": 4,
    "min_child_weight": 0.25,
    "subsample": 0.85,
    "colsample_bynode": 0.35,  # with dozens of trials many features explain them equally, so credit is spread
    "max_bin": 64,
    "nthread": 1,  # the data is tiny, and the other cores are compiling
    "verbosity": 0,
}
_LARGEST_ERROR = 2.0  # so that one wild timing cannot bend the trees
_PRESUMED_TO_RUN, _PRESUMED_WEIGHT = 64, 0.02


class Examples(NamedTuple):
    features: np.ndarray
    errors: np.ndarray  # the logarithm of measured over estimated seconds; NaN where the trial failed
    weights: np.ndarray


def predict_errors(examples: Sequence[Examples], candidates: np.ndarray, seed: int) -> np.ndarray:
    """How each candidate's error would differ from the usual one."""
    features, errors, weights = _joined(examples, candidates)
    timed = ~np.isnan(errors)
    if not timed.any():
        return np.zeros(len(candidates))
    centred = np.clip(errors[timed] - np.median(errors[timed]), -_LARGEST_ERROR, _LARGEST_ERROR)
    return _boosted(features[timed], centred, weights[timed], candidates, seed)


def predict_failures(examples: Sequence[Examples], candidates: np.ndarray, seed: int) -> np.ndarray:
    """The chance that each candidate fails."""
    features, errors, weights = _joined(examples, candidates)
    failed = np.isnan(errors)
    if not failed.any():
        return np.zeros(len(candidates))
    # Most configs run. Counting a sample of them lightly shows what sets the failures apart, even if nothing ran yet.
    presumed = candidates[np.random.default_rng(seed).integers(len(candidates), size=_PRESUMED_TO_RUN)]
    features = np.concatenate([features, presumed])
    labels = np.pad(failed, (0, _PRESUMED_TO_RUN))
    weights = np.pad(weights, (0, _PRESUMED_TO_RUN), constant_values=_PRESUMED_WEIGHT)
    return np.clip(_boosted(features, labels, weights, candidates, seed), 0, 1)


def _joined(examples: Sequence[Examples], candidates: np.ndarray) -> Examples:
    nothing = Examples(candidates[:0], np.empty(0), np.empty(0))
    return Examples(*map(np.concatenate, zip(nothing, *examples, strict=True)))


def _boosted(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, candidates: np.ndarray, seed: int
) -> np.ndarray:
    import xgboost  # takes about a second, which a search with nothing to learn from never pays

    examples = xgboost.DMatrix(features, labels, weight=weights, nthread=1)
    booster = xgboost.train({**_SETTINGS, "base_score": 0.0, "seed": seed}, examples, _ROUNDS)
    return booster.inplace_predict(candidates)
