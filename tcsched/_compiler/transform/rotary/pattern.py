"""Reading the formulas of a projection's columns as a rotary embedding."""

from dataclasses import dataclass

import numpy as np

from tcsched._base.errors import Refused
from tcsched._compiler.transform.rotary.formulas import NO_TERM, NONE, plain_columns
from tcsched._workloads.gemm.rotary import HALVES, INTERLEAVED, Rotary


@dataclass(frozen=True, eq=False)
class Pattern:
    """The tensors of a rotary embedding, as numbers of the operands' elements."""

    rotary: Rotary
    cos: np.ndarray  # terms, whose signs belong to the tensor
    sin: np.ndarray
    norm_weights: np.ndarray  # for a query and for a key

    def formulas(self) -> np.ndarray:
        """Of every column."""
        rotary = self.rotary
        array = plain_columns(np.arange(rotary.all_heads * rotary.head_dim).reshape(rotary.all_heads, -1))
        heads = array[: rotary.rotated_heads]
        if rotary.head_norm is not None:
            heads["first"]["span"], heads["first"]["epsilon"] = rotary.head_dim, rotary.head_norm
            heads["first"]["weight"] = self.norm_weights.repeat([rotary.heads, rotary.heads_kv], axis=0)
        rotated = heads[:, : rotary.rotary_dim]
        rotated["second"] = rotated["first"][:, rotary.partners]
        for name, term in (("first", self.cos), ("second", self.sin)):
            rotated[name]["factor"], rotated[name]["sign"] = term["factor"], term["sign"]
        return array.reshape(-1)


def is_finished(array: np.ndarray) -> bool:
    """Whether each formula could be a column of the result: a sum of two products, or a column with no factor."""
    first = array["first"]
    return bool(((array["second"] != NO_TERM) | ((first["factor"] == NONE) & (first["sign"] == 1))).all())


def with_own_column_first(array: np.ndarray) -> np.ndarray:
    """Formulas in a row, of which each sum is taken to stand for one column of its pair, with that column's term first.

    Either choice gives the same values, but only one leaves the columns where they were. That is the one in which the
    earlier sum of a pair stands for its earlier column.
    """
    flat = array.reshape(-1).copy()
    sums = np.flatnonzero(flat["second"] != NO_TERM)
    first, second = flat["first"][sums], flat["second"][sums]
    is_earlier = np.zeros(len(sums), bool)
    is_earlier[np.unique(np.minimum(first["column"], second["column"]), return_index=True)[1]] = True
    is_swapped = is_earlier != (first["column"] < second["column"])
    flat["first"][sums], flat["second"][sums] = np.where(is_swapped, second, first), np.where(is_swapped, first, second)
    return flat.reshape(array.shape)


def read_pattern(formulas: np.ndarray, width: int) -> Pattern | None:
    """`formulas` are all that the model needs of a projection of this width, and must include each column."""
    by_column = plain_columns(np.full(width, NONE))
    by_column[formulas["first"]["column"]] = formulas
    if not np.array_equal(by_column[formulas["first"]["column"]], formulas):
        return None  # a column is needed in two forms
    for head_dim in (size for size in range(2, width // 3 + 1, 2) if width % size == 0):
        pattern = _guess(by_column.reshape(-1, head_dim))
        if pattern and np.array_equal(pattern.formulas(), by_column):
            return pattern
    return None


def _guess(heads: np.ndarray) -> Pattern | None:
    """From the first query and the last key."""
    rotates = heads["second"] != NO_TERM
    rotary_dim, rotated_heads = int(rotates[0].sum()), int(rotates[:, 0].sum())
    query, key, heads_kv = heads[0], heads[rotated_heads - 1], len(heads) - rotated_heads
    if not 0 < heads_kv < rotated_heads:
        return None
    try:
        rotary = Rotary(
            pairs=INTERLEAVED if query[0]["second"]["column"] == 1 else HALVES,
            heads=rotated_heads - heads_kv,
            heads_kv=heads_kv,
            head_dim=len(query),
            rotary_dim=rotary_dim,
            head_norm=float(query[0]["first"]["epsilon"]) if query[0]["first"]["span"] else None,
        )
    except Refused:
        return None
    norm_weights = np.stack([query["first"]["weight"], key["first"]["weight"]])
    if ((norm_weights == NONE) != (norm_weights[:, :1] == NONE)).any():
        return None  # only a part of a head has weights
    return Pattern(rotary, query["first"][:rotary_dim], query["second"][:rotary_dim], norm_weights)
