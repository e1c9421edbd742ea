"""Comparing a compiled model with its source."""

from dataclasses import dataclass

import numpy as np

# The error allowed in an output as a whole, relative to its norm, by the narrowest dtype that the model computes in.
# With int8, one different rounding moves a value by a whole step, and later layers spread that.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2, "int8": 1e-1}
# No single element may be off by more than this many tolerances of the output's largest value.
_OUTLIER = 3


@dataclass(frozen=True)
class Agreement:
    """How one output compares with the reference's. The figures are None if the shapes or the NaNs differ."""

    name: str
    ok: bool
    relative_error: float | None
    largest_error: float | None
    cosine: float | None


def compare(name: str, found: np.ndarray, wanted: np.ndarray, tolerance: float) -> Agreement:
    if found.shape != wanted.shape:
        return Agreement(name, False, None, None, None)
    counts_exactly = wanted.dtype.kind == "b" or (wanted.dtype.kind in "iu" and wanted.itemsize > 1)
    identical = np.array_equal(found, wanted)
    found, wanted = found.astype(np.float64).ravel(), wanted.astype(np.float64).ravel()
    finite = np.isfinite(wanted)
    if not np.isfinite(found[finite]).all() or not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return Agreement(name, False, None, None, None)
    found, wanted = found[finite], wanted[finite]
    largest_error, largest = (float(abs(values).max(initial=0)) for values in (found - wanted, wanted))
    norms = [float(np.linalg.norm(values)) for values in (found - wanted, found, wanted)]
    relative_error = norms[0] / (norms[2] or norms[1] or 1)
    cosine = float(found @ wanted) / (norms[1] * norms[2]) if all(norms[1:]) else float(not norms[0])
    near = relative_error <= tolerance and largest_error <= _OUTLIER * tolerance * largest
    return Agreement(name, identical if counts_exactly else near, relative_error, largest_error, cosine)
