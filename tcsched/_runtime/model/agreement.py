"""Comparing a compiled model with its source."""

from dataclasses import dataclass

import numpy as np

# The error allowed in an output as a whole, relative to its norm, by the narrowest dtype that the model computes in.
# With int8, one different rounding moves a value by a whole step, and later layers spread that.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2, "int8": 1e-1}
# No single element may be off by more than this many tolerances of the output's largest value.
_OUTLIER = 3


@dataclass(frozen=True)
class Summary:
    shape: list[int]
    nans: int
    infinities: int
    largest: float  # the largest finite magnitude

    @classmethod
    def of(cls, array: np.ndarray) -> "Summary":
        largest = float(abs(array[np.isfinite(array)]).max(initial=0))
        return cls(list(array.shape), int(np.isnan(array).sum()), int(np.isinf(array).sum()), largest)


@dataclass(frozen=True)
class Agreement:
    """How one tensor compares with the reference's."""

    name: str
    ok: bool
    mismatch: str | None  # the first that differs of "shape", "nans", "infinities" and "values"
    found: Summary
    wanted: Summary
    finite_error: float | None = None  # the relative error of the elements that are finite in both, if there are any
    # These three are None if the shapes, the NaNs or the infinities differ.
    relative_error: float | None = None
    largest_error: float | None = None
    cosine: float | None = None

    def how_it_differs(self) -> str:
        found, wanted = self.found, self.wanted
        if self.mismatch == "shape":
            return f"its shape is {tuple(found.shape)}, and should be {tuple(wanted.shape)}"
        if self.mismatch == "nans":
            has, should, kind = found.nans, wanted.nans, nans_text(found.nans)
        elif self.mismatch == "infinities":
            has, should, kind = found.infinities, wanted.infinities, infinities_text(found.infinities)
        else:
            return f"its relative error is {self.relative_error:.2g}, and its largest error {self.largest_error:.2g}"
        if has == should:
            return f"it has {kind}, as it should, but not the same ones"
        return f"it has {kind}, and should have {f'{should:,}' if should else 'none'}"


def nans_text(count: int) -> str:
    return f"{count:,} NaN{'s' * (count != 1)}"


def infinities_text(count: int) -> str:
    return f"{count:,} {'infinity' if count == 1 else 'infinities'}"


def compare(name: str, found: np.ndarray, wanted: np.ndarray, tolerance: float) -> Agreement:
    counts_exactly = wanted.dtype.kind == "b" or (wanted.dtype.kind in "iu" and wanted.itemsize > 1)
    identical = np.array_equal(found, wanted)
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    summaries = Summary.of(found), Summary.of(wanted)
    if found.shape != wanted.shape:
        return Agreement(name, False, "shape", *summaries)
    finite = np.isfinite(found) & np.isfinite(wanted)
    odd_found, odd_wanted, found, wanted = found[~finite], wanted[~finite], found[finite], wanted[finite]
    norms = [float(np.linalg.norm(values)) for values in (found - wanted, found, wanted)]
    relative_error = norms[0] / (norms[2] or norms[1] or 1)
    if not np.array_equal(odd_found, odd_wanted, equal_nan=True):
        mismatch = "infinities" if np.array_equal(np.isnan(odd_found), np.isnan(odd_wanted)) else "nans"
        return Agreement(name, False, mismatch, *summaries, relative_error if found.size else None)
    largest_error = float(abs(found - wanted).max(initial=0))
    cosine = float(found @ wanted) / (norms[1] * norms[2]) if all(norms[1:]) else float(not norms[0])
    near = relative_error <= tolerance and largest_error <= _OUTLIER * tolerance * summaries[1].largest
    ok = identical if counts_exactly else near
    figures = relative_error, relative_error, largest_error, cosine
    return Agreement(name, ok, None if ok else "values", *summaries, *figures)
