"""What a way of choosing loses against the best measured config."""

import math

import numpy as np

CHOICES = (1, 3)


def regret(scores: np.ndarray, seconds: np.ndarray, choices: int) -> float:
    """How much slower than the best is the best of the lowest-scored `choices`. Ties are averaged over."""
    choices = min(choices, len(scores))
    cut = np.sort(scores)[choices - 1]
    sure, tied = seconds[scores < cut], np.sort(seconds[scores == cut])
    drawn = choices - len(sure)
    chances = [math.comb(len(tied) - 1 - rank, drawn - 1) / math.comb(len(tied), drawn) for rank in range(len(tied))]
    return float(np.dot(chances, np.minimum(tied, sure.min(initial=np.inf))) / seconds.min() - 1)
