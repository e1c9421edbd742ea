"""Whatever views `tcsched.attention` is given, its kernel reads the right elements."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tcsched
from tests.kernels.attention.support import assert_close, attend, normal


@st.composite
def views(draw, shape, seed, least_rank=2):
    """An array that broadcasts to `shape`: sliced from a larger one, with its axes in any order, or expanded."""
    rank = len(shape)
    stored = [1 if axis < rank - least_rank and draw(st.integers(0, 4)) == 4 else n for axis, n in enumerate(shape)]
    margins = [draw(st.sampled_from([0, 0, 0, 0, 8, 1])) for _ in shape]
    plain = list(range(rank))
    order = draw(st.sampled_from([plain, [*plain[:-3], *plain[-3:-1][::-1], plain[-1]]]) | st.permutations(plain))
    whole = normal(*(stored[axis] + margins[axis] for axis in order), seed=seed).transpose(np.argsort(order))
    view = whole[tuple(slice(margin, None) for margin in margins)]
    if draw(st.booleans()):
        return np.broadcast_to(view, shape)
    while view.ndim > max(least_rank, 1) and len(view) == 1 and draw(st.booleans()):
        view = view[0]
    return view


@st.composite
def calls(draw):
    small = st.integers(1, 3)
    batch, kv_heads, group, queries, keys = draw(st.tuples(st.lists(small, max_size=2), small, small, small, small))
    width, value_width = (draw(st.sampled_from([8, 16])) for _ in range(2))
    shapes = (kv_heads * group, queries, width), (kv_heads, keys, width), (kv_heads, keys, value_width)
    q, k, v = (draw(views((*batch, *shape), seed)) for seed, shape in enumerate(shapes))
    scores = (*attend(q, k, v)[0].shape[:-1], keys)
    return q, k, v, draw(st.none() | views(scores, 3, least_rank=0))


@pytest.mark.parametrize("count", [pytest.param(80, marks=pytest.mark.slow), pytest.param(200, marks=pytest.mark.full)])
def test_any_views_give_the_right_result_or_ask_for_a_copy(count):
    @settings(max_examples=count)
    @given(calls(), st.booleans())
    def check(tensors, copy):
        try:
            output = tcsched.attention(*tensors, copy=copy, device="emulator")
        except tcsched.TcschedError as error:
            assert (copy, "copy=True" in str(error)) == (False, True), error
        else:
            assert_close(output, *attend(*tensors))

    check()
