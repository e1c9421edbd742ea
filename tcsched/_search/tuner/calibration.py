"""A Gaussian process over the cost model's errors on one workload.

Boosted trees only interpolate, and give no variance. This treats each physical constant as uncertain, so a few
trials correct every config that depends on it, and its variance says where a trial would teach the most.
"""

import numpy as np

# Standard deviations, in logarithms of seconds, of what the model may have wrong:
_LEVEL = 1.0  # all configs alike
_CONSTANT = 1.0  # for each factor of e that a physical constant moves the time by
_SLOPE = 0.4  # the size of its differences
_KNOB = 0.03  # for each step of a knob
_LOCAL = 0.1  # something that only configs a few steps apart share, as the compiler's choices are
_LOCAL_STEPS = 4.0
_LARGEST_DIFFERENCE = 1.5
# A timing's own noise. The model is also rougher on slow configs, which must not pull it away from the fast ones.
_NOISE = 0.025
_NOISE_PER_SLOWDOWN = 0.15
# The cost grows with the square of the trials taken in, and by then the trees have enough to go on.
MOST_OBSERVATIONS = 128


class Prior:
    """How the errors of a space's configs vary together."""

    def __init__(self, estimates: np.ndarray, sensitivities: np.ndarray, points: np.ndarray) -> None:
        self._steps = np.stack([_steps_along(knob) for knob in points.T])
        slowdowns = np.minimum(estimates - estimates.min(), _LARGEST_DIFFERENCE)
        self._basis = np.vstack(
            [
                np.full(len(estimates), _LEVEL),
                _CONSTANT * sensitivities,
                _SLOPE * slowdowns,
                _KNOB * (self._steps - self._steps.mean(axis=1, keepdims=True)),
            ]
        )
        self.variance = np.square(self._basis).sum(axis=0) + _LOCAL**2

    def covariance_with(self, index: int) -> np.ndarray:
        distances = np.abs(self._steps - self._steps[:, index, None]).sum(axis=0)
        return self._basis[:, index] @ self._basis + _LOCAL**2 * np.exp(-distances / _LOCAL_STEPS)


class Posterior:
    """The mean and the variance of each config's error, as trials are taken in one by one."""

    def __init__(self, prior: Prior, mean: np.ndarray) -> None:
        self.mean, self._variance, self._prior = mean.copy(), prior.variance.copy(), prior
        self._factors = np.empty((2 * MOST_OBSERVATIONS, len(mean)))  # rows of a Cholesky factor
        self._count = 0

    @property
    def standard_deviation(self) -> np.ndarray:
        return np.sqrt(np.maximum(self._variance, 0))

    def observe(self, index: int, error: float, slowdown: float) -> None:
        """`slowdown` is the logarithm of this trial's time over the best one's."""
        if self._count == len(self._factors):
            return
        earlier = self._factors[: self._count]
        scale = np.hypot(self.standard_deviation[index], _NOISE + _NOISE_PER_SLOWDOWN * slowdown)
        factor = (self._prior.covariance_with(index) - earlier[:, index] @ earlier) / scale
        self.mean += factor * (error - self.mean[index]) / scale
        self._variance -= factor**2
        self._factors[self._count] = factor
        self._count += 1

    def count_as_tried(self, index: int) -> None:
        """A trial with no time, or none yet, moves no mean. It still makes its neighbours less worth exploring."""
        self.observe(index, self.mean[index], slowdown=0)


def _steps_along(logarithms: np.ndarray) -> np.ndarray:
    """A knob's values as steps: a doubling is one, and so is any wider gap between neighbouring values."""
    values, indices = np.unique(logarithms, return_inverse=True)
    return np.cumsum(np.minimum(np.diff(values, prepend=values[0]), 1))[indices]
