"""What attention computes, in NumPy and float64, and how far from it a right kernel may land."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tcsched._workloads.attention.tiles import QueryTiles, coordinates_of
from tcsched._workloads.attention.workload import LENGTHS, OUT_RANGE, OUT_SCALE, SMALL_SOFT_CAP, STARTS, Attention
from tcsched._workloads.records import TensorSpec
from tcsched._workloads.reference import Range, Reference, Shape, rounded

_ACCUMULATOR_ERROR = 2.0**-20  # per unit of √terms × Σ|terms|, as for a GEMM
_SCALING_ERROR = 2.0**-21  # of a score, from its scale and the change to base 2
_TANH_ERROR = 2.0**-21  # absolute under a small soft cap, and relative under a large one
_EXPONENTIAL_ERROR = 2.0**-16  # of a probability: ex2.approx, and the rounding of its argument
_FLOAT16_ROUNDING = 2.0**-11
_FLOAT16_UNDERFLOW = 2.0**-23  # half a subnormal's step, beside a greatest probability of at least 1/4
_NEGLIGIBLE = 110.0  # a score this far below its row's greatest has a probability of zero in float32
_SCORES_AT_ONCE = 2**18
# The sample scores' standard deviation. A few keys then carry each row, so that a wrong key is not averaged away.
_SCORE_SPREAD = 2.0
_MASKED_SHARE = 0.25
_SAMPLE_FACTORS = 20, 90  # which spread the samples' outputs over int8, and saturate a few


class AttentionReference(Reference[Attention]):
    def sample_values(
        self, tensor: TensorSpec, shape: Shape, generator: np.random.Generator, *, exact: bool
    ) -> np.ndarray:
        if tensor.name in (LENGTHS, STARTS):
            return _sample_bounds(tensor.name, shape, self.workload.seq_kv, generator, is_full=not exact)
        if tensor.name == OUT_SCALE:
            return generator.uniform(*_SAMPLE_FACTORS, shape).astype(np.float32)
        if tensor.name == OUT_RANGE:
            return np.array([generator.integers(-40, 40), *((-100, 90) if exact else (-128, 127))], np.int8)
        values = (
            generator.integers(-3, 4, shape, dtype=np.int8) if exact else generator.standard_normal(shape, np.float32)
        )
        if tensor.name == "mask":
            keys = tensor.shape_at(self.workload.extents)[-1]
            return _sample_mask(tensor.dtype, values, keys, generator, has_padding=exact)
        if tensor.name == "filled":
            return generator.random(shape, np.float32) < _MASKED_SHARE
        if tensor.name == "q" and not exact:
            spread = abs(self.workload.score_scale) * math.sqrt(self.workload.head_dim)
            values = values * (_SCORE_SPREAD / min(max(spread, 2**-6), 2**6))
        return values.astype(tensor.dtype)

    def output(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        workload = self.workload
        value, _ = _rows(workload, inputs, rows := _every_row(workload), exact=True)
        return _stored(workload, inputs, rows, value).reshape(workload.output_shape)

    def allowed_range(self, inputs: Sequence[np.ndarray], *, exact: bool) -> Range:
        workload = self.workload
        low, high = _allowed_rows(workload, inputs, _every_row(workload), exact=exact)
        return low.reshape(workload.output_shape), high.reshape(workload.output_shape)

    def allowed_range_at(self, inputs: Sequence[np.ndarray], points: np.ndarray, *, exact: bool) -> Range:
        workload = self.workload
        rows, which = np.unique(points // workload.value_dim, return_inverse=True)
        low, high = _allowed_rows(workload, inputs, rows, exact=exact)
        return low[which, points % workload.value_dim], high[which, points % workload.value_dim]

    def sample_points(self, side: int, seed: int) -> np.ndarray:
        workload = self.workload
        generator = np.random.default_rng(seed)

        def spread(count: int) -> np.ndarray:
            return np.union1d(generator.choice(count, min(count, max(side - 2, 0)), replace=False), [0, count - 1])

        rows = spread(workload.b * workload.heads * workload.seq_q)
        return (rows[:, None] * workload.value_dim + spread(workload.value_dim)).ravel()

    def tiles(self, config: Mapping[str, Any]) -> QueryTiles:
        return QueryTiles(self.workload, config)


def _sample_mask(
    dtype: str, values: np.ndarray, keys: int, generator: np.random.Generator, *, has_padding: bool
) -> np.ndarray:
    draws = generator.random(values.size, np.float32)
    if has_padding:  # whole tiles to skip. They lie in the middle, so that the ragged end still counts
        draws[keys // 8 : keys * 5 // 8] *= _MASKED_SHARE
    if values.size >= 4 * keys:
        draws[keys : 2 * keys + keys * 3 // 4] = 0  # a row with no keys, and one whose first tiles have none
    draws = draws.reshape(values.shape)
    if dtype == "bool":
        return draws >= _MASKED_SHARE
    masked = np.where(draws < _MASKED_SHARE / 2, -np.inf, np.finfo(dtype).min)
    return np.where(draws < _MASKED_SHARE, masked, values).astype(dtype)


def _sample_bounds(name: str, shape: Shape, keys: int, generator: np.random.Generator, *, is_full: bool) -> np.ndarray:
    """Kernels are timed on a full cache. Otherwise every second sequence may be empty, or out of range."""
    if is_full:
        return np.full(shape, keys if name == LENGTHS else 0, np.int32)
    low, high = ((keys + 1) // 2, max(keys - 1, 1)) if name == LENGTHS else (keys // 8, keys // 3)
    bounds, int32 = generator.integers(low, high + 1, shape, np.int32), np.iinfo(np.int32)
    unusual = [int32.min, -1, 0, 1, keys // 4, keys, keys + 1, int32.max]
    bounds[1::2] = generator.choice(unusual, len(bounds) // 2)
    return bounds


def _every_row(workload: Attention) -> np.ndarray:
    return np.arange(workload.b * workload.heads * workload.seq_q)


def _allowed_rows(workload: Attention, inputs: Sequence[np.ndarray], rows: np.ndarray, *, exact: bool) -> Range:
    value, error = _rows(workload, inputs, rows, exact=exact)
    low, high = (_stored(workload, inputs, rows, end) for end in (value - error, value + error))
    return (np.minimum(low, high), np.maximum(low, high)) if workload.quantization else (low, high)


def _stored(workload: Attention, inputs: Sequence[np.ndarray], rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """These rows' values in the output's dtype. In int8, a NaN becomes the zero point."""
    if workload.quantization:
        factors, (zero_point, low, high) = inputs[-2:]
        _, head, _ = coordinates_of(workload, rows)
        values = np.clip(np.rint(np.nan_to_num(values * factors[head])) + zero_point, low, high)
    return rounded(values, workload.out)


def _rows(
    workload: Attention, inputs: Sequence[np.ndarray], rows: np.ndarray, *, exact: bool
) -> tuple[np.ndarray, np.ndarray]:
    """These rows of the output before their rounding, and the bound on their error."""
    views = (operand.view(tensor) for operand, tensor in zip(workload.operands, inputs, strict=False))
    q, k, v = (np.broadcast_to(view, (workload.b, *view.shape[1:])) for view in views)
    batch, head, query = coordinates_of(workload, rows)
    named = {tensor.name: array for tensor, array in zip(workload.inputs, inputs, strict=True)}
    all_masks = [np.broadcast_to(named[each.name], (*q.shape[:3], workload.seq_kv)) for each in workload.masks]
    value, error = np.empty((2, len(rows), workload.value_dim))
    key_head = batch * workload.kv_heads + head // workload.group
    order = np.argsort(key_head, kind="stable")
    for sharing in np.split(order, np.flatnonzero(np.diff(key_head[order])) + 1):
        sequence, kv_head = divmod(key_head[sharing[0]], workload.kv_heads)
        bounds = {tensor.name: named[tensor.name][sequence] for tensor in workload.key_bounds}
        places = np.arange(workload.seq_kv)[:, None]
        is_live = (bounds.get(STARTS, 0) <= places) & (places < bounds.get(LENGTHS, workload.seq_kv))
        keys, values = (np.where(is_live, x[sequence, kv_head], 0).astype(np.float64) for x in (k, v))
        step = max(1, _SCORES_AT_ONCE // workload.seq_kv)
        for part in np.split(sharing, range(step, len(sharing), step)):
            where = batch[part], head[part], query[part]
            masks, visible = [each[where] for each in all_masks], workload.visible_keys(query[part, None], **bounds)
            scores = _scores(workload, q[where].astype(np.float64), keys, masks, visible, exact=exact)
            value[part], error[part] = _weighted_sums(*scores, values, np.nan if workload.empty_rows == "nan" else 0)
    return value, error


def _scores(
    workload: Attention, q: np.ndarray, k: np.ndarray, masks: Sequence[np.ndarray], visible: Range, *, exact: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The masked scores, and the bound on each one's error."""
    scores = workload.score_scale * (q @ k.T)
    error = _SCALING_ERROR * abs(scores)
    if not exact:
        growth = math.sqrt(workload.head_dim) + 4
        error += growth * _ACCUMULATOR_ERROR * abs(workload.score_scale) * (abs(q) @ abs(k).T)
    if cap := workload.soft_cap:  # tanh is steepest at zero, so an error toward zero moves it most
        scores, reach = cap * np.tanh(scores / cap), cap * np.tanh((abs(scores) - error) / cap)
        error = abs(scores) - reach + _TANH_ERROR * (cap if cap <= SMALL_SOFT_CAP else 2 * abs(scores))
    mask = masks[0] if masks else None
    if workload.masked_fill:
        scores, error = (np.where(masks[1], 0, each) for each in (scores, error))
    keys, (first, end) = np.arange(workload.seq_kv), visible
    attends = (first <= keys) & (keys < end)
    if mask is not None and mask.dtype == bool:
        attends &= mask
    elif mask is not None:
        # The sum is a float32, as in PyTorch. So finfo.min absorbs a score, and its error too.
        attends &= mask != -np.inf
        sums = scores + np.where(attends, mask, 0)
        low, scores, high = (rounded(sums + side * error, "float32").astype(np.float64) for side in (-1, 0, 1))
        error = np.maximum(high - scores, scores - low)
    if workload.nan_rows == "zero":
        attends &= (~attends | (scores < np.inf)).all(axis=1, keepdims=True)
    return np.where(attends, scores, -np.inf), error


