"""Finding the live keys of a cache of fixed size, from the masks that models have."""

import functools
import operator
import random

import numpy as np
import pytest

import tcsched
from tests.compiler.passes.models import const, model, named, op, reals, workloads
from tests.compiler.passes.test_attention import HALF_LOWEST, eager, half
from tests.kernels.attention.support import attend, seen_in_cache

B, H, NEW, ROOM, D = 2, 4, 3, 40, 8
Q, K, V = reals(B, H, NEW, D), reals(B, 2, ROOM, D), reals(B, 2, ROOM, D, seed=1)
KEYS, QUERIES = np.arange(ROOM), np.arange(NEW)
SHAPE = f"attention:b={B},heads={H},seq_q={NEW},seq_kv={ROOM},head_dim={D},kv_heads=2,scale=0.25,"
FIRST_HEAD = np.int64([[0, 0]])
COUNT, COUNTS, PADDING = ((), "int64"), ((B,), "int32"), ((B, ROOM), "bool")


def over_cache(masked, *inputs, q=Q, is_written=False):
    """`masked(scores, *inputs)` masks the scaled scores. The last input of a written cache names a head to write."""

    def body(q, k, v, *rest):
        if is_written:
            k, v = (op.scatter_nd(each, rest[-1], const(new[:1, 0])) for each, new in ((k, K), (v, V)))
        return eager(
            q,
            op.repeat(k, H // 2, 1),
            op.repeat(v, H // 2, 1),
            lambda s: masked(named(s * half(0.25)), *rest[: len(inputs)]),
        )

    return model(body, q, K, V, *inputs, *[FIRST_HEAD] * is_written)


def keys_of(mod):
    return workloads(mod)[0].removeprefix(SHAPE).removesuffix(",empty_rows=nan")


def hiding(visible):
    return lambda scores, *inputs: op.where(visible(*inputs), scores, half(-np.inf))


def places(counts):
    """Of the new tokens, as [batch or 1, 1, queries, 1]."""
    by_sequence = op.reshape(named(op.astype(counts, "int64")), (-1, 1))
    return named(op.reshape(named(const(QUERIES) + by_sequence), (-1, 1, NEW, 1)))


def causal(counts):
    return const(KEYS) <= places(counts)


def sliding(counts):
    own = places(counts)
    return op.logical_and(const(KEYS) > own - const(7), op.logical_not(const(KEYS) > own))


def padded(count, padding):
    return op.logical_and(causal(count), op.reshape(padding, (B, 1, 1, ROOM)))


def below(counts):
    return const(KEYS, "int32") < op.reshape(counts, (B, 1, 1, 1))


def ending(counts):
    return op.logical_and(below(counts), const(KEYS) <= places(counts) - const(NEW))


def doubled(counts):
    return const(KEYS) <= places(counts) + places(counts)


def by_query(counts):
    return const(KEYS) <= op.reshape(counts, (NEW, 1))


def by_head(counts):
    return const(KEYS) <= const(QUERIES[:, None]) + op.reshape(counts, (H, 1, 1))


@pytest.mark.parametrize(
    ("visible", "inputs", "keys"),
    [
        (causal, [COUNT], "causal=bottom_right,lengths=1"),
        (causal, [COUNTS], "causal=bottom_right,lengths=1"),
        (sliding, [COUNTS], "causal=bottom_right,window=7,lengths=1"),
        (padded, [COUNT, PADDING], "causal=bottom_right,mask=bool,mask_axes=bk,lengths=1,starts=1"),
        (below, [COUNTS], "lengths=1"),
        (ending, [COUNTS], "causal=bottom_right,lengths=1"),
        (doubled, [COUNT], "mask=bool,mask_axes=qk"),
        (by_query, [((NEW,), "int64")], "mask=bool,mask_axes=qk"),
        (by_head, [((H,), "int64")], "mask=bool,mask_axes=hqk"),
    ],
)
def test_a_comparison_of_positions_becomes_a_length_only_where_that_says_the_same(visible, inputs, keys):
    assert keys_of(over_cache(hiding(visible), *inputs)) == keys


def with_nan_outside(seen):
    """K and V, with NaN before each sequence's first visible key and after its last."""
    used = np.broadcast_to(seen, (B, 1, *seen.shape[2:])).any((1, 2))
    is_live = np.maximum.accumulate(used, 1) & np.maximum.accumulate(used[:, ::-1], 1)[:, ::-1]
    return [np.where(is_live[:, None, :, None], each, np.float16("nan")) for each in (K, V)]


def assert_attends(compiled, cache, rest, mask, q=Q):
    (found,) = compiled(dict(zip("xyzuvw", [q, *cache, *rest], strict=False)), device="emulator").values()
    np.testing.assert_allclose(found, attend(q, K, V, mask, scale=0.25, empty=np.nan)[0], atol=4e-3, rtol=4e-3)


def test_a_window_at_any_offset_reads_only_live_keys(tmp_path):
    compiled = tcsched.compile(over_cache(hiding(sliding), ((B,), "int64")), "a100", tmp_path / "model.so")
    for counts in ([0, 20], [37, 42], [-2, 2**32 + 5], [-(2**40), 2**31 - 2]):
        seen = seen_in_cache(NEW, ROOM, "bottom_right", 7, np.int64(counts) + NEW)
        cache = with_nan_outside(seen_in_cache(1, ROOM, lengths=np.int64(counts) + NEW))
        assert_attends(compiled, cache, [np.int64(counts)], seen)


@pytest.mark.slow
def test_left_padding_is_not_read_and_holes_stay_hidden(tmp_path):
    compiled = tcsched.compile(over_cache(hiding(padded), COUNT, PADDING), "a100", tmp_path / "model.so")
    padding = (np.int64([[0], [19]]) <= KEYS) & (KEYS != 24)
    for count in (18, 30):
        seen = seen_in_cache(NEW, ROOM, "bottom_right", lengths=count + NEW) & padding[:, None, None]
        assert_attends(compiled, with_nan_outside(seen), [np.array(count), padding], seen)


@pytest.mark.parametrize("dtype", [pytest.param("bool", marks=pytest.mark.slow), "float16"])
def test_the_live_keys_of_a_written_cache_are_computed_from_any_mask(tmp_path, dtype):
    """A row that the lowest float16 hides wholly attends to every key, so then all of its sequence's are live."""
    masked = hiding(lambda mask: mask) if dtype == "bool" else op.add
    mod = over_cache(masked, ((B, 1, NEW, ROOM), dtype), is_written=True)
    assert keys_of(mod) == f"causal=bottom_right,mask={dtype},mask_axes=bqk,lengths=1,starts=1"
    compiled, generator = tcsched.compile(mod, "a100", tmp_path / "model.so"), np.random.default_rng(0)

    def run(seen, cache):
        mask = seen if dtype == "bool" else np.float16(np.where(seen, 0, HALF_LOWEST))
        assert_attends(compiled, cache, [mask, FIRST_HEAD], mask)

    seen = seen_in_cache(NEW, ROOM, "bottom_right", lengths=[9, 35], starts=[0, 17]) & (KEYS % 20 != 3)
    run(seen, with_nan_outside(seen))
    for _ in range(4):
        run(generator.random((B, 1, NEW, ROOM)) < 0.04, (K, V))


def random_mask(generator, new):
    """From a batch's counts, another count and a padding mask, by `wrap` and the operators of Relax or of NumPy."""
    comparisons = [
        (
            generator.choice([operator.lt, operator.le] if index == 0 else [operator.le, operator.gt, operator.ge]),
            generator.choice([0, 0, 0, 1]),  # which count
            generator.choice([1, 1, 1, 0]),  # whether it moves with the query
            generator.choice([0, 0, 1, -new, -6, -11]),
            generator.random() < 0.3,  # whether it is spelt as the opposite of its opposite
        )
        for index in range(generator.randint(1, 3))
    ]
    opposites = {operator.lt: operator.ge, operator.le: operator.gt, operator.gt: operator.le, operator.ge: operator.lt}
    is_padded = generator.random() < 0.3

    def visible(library, wrap, counts, count, padding):
        parts = [padding] * is_padded
        for compare, which, moves, shift, is_negated in comparisons:
            own = (counts, count)[which] + wrap(np.int64(shift))
            own = own + wrap(np.arange(new)[:, None]) if moves else own
            compared = (opposites[compare] if is_negated else compare)(wrap(KEYS), own)
            parts.append(library.logical_not(compared) if is_negated else compared)
        return functools.reduce(library.logical_and, parts)

    return visible


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 1)) for seed in range(60)])
def test_random_comparisons_of_positions_keep_their_values(tmp_path, seed):
    generator, values = random.Random(seed), np.random.default_rng(seed)
    q = np.ascontiguousarray(Q[:, :, : generator.choice([1, NEW, NEW])])
    visible = random_mask(generator, q.shape[2])
    inputs = ((B, 1, 1, 1), "int64"), COUNT, ((B, 1, 1, ROOM), "bool")
    mod = over_cache(hiding(functools.partial(visible, op, const)), *inputs, q=q)
    compiled = tcsched.compile(mod, "a100", tmp_path / "model.so")
    for _ in range(4):
        counts = values.integers(-4, ROOM + 8, (B, 1, 1, 1))
        rest = counts, np.array(counts.min() - 2), (values.integers(0, 12, (B, 1, 1, 1)) <= KEYS) & (KEYS % 7 != 0)
        assert_attends(compiled, (K, V), rest, visible(np, np.asarray, *rest), q)
