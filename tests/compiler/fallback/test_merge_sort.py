"""The merge sort against NumPy's, with passes so small that a few dozen elements go through every kind."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax

from tcsched._base.errors import CheckFailed, Refused
from tcsched._compiler.fallback.operators import merging, sorting
from tcsched._compiler.graph.extra_operators import call_extra
from tests.compiler.fallback.support import assert_all_equal, compiled, run
from tests.compiler.passes.models import named, op

KEYS = st.sampled_from([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 2.0, -3.0])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    def body(x, y):
        count = y.ty.shape.values[0]
        types = [relax.TensorType([count, 2], dtype) for dtype in ("float32", "int64")]
        rows = call_extra("argsort_rows", [x], relax.TensorType(x.ty.shape.values[:1], "int64"))
        return relax.Tuple(
            [
                op.argsort(x, 0),
                op.argsort(op.isnan(x), 0, descending=True),
                op.topk(x, 3, 0, "indices"),
                op.topk(x, 1, 0, "indices", largest=False),
                named(call_extra("dynamic_topk", [x, 0, True], *types))[1],
                rows,
            ]
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merging, "_WAYS", (2, 3))
        for module in (merging, sorting):
            patch.setattr(module, "LONGEST_IN_ONE_PASS", 1)
        inputs = ((("n", 2), "float32"), (("k",), "bool"))
        return compiled(tmp_path_factory.mktemp("sorts"), body, *inputs, bounds={"n": (3, 100)})


@settings(max_examples=25)
@given(st.integers(3, 45).flatmap(lambda n: st.lists(st.tuples(KEYS, KEYS), min_size=n, max_size=n)), st.data())
def test_every_length_and_every_k_gives_the_stable_order(library, rows, data):
    x, count = np.array(rows, np.float32), data.draw(st.integers(1, len(rows)))
    keys = np.nan_to_num(x, nan=9, posinf=8, neginf=-8)
    rising, falling, nan_first = (np.argsort(each, 0, kind="stable") for each in (keys, -keys, keys != 9))
    wanted = [rising, nan_first, falling[:3], rising[:1], falling[:count], np.lexsort(keys.T[::-1])]
    assert_all_equal(run(library, x, np.zeros(count, bool)), wanted)


def test_a_k_beyond_this_call_s_axis_is_an_error(library):
    with pytest.raises(CheckFailed, match="top-k of more elements than its axis has"):
        run(library, np.zeros((4, 2), np.float32), np.zeros(5, bool))


def test_a_k_beyond_the_axis_s_bound_is_refused(tmp_path):
    with pytest.raises(Refused, match="asks for 5 elements of an axis that has at most 4"):
        compiled(tmp_path, lambda x: op.topk(x, 5, ret_type="values"), (("n",), "float32"), bounds={"n": (1, 4)})
