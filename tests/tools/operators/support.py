"""Small whole numbers, whose matmuls are exact, and plain references for them."""

import numpy as np

M, N, K = 24, 16, 32


def integers(*shape, dtype="float16", seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def matmul(x, w):
    return x.astype(np.float64) @ w.astype(np.float64).swapaxes(-1, -2)


def conv_nchw(x, w):
    """3×3, padded by 1."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.einsum("nchwrs,ocrs->nohw", np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)), w)
