"""Attention, in the ways that models view, scale and mask it."""

import functools
import math
import random

import numpy as np
import torch
from tvm import relax

from tests.compiler.fallback.random_graphs import bounds, references
from tests.compiler.fallback.random_graphs.bounds import Bounded, moved
from tests.compiler.fallback.random_graphs.graph import require
from tests.compiler.fallback.random_graphs.operators import copy, transpose
from tests.compiler.passes.random_graphs import gemms
from tests.compiler.passes.random_graphs.steps import apply, astype, dynamic_slice, flatten, unflatten

op = relax.op
_SWAP_LENGTH_AND_HEADS = [0, 2, 1, 3]


def _finite_only(x):
    """Whether a NaN or an infinity in a hidden key or value reaches the result depends on the skipped tiles."""
    return Bounded(x.value, x.error.masked_fill(~x.value.isfinite(), math.inf))


def _scores(query, transposed_key):
    """The kernel multiplies them by the scale and by log2(e), in float32."""
    return bounds.inexact(gemms.product(_finite_only(query), _finite_only(transposed_key)), 2)


def _weighted(probabilities, value):
    return gemms.product(probabilities, _finite_only(value))


def _softmax(x):
    """A probability is greatest with its own score at its highest and the row's at their lowest.

    So a masked score's error, which may be huge, matters only where the whole row is masked.
    """
    centred = x.value - x.value.logsumexp(-1, keepdim=True)
    own = 4 * bounds.ULP * (centred.nan_to_num(0, 0, 0).abs() + x.magnitude * (x.error > 0))
    low, high = centred - x.finite_error - own, centred + x.finite_error + own
    value = x.value.softmax(-1)
    most, least = (
        (one - other.logsumexp(-1, keepdim=True)).exp().clamp(max=1) for one, other in ((high, low), (low, high))
    )
    error = (most - value).abs().maximum((value - least).abs()).nan_to_num()
    error = error.masked_fill(x.undecided.any(-1, keepdim=True), math.inf)
    return bounds.inexact(Bounded(value, error), 4 + x.value.shape[-1] / 2)


def _by_head(g, x, width):
    """From [batch, length, channels] to [batch, length, heads, width]."""
    return unflatten(g, astype(g, x, "float16" if g.precision == "int8" else g.dtype), 2, width)


