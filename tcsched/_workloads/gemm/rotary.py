"""What follows a merged projection of queries, keys and values: their rotary embedding, and the write to a KV cache."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._base.errors import Refused, unknown
from tcsched._base.sizes import Size
from tcsched._workloads.keys import Reader, read_integer, read_integers
from tcsched._workloads.records import TensorSpec, check_extents

HALVES, INTERLEAVED = "halves", "interleaved"
HEADS_FIRST, POSITIONS_FIRST = "BHSD", "BSHD"
CACHES = ("key_cache", "value_cache")
SEQUENCES = "sequences"  # the run-time extent that a cache may have
LAUNCH_SUFFIX = "_rotary"  # of the name of a launch that does nothing else
_LONGEST_VECTOR, _MOST_VECTORS = 8, 32  # A head is held by the lanes of one warp, with up to 16 bytes each.


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """A row of the output is `heads` queries, then `heads_kv` keys, and as many values."""

    pairs: str  # which two columns of a head rotate together
    heads: int
    heads_kv: int
    head_dim: int
    rotary_dim: int  # the columns of a head, from its first, that rotate
    head_norm: float | None = None  # the epsilon of an RMS norm of each query and key, which comes first
    cache: tuple[int, ...] = ()  # its sequences, and the positions of each
    cache_layout: str = HEADS_FIRST

    def __post_init__(self) -> None:
        if self.pairs not in (HALVES, INTERLEAVED):
            raise Refused(unknown("rotary embedding", self.pairs, (HALVES, INTERLEAVED)))
        if self.cache_layout not in (HEADS_FIRST, POSITIONS_FIRST):
            raise Refused(unknown("cache_layout", self.cache_layout, (HEADS_FIRST, POSITIONS_FIRST)))
        if self.rotary_dim % 2 or not 2 <= self.rotary_dim <= self.head_dim:
            raise Refused(f"rotary_dim={self.rotary_dim} must be even, and from 2 to the head size, {self.head_dim}.")
        if self.head_dim % 2 or self.head_dim > self.vector * _MOST_VECTORS:
            raise Refused(
                f"with rotary_dim={self.rotary_dim}, the head size must be even and at most "
                f"{self.vector * _MOST_VECTORS}, not {self.head_dim}."
            )
        if self.head_norm is not None and not 0 <= self.head_norm <= float(np.finfo(np.float32).max):
            raise Refused(f"head_norm={self.head_norm} is an epsilon, which is finite and not negative.")
        if len(self.cache) not in (0, 2) or (not self.cache and self.cache_layout != HEADS_FIRST):
            raise Refused("a cache is given as its sequences and the positions of each, such as cache=1x2048.")
        if self.cache:
            check_extents(cache=min(self.cache))
            check_extents(cache=self.slots)

    @property
    def rotated_heads(self) -> int:
        return self.heads + self.heads_kv

    @property
    def all_heads(self) -> int:
        return self.heads + 2 * self.heads_kv

    @property
    def slots(self) -> int:
        """The rows that a cache has room for. Slot `s * positions + p` is position p of sequence s."""
        return math.prod(self.cache)

    @property
    def vector(self) -> int:
        """How many neighbouring columns always rotate alike, and have neighbouring partners."""
        run = self.rotary_dim // 2 if self.pairs == HALVES else self.rotary_dim
        return math.gcd(_LONGEST_VECTOR, run, self.head_dim)

    @property
    def partners(self) -> np.ndarray:
        """For each column that rotates, the other of its pair."""
        columns = np.arange(self.rotary_dim)
        return (columns + self.rotary_dim // 2) % self.rotary_dim if self.pairs == HALVES else columns ^ 1

    @property
    def signs(self) -> np.ndarray:
        """Column j becomes x[j] * cos[j] + signs[j] * x[partners[j]] * sin[j]."""
        return np.sign(np.arange(self.rotary_dim) - self.partners)

    def tensors(self, rows: Size, sequences: Size) -> tuple[TensorSpec, ...]:
        tensors = [TensorSpec(name, (rows, self.rotary_dim), "float32") for name in ("cos", "sin")]
        if self.head_norm is not None:
            tensors.append(TensorSpec("head_norm_weight", (2, self.head_dim), "float32"))
        if self.cache:
            sizes = {"B": sequences, "H": self.heads_kv, "S": self.cache[1], "D": self.head_dim}
            shape = tuple(sizes[letter] for letter in self.cache_layout)
            tensors += [TensorSpec("slots", (rows,), "int64"), *(TensorSpec(name, shape, "float16") for name in CACHES)]
        return tuple(tensors)

    def spec_keys(self) -> dict[str, object]:
        keys = {
            "rotary": self.pairs,
            "heads": self.heads,
            "heads_kv": self.heads_kv if self.heads_kv != self.heads else None,
            "rotary_dim": self.rotary_dim if self.rotary_dim != self.head_dim else None,
            "head_norm": None if self.head_norm is None else str(np.float32(self.head_norm)),
            "cache": "x".join(map(str, self.cache)) or None,
            "cache_layout": self.cache_layout if self.cache_layout != HEADS_FIRST else None,
        }
        return {key: value for key, value in keys.items() if value is not None}


def _read_epsilon(key: str, text: str) -> float:
    try:
        with np.errstate(over="ignore"):
            return float(np.float32(text))
    except ValueError:
        raise Refused(f"{key} needs a number, not {text[:40]!r}.") from None


ROTARY_KEYS: dict[str, Reader] = {
    "rotary": lambda _, text: text.lower(),
    **dict.fromkeys(("heads", "heads_kv", "rotary_dim"), read_integer),
    "head_norm": _read_epsilon,
    "cache": read_integers,
    "cache_layout": lambda _, text: text.upper(),
}


def with_rotary_gathered(keys: dict[str, Any]) -> dict[str, Any]:
    """The fields of a dense with these spec keys, of which those of a rotary embedding become one."""
    own = {key: value for key, value in keys.items() if key in ROTARY_KEYS}
    if not own:
        return keys
    if "rotary" not in own or "heads" not in own:
        raise Refused(f"{next(iter(own))} is a key of a rotary embedding, which needs both rotary and heads.")
    heads, heads_kv = own["heads"], own.setdefault("heads_kv", own["heads"])
    check_extents(heads=heads, heads_kv=heads_kv)
    head_dim, left_over = divmod(keys["n"], heads + 2 * heads_kv)
    if left_over:
        raise Refused(f"n={keys['n']} does not divide into {heads} queries, {heads_kv} keys and {heads_kv} values.")
    own.setdefault("rotary_dim", head_dim)
    rotary = Rotary(pairs=own.pop("rotary"), head_dim=head_dim, **own)
    return {key: value for key, value in keys.items() if key not in ROTARY_KEYS} | {"rotary": rotary}
