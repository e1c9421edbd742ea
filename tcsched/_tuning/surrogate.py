"""What XGBoost learns during a search: how far off the cost model is, and which configs fail."""

from collections.abc import Sequence
from dataclasses import dataclass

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
# A config that is sure to fail counts as this much slower, in logarithms.
_FAILURE_PENALTY = 2.0
_LARGEST_ERROR = 2.0  # so that one wild timing cannot bend the trees


@dataclass(frozen=True)
class Examples:
    features: np.ndarray
    errors: np.ndarray  # the logarithm of measured over estimated seconds; NaN where the trial failed
    weights: np.ndarray


def predict_corrections(examples: Sequence[Examples], candidates: np.ndarray, seed: int) -> np.ndarray:
    """What to add to the logarithm of each candidate's estimate, to order them as the trials suggest."""
    features = np.concatenate([part.features for part in examples])
    errors = np.concatenate([part.errors for part in examples])
    weights = np.concatenate([part.weights for part in examples])
    failed = np.isnan(errors)
    corrections = np.zeros(len(candidates))
    if not failed.all():
        centred = np.clip(errors[~failed] - np.median(errors[~failed]), -_LARGEST_ERROR, _LARGEST_ERROR)
        corrections += _boosted(features[~failed], centred, weights[~failed], candidates, seed)
    if failed.any():
        corrections += _FAILURE_PENALTY * np.clip(_boosted(features, failed, weights, candidates, seed), 0, 1)
    return corrections


def _boosted(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, candidates: np.ndarray, seed: int
) -> np.ndarray:
    import xgboost  # takes about a second, which a search with nothing to learn from never pays

    examples = xgboost.DMatrix(features, labels, weight=weights, nthread=1)
    booster = xgboost.train({**_SETTINGS, "base_score": 0.0, "seed": seed}, examples, _ROUNDS)
    return booster.inplace_predict(candidates)
