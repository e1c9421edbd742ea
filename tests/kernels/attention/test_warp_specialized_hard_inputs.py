"""The softmax's edge cases again, with the kernels of Hopper and Blackwell in the place of `flash`'s."""

import functools

import pytest

from tests.kernels.attention import test_hard_inputs
from tests.kernels.attention.test_hard_inputs import (  # noqa: F401
    test_a_float32_mask_is_not_narrowed,
    test_a_row_with_no_keys,
    test_finfo_min_stays_finite_and_minus_infinity_does_not,
    test_keys_that_no_causal_query_sees_are_not_read,
    test_nan_rows_become_zero_unless_a_value_is_nan,
    test_the_greatest_of_huge_scores_wins_and_ties_share,
    test_what_is_not_finite_spoils_only_the_rows_that_use_it,
)
from tests.kernels.attention.test_warp_specialized import TILES, build

pytestmark = pytest.mark.slow


@functools.cache
def kernel_of(template, keys, split):
    block_ms, block_ns = TILES[template]
    spec = test_hard_inputs.SPEC.removeprefix("attention:") + keys
    return functools.partial(build(spec, template, block_ms[0], block_ns[0], split_k=split), device="emulator")


@pytest.fixture(autouse=True, params=TILES)
def with_each_template(request, monkeypatch):
    monkeypatch.setattr(test_hard_inputs, "kernel_of", functools.partial(kernel_of, request.param))
