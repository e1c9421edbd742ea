"""The attention workload."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tcsched._base.dtypes import itemsize
from tcsched._base.errors import Refused, unknown
from tcsched._base.sizes import bind
from tcsched._workloads.attention.operands import HEADS_FIRST, Operand
from tcsched._workloads.records import TensorSpec, Workload, check_extents

TOP_LEFT, BOTTOM_RIGHT = ALIGNMENTS = ("top_left", "bottom_right")
MASK_DTYPES = ("bool", "float16", "float32")
MASK_AXES = "bhqk"
LENGTHS, STARTS = "lengths", "starts"
OUT_SCALE, OUT_RANGE = "out_scale", "out_range"
MAX_HEAD_DIM = 256
SOFT_CAPS = 2.0**-20, 2.0**30  # the least and the greatest
SMALL_SOFT_CAP = 64  # up to here, a kernel's tanh needs only a small absolute error
VECTOR = 8  # float16 values in one 16-byte copy
_OPERANDS = ("q", "k", "v")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True, kw_only=True)
class Attention(Workload):
    """The kernel takes `q`, `k`, `v`, and any `mask`, `filled`, `lengths` and `starts`.

    Parts of a merged projection each take it all. With lengths or starts, K and V are a cache of `seq_kv` rows, of
    which only each sequence's live ones are read. Its work and its bytes are counted as if all were live.

    With `out=int8` it also takes `out_scale` and `out_range`. They are tensors, so a model's layers share one kernel.
    """

    b: int
    heads: int
    seq_q: int
    seq_kv: int
    head_dim: int
    kv_heads: int = 0  # by default, heads. Head h reads the keys and values of h // (heads / kv_heads).
    value_dim: int = 0  # by default, head_dim
    scale: float | None = None  # rounded to float32; None is 1 / √head_dim
    causal: str = ""  # one of ALIGNMENTS: the corner of the scores through which the diagonal runs
    window: int = 0  # if given, a query sees only the keys that lie fewer than this many places from the diagonal
    soft_cap: float = 0.0  # if given, a scaled score s becomes soft_cap × tanh(s / soft_cap), before any mask
    mask: str = ""  # its dtype. True attends, and a real number is added to the scaled score.
    mask_axes: str = MASK_AXES  # the mask is [b, heads, seq_q, seq_kv], with 1 for each axis left out here
    masked_fill: bool = False  # if so, the mask replaces the score where the bool tensor `filled` is true
    lengths: bool = False  # if so, an int32 tensor has where each sequence's keys end, as does a bottom_right diagonal
    starts: bool = False  # if so, an int32 tensor has each sequence's first key
    empty_rows: str = "zero"  # or "nan": the result for a query that may attend to no key
    nan_rows: str = "nan"  # or "zero": the probabilities of a query with a NaN or +∞ among its scores
    layout: tuple[str, ...] = (HEADS_FIRST,) * 4  # of q, k, v and out
    pitch: tuple[int, ...] = (0, 0, 0)  # of q, k and v; 0 for a tensor of its own
    offset: tuple[int, ...] = (0, 0, 0)
    broadcast: tuple[str, ...] = ()  # those of q, k and v whose batch is 1

    DYNAMIC_KEYS = ("b", "seq_q", "seq_kv")

    def __post_init__(self) -> None:
        self._check_names()
        canonical = {
            "kv_heads": self.kv_heads or self.heads,
            "value_dim": self.value_dim or self.head_dim,
            "scale": self._canonical_scale(),
            "soft_cap": self._canonical_soft_cap(),
            "mask_axes": "".join(axis for axis in MASK_AXES if axis in self.mask_axes),
            "broadcast": tuple(name for name in _OPERANDS if name in self.broadcast),
        }
        for key, count in (("layout", 4), ("pitch", 3), ("offset", 3)):
            values = tuple(getattr(self, key))
            if len(values) not in (1, count):
                raise Refused(f"{key} takes one value, or one for each of {', '.join((*_OPERANDS, 'out')[:count])}.")
            canonical[key] = values * (count // len(values))
        for key, value in canonical.items():
            object.__setattr__(self, key, value)
        super().__post_init__()

    def _check_names(self) -> None:
        if self.causal and self.causal not in ALIGNMENTS:
            raise Refused(unknown("causal alignment", self.causal, ALIGNMENTS))
        for key in ("empty_rows", "nan_rows"):
            if getattr(self, key) not in ("zero", "nan"):
                raise Refused(f"{key}={getattr(self, key)} must be zero or nan.")
        if (self.nan_rows, self.empty_rows) == ("zero", "nan"):
            raise Refused("nan_rows=zero needs empty_rows=zero, since a row with no keys has NaN probabilities too.")
        if self.masked_fill and not self.adds_mask:
            raise Refused("masked_fill=1 needs a mask of real numbers, as in mask=float32.")
        if not set(self.mask_axes) <= set(MASK_AXES):
            raise Refused(f"mask_axes={self.mask_axes} must be letters of {MASK_AXES}: batch, heads, queries, keys.")
        if not self.mask and set(self.mask_axes) != set(MASK_AXES):
            raise Refused("mask_axes needs a mask. Give its dtype, as in mask=bool.")
        if not set(self.broadcast) < set(_OPERANDS):
            raise Refused(f"broadcast={'+'.join(self.broadcast)} must name one or two of q, k and v.")

    def _canonical_scale(self) -> float | None:
        check_extents(head_dim=self.head_dim)
        if self.scale is None:
            return None
        if not abs(self.scale) <= _FLOAT32_MAX:
            raise Refused(f"scale={self.scale} must be finite in float32.")
        rounded = np.float32(self.scale + 0.0)
        return None if rounded == np.float32(self.head_dim**-0.5) else float(rounded)

    def _canonical_soft_cap(self) -> float:
        least, greatest = SOFT_CAPS
        if self.soft_cap and not least <= self.soft_cap <= greatest:
            raise Refused(f"soft_cap={self.soft_cap} must be from {least:.2g} to {greatest:.2g}, or 0 for none.")
        if self.soft_cap and abs(self.score_scale) / self.soft_cap > _FLOAT32_MAX / 4:
            raise Refused(f"scale={self.scale} divided by soft_cap={self.soft_cap} is too large for float32.")
        return float(np.float32(self.soft_cap + 0.0))

    def _check_shape(self) -> None:
        check_extents(window=self.window or 1)
        check_extents(**{key: getattr(self, key) for key in (*self.DYNAMIC_KEYS, "heads", "kv_heads", "value_dim")})
        if self.heads % self.kv_heads:
            raise Refused(f"heads={self.heads} must be a multiple of kv_heads={self.kv_heads}.")
        check_extents(**{"b×heads×seq_q": self.b * self.heads * self.seq_q, "seq_q+seq_kv": self.seq_q + self.seq_kv})
        for operand in (*self.operands, self.result):
            operand.check()

    @property
    def op(self) -> str:
        return "attention"

    def _shape_keys(self) -> dict[str, object]:
        keys: dict[str, object] = {key: getattr(self, key) for key in ("b", "heads", "seq_q", "seq_kv", "head_dim")}
        texts_and_defaults = {
            "kv_heads": (self.kv_heads, self.heads),
            "value_dim": (self.value_dim, self.head_dim),
            "scale": (None if self.scale is None else str(np.float32(self.scale)), None),
            "causal": (self.causal, ""),
            "window": (self.window, 0),
            "soft_cap": (str(np.float32(self.soft_cap)).removesuffix(".0"), "0"),
            "mask": (self.mask, ""),
            "mask_axes": (self.mask_axes or "none", MASK_AXES),
            "masked_fill": (int(self.masked_fill), 0),
            "lengths": (int(self.lengths), 0),
            "starts": (int(self.starts), 0),
            "empty_rows": (self.empty_rows, "zero"),
            "nan_rows": (self.nan_rows, "nan"),
            "layout": (_joined(self.layout, "+"), HEADS_FIRST),
            "pitch": (_joined(self.pitch, "x"), "0"),
            "offset": (_joined(self.offset, "x"), "0"),
            "broadcast": ("+".join(self.broadcast), ""),
        }
        return keys | {key: text for key, (text, default) in texts_and_defaults.items() if text != default}

    @property
    def score_scale(self) -> float:
        return float(np.float32(self.head_dim**-0.5)) if self.scale is None else self.scale

    @property
    def group(self) -> int:
        """The heads that share one head of keys and values."""
        return self.heads // self.kv_heads

    @property
    def is_banded(self) -> bool:
        """Whether the keys that a query sees depend on its place."""
        return bool(self.causal or self.window)

    @property
    def adds_mask(self) -> bool:
        return self.mask not in ("", "bool")

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        """Q, K and V."""
        queries, keys = (self.heads, self.size("seq_q")), (self.kv_heads, self.size("seq_kv"))
        shapes = (*queries, self.head_dim), (*keys, self.head_dim), (*keys, self.value_dim)
        storage = zip(self.layout, self.pitch, self.offset, strict=False)
        return tuple(
            Operand(name, 1 if name in self.broadcast else self.size("b"), *shape, *stored)
            for name, shape, stored in zip(_OPERANDS, shapes, storage, strict=True)
        )

    @property
    def result(self) -> Operand:
        return Operand("out", self.size("b"), self.heads, self.size("seq_q"), self.value_dim, self.layout[3])

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        operands = (TensorSpec(operand.name, operand.shape, self.dtype) for operand in self.operands)
        return (*operands, *self.masks, *self.key_bounds, *self.quantization)

    @cached_property
    def quantization(self) -> tuple[TensorSpec, ...]:
        """For an int8 output: each channel's factor, and then the zero point, the least and the greatest value."""
        if self.out != "int8":
            return ()
        return TensorSpec(OUT_SCALE, (self.heads, self.value_dim), "float32"), TensorSpec(OUT_RANGE, (3,), "int8")

    @cached_property
    def key_bounds(self) -> tuple[TensorSpec, ...]:
        """The tensors that say which keys of each sequence are live."""
        return tuple(TensorSpec(name, (self.size("b"),), "int32") for name in (LENGTHS, STARTS) if getattr(self, name))

    @cached_property
    def masks(self) -> tuple[TensorSpec, ...]:
        if not self.mask:
            return ()
        sizes = zip(MASK_AXES, (self.size("b"), self.heads, self.size("seq_q"), self.size("seq_kv")), strict=True)
        mask = TensorSpec("mask", tuple(size if axis in self.mask_axes else 1 for axis, size in sizes), self.mask)
        return (mask, TensorSpec("filled", mask.shape, "bool")) if self.masked_fill else (mask,)

    @property
    def output_shape(self) -> tuple[Any, ...]:
        return self.result.shape

    @property
    def band(self) -> tuple[int, int]:
        """Query i sees key j if j − i is at least the first of these, and less than the second."""
        diagonal = self.seq_kv - self.seq_q if self.causal == BOTTOM_RIGHT else 0
        reach = self.window or self.seq_q + self.seq_kv
        return diagonal + 1 - reach, diagonal + (1 if self.causal else reach)

    def visible_keys(
        self, queries: np.ndarray, lengths: np.ndarray | None = None, starts: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first key that these queries see, masks aside, and the one after the last. By default all are live."""
        length = self.seq_kv if lengths is None else lengths.astype(np.int64)
        diagonal = queries + (length - self.seq_q if self.causal == BOTTOM_RIGHT else 0)
        reach, end = self.window or 2**32, np.clip(length, 0, self.seq_kv)
        start = 0 if starts is None else np.clip(starts, 0, end)
        return np.clip(diagonal + 1 - reach, start, end), np.clip(diagonal + (1 if self.causal else reach), start, end)

    @property
    def macs(self) -> int:
        def triangle(side: int) -> int:
            return math.comb(max(side + 1, 0), 2)

        def scores_below(bound: int) -> int:
            """Those with j − i < bound: a triangle, less its parts above the first query and past the last key."""
            corner = self.seq_q + bound - 1
            above, past = triangle(corner - self.seq_q), triangle(corner - self.seq_kv)
            return triangle(corner) - above - past + triangle(corner - self.seq_q - self.seq_kv)

        low, high = self.band
        return self.b * self.heads * (scores_below(high) - scores_below(low)) * (self.head_dim + self.value_dim)

    @property
    def operand_bytes(self) -> tuple[float, ...]:
        """What is read of Q, K and V. No query may see the keys outside a window."""
        first, end = self.visible_keys(np.array([0, self.seq_q - 1]))
        seen = int(end[1] - first[0]) / self.seq_kv if self.window else 1
        q, k, v = (bind(operand.elements, self.extents) * itemsize(self.dtype) for operand in self.operands)
        return q, seen * k, seen * v

    @property
    def least_bytes(self) -> float:
        return sum(self.operand_bytes) + sum(
            tensor.nbytes_at(self.extents) for tensor in (*self.inputs[3:], self.output)
        )

    def check_legality(self) -> str | None:
        if (self.dtype, self.accumulate) != ("float16", "float32"):
            return f"it takes float16 operands and accumulates in float32, not {self.dtype} and {self.accumulate}."
        if self.out not in ("float16", "float32", "int8"):
            return f"it gives float16, float32 or int8, not out={self.out}."
        if self.mask and self.mask not in MASK_DTYPES:
            return f"a mask is bool, float16 or float32, not {self.mask}."
        for key in ("head_dim", "value_dim"):
            if getattr(self, key) % VECTOR or getattr(self, key) > MAX_HEAD_DIM:
                return f"{key}={getattr(self, key)} must be a multiple of {VECTOR}, up to {MAX_HEAD_DIM}."
        if any(value % VECTOR for value in (*self.pitch, *self.offset)):
            return f"each pitch and offset must be a multiple of {VECTOR}, so that rows start at multiples of 16 bytes."
        return None

    def notes(self, config: Mapping[str, Any]) -> tuple[str, ...]:
        return *super().notes(config), "float16 probabilities"


def _joined(values: Sequence[object], separator: str) -> str:
    return separator.join(map(str, values if len(set(values)) > 1 else values[:1]))