def _operands(g, x):
    """Queries, keys and values as [batch, length, heads, width]. The last two may have fewer heads."""
    if x.dims[-1] in (8, 16, 32) and g.chance(0.35):
        return [_by_head(g, x, 8)] * 3
    width, heads = g.choice(8, 8, 8, 16, 16, 12), g.choice(1, 2, 2, 4)
    widths = [heads * width, *[g.choice(heads, heads, heads, max(heads // 2, 1)) * width] * 2]
    if g.chance(0.7):
        return [_by_head(g, each, width) for each in gemms.projections(g, x, widths)]
    batch = x.dims[0] if g.can_declare(x.dims[0]) and g.chance(0.8) else 1
    context = g.input([batch, g.length(1, 5, 16, 21), widths[1]], x.dtype)
    pair = gemms.projections(g, context, widths[1:]) if g.chance(0.5) else [context, g.input(context.dims, x.dtype)]
    return [_by_head(g, each, width) for each in (gemms.linear(g, gemms.operand(g, x), widths[0]), *pair)]


def _after_a_cache(g, key, value):
    dims = [key.dims[0], key.dims[1], g.length(3, 8, 8, 300), key.dims[3]]
    build, join = lambda *parts: op.concat(parts, 2), lambda *parts: torch.cat(parts, 2)
    return [copy(g, "concat", build, join, g.input(dims, each.dtype), each) for each in (key, value)]


def _with_heads(g, x, heads):
    times = heads // x.dims[1]
    if times == 1 or (x.dims[1] == 1 and g.chance(0.5)):
        return x
    if g.chance(0.5):
        return copy(g, "repeat", lambda x: op.repeat(x, times, 1), lambda x: x.repeat_interleave(times, 1), x)
    dims = [*x.dims[:2], times, *x.dims[2:]]
    build, stack = lambda x: op.broadcast_to(op.expand_dims(x, 2), dims), lambda x: torch.stack([x] * times, 2)
    return flatten(g, copy(g, "broadcast_to", build, stack, x), 1)


def _scaled_in_float32(g, x):
    """The scale brings a float32 tensor into float16's range, from far above or below."""
    size = g.choice(1e5, 1e5, 1e-7)
    far = apply(g, "multiply", astype(g, x, "float32"), g.run_time_scalar(size, "float32"))
    return astype(g, apply(g, "multiply", far, g.scalar(1 / size, "float32")), x.dtype)


def _scaled(g, x, factor):
    if g.chance(0.3):
        return apply(g, "divide", x, g.scalar(1 / factor, x.dtype))
    return apply(g, "multiply", *g.random.sample([x, g.scalar(factor, x.dtype)], 2))


def _apart(g):
    """Draws that leave the graph's own sequence as it is, on which the seeds of the planted faults depend."""
    return random.Random(hash(g.random.getstate()[1]))


def _causal(g, queries, keys):
    """A boolean triangle or band. Its diagonal starts at the top left, ends at the bottom right, or is one off."""
    from_the_end, shift = g.chance(0.4), g.choice(0, 0, 0, 0, 1, -1)
    window, reach = _apart(g).choice([(0, 0)] * 6 + [(1, 0), (3, 0), (8, 0), (3, 2), (4, 1)])

    def evaluate(run):
        rows, columns = g.sizes_of([queries, keys], run)
        diagonal = (columns - rows) * from_the_end + shift
        too_old = np.tri(rows, columns, diagonal - window, bool) & bool(window)
        return np.tri(rows, columns, diagonal + reach, bool) & ~too_old

    def build():
        first = (keys - queries if from_the_end else 0) + shift
        own, places = op.expand_dims(op.arange(first, first + queries, 1, "int64"), 1), op.arange(0, keys, 1, "int64")
        seen = op.less_equal(places, own + relax.const(reach, "int64") if reach else own)
        return op.logical_and(seen, op.less(own - places, relax.const(window, "int64"))) if window else seen

    if isinstance(queries, int) and isinstance(keys, int) and g.chance(0.7):
        return g.constant(evaluate(0))
    return g.add("causal", build, evaluate)


def _mask_dims(g, scores):
    """Mostly with the keys' axis, and with any of the others."""
    dims = [dim if g.can_declare(dim) and g.chance(0.5) else 1 for dim in scores.dims[:-1]]
    dims.append(scores.dims[-1] if g.can_declare(scores.dims[-1]) and g.chance(0.95) else 1)
    return dims[g.choice(0, 0, len(dims) - 2) :]


def _masked(g, scores, fill=None):
    dtype = scores.dtype
    if g.chance(0.15):
        return apply(g, g.choice("add", "add", "subtract"), scores, g.weight(_mask_dims(g, scores), dtype))
    attends = _causal(g, *scores.dims[-2:]) if g.chance(0.55) else g.input(_mask_dims(g, scores), "bool")
    fill = fill or g.choice(-math.inf, -math.inf, np.finfo(dtype).min, -1e4, -1e4, -3)
    if g.chance(0.35):
        return g.add("where", op.where, references.where, attends, scores, g.scalar(fill, dtype))
    if attends.name == "constant":
        addend = g.constant(np.where(attends.evaluate(0), 0, fill).astype(dtype))
    elif math.isfinite(fill) and g.chance(0.5):
        hides = apply(g, "subtract", g.scalar(1, dtype), astype(g, attends, dtype))
        addend = apply(g, "multiply", hides, g.scalar(fill, dtype))
    else:
        addend = g.add("where", op.where, references.where, attends, g.scalar(0, dtype), g.scalar(fill, dtype))
    return apply(g, "add", *g.choice((scores, addend), (scores, addend), (addend, scores)))


def _written_out(g, query, key, value):
    """The operands and the result are [batch, heads, length, width]."""
    heads, scale = query.dims[1], query.dims[3] ** -0.5
    key, value = (_with_heads(g, each, heads) for each in (key, value))
    is_flat = str(query.dims[:2]) == str(key.dims[:2]) == str(value.dims[:2]) and g.chance(0.2)  # as for torch.bmm
    if is_flat:
        query, key, value = (flatten(g, each, 0) for each in (query, key, value))
    scaling = g.choice("scores", "scores", "scores", "query", "both", "none", "float32", "huge", "huge", "run time")
    if scaling in ("query", "both"):
        query = _scaled(g, query, scale if scaling == "query" else scale**0.5)
        key = _scaled(g, key, scale**0.5) if scaling == "both" else key
    elif scaling == "float32":
        query, key = (_scaled_in_float32(g, query), key) if g.chance(0.7) else (query, _scaled_in_float32(g, key))
    is_wide = scaling == "huge" or g.chance(0.3)
    scores = gemms.matmul(g, query, gemms.swapped(g, key), "float32" if is_wide else None, _scores)
    if scaling in ("scores", "huge"):  # huge scores differ by more than a finite mask takes away
        scores = _scaled(g, scores, scale if scaling == "scores" else 4096)
    elif scaling == "run time":
        scores = apply(g, "multiply", scores, g.run_time_scalar(scale, scores.dtype))
    scores = astype(g, scores, "float32") if g.chance(0.2) else scores
    if size := _apart(g).choice([2, 50, 200] + [0] * 12):
        cap = g.scalar(size, scores.dtype)
        scores = apply(g, "multiply", apply(g, "tanh", apply(g, "divide", scores, cap)), cap)
    for _ in range(1 if scaling == "huge" else g.choice(0, 1, 1, 1, 2)):
        scores = _masked(g, scores, -1e4 if scaling == "huge" and g.chance(0.6) else None)
    scores = _scaled(g, scores, 0.5) if g.chance(0.1) else scores
    scores = astype(g, scores, "float32") if g.chance(0.2) else scores
    probabilities = astype(g, g.add("softmax", op.nn.softmax, _softmax, scores), value.dtype)
    result = gemms.matmul(g, probabilities, value, "float32" if g.chance(0.1) else None, _weighted)
    return unflatten(g, result, 0, heads) if is_flat else result


def _as_an_operator(g, query, key, value):
    """The operands and the result are [batch, length, heads, width]."""
    causal = g.choice(None, "TopLeft", "BottomRight" if str(query.dims[1]) == str(key.dims[1]) else None)
    scale, shape = g.choice(None, 0.25), [query.dims[0], query.dims[2], query.dims[1], key.dims[1]]
    biases = [g.weight(shape, query.dtype)] if all(map(g.can_declare, shape)) and g.chance(0.3) else []

    def evaluate(query, key, value, *biases):
        heads = query.value.shape[2]
        query, key, value = (
            moved(lambda x: x.transpose(1, 2).repeat_interleave(heads // x.shape[2], 1), each)
            for each in (query, key, value)
        )
        scores = _scores(query, moved(lambda x: x.mT, key))
        scores = references.step(torch.mul, scores, bounds.exact(scale or query.value.shape[-1] ** -0.5))
        scores = references.step(torch.add, scores, *biases) if biases else scores
        if causal:
            scores = references.where(bounds.exact(np.tri(*scores.value.shape[-2:])), scores, bounds.exact(-math.inf))
        return moved(lambda x: x.transpose(1, 2), _weighted(bounds.rounded(_softmax(scores), "float16"), value))

    g.illegal += 2 * (g.precision == "float32")
    return g.add(
        "attention",
        functools.partial(op.nn.attention, scale=scale, causal_mask=causal),
        evaluate,
        query,
        key,
        value,
        *biases,
    )


def attention(g, x):
    require(x.rank == 3 and x.is_static(2) and g.is_small([x.dims[0], x.dims[1], x.dims[1], 2]))
    gemms.require_rows(g, x)
    operands = _operands(g, dynamic_slice(g, x, 1) if not x.is_static(1) and g.chance(0.35) else x)
    if str(operands[0].dims[0]) == str(operands[1].dims[0]) and g.chance(0.15):
        return flatten(g, _as_an_operator(g, *operands), 2)
    if not operands[0].is_static(1) and g.chance(0.15):
        operands[0] = dynamic_slice(g, operands[0], 1)
    query, key, value = (transpose(g, each, _SWAP_LENGTH_AND_HEADS) for each in operands)
    if g.can_declare(key.dims[0]) and g.chance(0.15):
        key, value = _after_a_cache(g, key, value)
    result = _written_out(g, query, key, value)
    return flatten(g, transpose(g, result, _SWAP_LENGTH_AND_HEADS), 2) if g.chance(0.8) else result
