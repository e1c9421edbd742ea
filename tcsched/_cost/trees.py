"""Boosted trees as plain arrays, so that an estimate needs neither XGBoost nor a pickle."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Forest:
    """Full trees of one depth, a row each. Node i has children 2i + 1 (below its threshold) and 2i + 2."""

    feature_names: tuple[str, ...]
    features: np.ndarray
    thresholds: np.ndarray
    leaves: np.ndarray

    def predict(self, features: dict[str, np.ndarray]) -> np.ndarray:
        values = np.stack([features[name] for name in self.feature_names], axis=1).astype(np.float32)
        thresholds = self.thresholds.astype(np.float32)  # XGBoost compares in float32
        trees, inner_nodes = self.features.shape
        tree, sample = np.arange(trees), np.arange(len(values))[:, None]
        node = np.zeros((len(values), trees), int)
        for _ in range(inner_nodes.bit_length()):
            node = 2 * node + 1 + (values[sample, self.features[tree, node]] >= thresholds[tree, node])
        return self.leaves[tree, node - inner_nodes].sum(axis=1)
