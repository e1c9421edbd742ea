"""Boosted trees on what the physics leaves unexplained: as many as help on shapes that they have not seen."""

import json
from collections.abc import Sequence

import numpy as np
import xgboost

from benchmarks.cost.data import Sweep
from benchmarks.cost.regret import CHOICES, regret
from tcsched._cost.model import CostModel
from tcsched._cost.physics import Simulation
from tcsched._cost.trees import Forest

_TREE_COUNTS = (5, 10, 20, 40, 80)
_DEPTH = 3
_SETTINGS = {"eta": 0.05, "max_depth": _DEPTH, "min_child_weight": 60, "lambda": 60, "base_score": 0.0, "nthread": 1}
_MOST_FOLDS = 8
_LARGEST_ERROR = 0.3


def fit_forest(weights: dict[Sweep, np.ndarray], physics: CostModel) -> Forest:
    """`weights` has one for each kernel of each sweep."""
    simulations = {sweep: physics.simulate(sweep.kernels, sweep.gpu) for sweep in weights}
    shapes = list(dict.fromkeys(sweep.shape for sweep in weights))
    losses = np.zeros(len(_TREE_COUNTS))
    for fold in range(min(len(shapes), _MOST_FOLDS) if len(shapes) > 1 else 0):
        left_out = [sweep for sweep in weights if sweep.shape in shapes[fold::_MOST_FOLDS]]
        booster = _boost([sweep for sweep in weights if sweep not in left_out], simulations, weights, _TREE_COUNTS[-1])
        for sweep in left_out:
            losses += weights[sweep].sum() * _regrets(booster, simulations[sweep], sweep)
    booster = _boost(list(weights), simulations, weights, _TREE_COUNTS[losses.argmin()])
    return forest_of(booster, tuple(next(iter(simulations.values())).features), _DEPTH)


def _boost(
    sweeps: Sequence[Sweep], simulations: dict[Sweep, Simulation], weights: dict[Sweep, np.ndarray], trees: int
) -> xgboost.Booster:
    """Only the order within a sweep is learnt, so its mean error is taken off."""
    errors = [np.log(sweep.seconds / simulations[sweep].seconds) for sweep in sweeps]
    labels = [error - np.average(error, weights=weights[sweep]) for error, sweep in zip(errors, sweeps, strict=True)]
    weight = np.concatenate([weights[sweep] for sweep in sweeps])
    examples = xgboost.DMatrix(
        np.concatenate([simulations[sweep].feature_matrix for sweep in sweeps]),
        np.clip(np.concatenate(labels), -_LARGEST_ERROR, _LARGEST_ERROR),
        weight=weight / weight.mean(),
        nthread=1,
    )
    return xgboost.train(_SETTINGS, examples, trees)


def _regrets(booster: xgboost.Booster, simulation: Simulation, sweep: Sweep) -> np.ndarray:
    """One for each of the counts of trees."""
    corrections = (booster.inplace_predict(simulation.feature_matrix, iteration_range=(0, n)) for n in _TREE_COUNTS)
    scores = (np.log(simulation.seconds) + correction for correction in corrections)
    return np.array([sum(regret(score, sweep.seconds, choices) for choices in CHOICES) for score in scores])


def forest_of(booster: xgboost.Booster, feature_names: tuple[str, ...], depth: int) -> Forest:
    """XGBoost's trees, each filled out to `depth`: an early leaf is copied to both of its children."""
    trees = [json.loads(tree) for tree in booster.get_dump(dump_format="json")]
    features, thresholds, leaves = [], [], []
    for tree in trees:
        inner, level = [], [tree]
        for _ in range(depth):
            inner += level
            level = [child for node in level for child in node.get("children", (node, node))]
        features.append([int(node.get("split", "f0")[1:]) for node in inner])
        thresholds.append([node.get("split_condition", 0) for node in inner])
        leaves.append([round(node["leaf"], 6) for node in level])
    return Forest(feature_names, np.array(features), np.array(thresholds), np.array(leaves))