def _weighted_sums(
    scores: np.ndarray, score_error: np.ndarray, v: np.ndarray, if_empty: float
) -> tuple[np.ndarray, np.ndarray]:
    top = scores.argmax(axis=1)[:, None]
    greatest = np.take_along_axis(scores, top, axis=1)
    is_empty = greatest == -np.inf
    shifted = scores - np.where(is_empty, 0, greatest)
    weights = np.exp(shifted)
    total = np.where(is_empty, 1, weights.sum(axis=1, keepdims=True))
    probabilities = weights / total

    # If each score that matters moves by at most d, each probability moves by a factor of at most exp(2d). They still
    # sum to 1, so what another key gains the top one loses: a row that one key dominates stays exact, whatever d is.
    matters = shifted + score_error + np.take_along_axis(score_error, top, axis=1) > -_NEGLIGIBLE
    shift = 2 * (score_error.max(axis=1, keepdims=True, where=matters, initial=0) + _EXPONENTIAL_ERROR)
    highest = np.exp(np.minimum(shifted + shift - np.log(total), 0))
    moved = np.maximum(highest - probabilities, -np.expm1(-shift) * probabilities)
    np.put_along_axis(moved, top, 0, axis=1)
    from_scores = moved @ abs(v) + moved.sum(axis=1, keepdims=True) * abs(v[top[:, 0]])

    # The probabilities are rounded to float16, and both their sum and the second matmul are accumulated in float32.
    relative = _FLOAT16_ROUNDING + 2 * (math.sqrt(len(v)) + 4) * _ACCUMULATOR_ERROR
    from_rounding = (relative * highest + np.minimum(highest, _FLOAT16_UNDERFLOW)) @ abs(v)
    return np.where(is_empty, if_empty, probabilities @ v), from_scores + from_rounding
