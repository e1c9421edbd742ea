"""Strided views, against NumPy moving real elements."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tcsched._graph.rewrite import inspect
from tcsched._graph.views import views_into
from tests.relax.models import model, named, op

SHAPES = [(2, 3, 4), (6, 4), (4, 6), (2, 12), (24,), (2, 2, 6), (1, 3, 8)]


def moved(random, x, array):
    axis = random.randrange(array.ndim)
    kind = random.choice(["reshape", "permute", "slice", "repeat", "broadcast"])
    if kind == "reshape":
        factor = random.choice([size for size in range(1, array.size + 1) if array.size % size == 0])
        return op.reshape(x, (factor, array.size // factor)), array.reshape(factor, -1)
    if kind == "permute":
        order = random.sample(range(array.ndim), array.ndim)
        return op.permute_dims(x, order), array.transpose(order)
    if kind == "slice":
        start, step = random.randrange(array.shape[axis]), random.choice([1, 2])
        return op.strided_slice(x, [axis], [start], [99], [step]), array.take(
            range(start, min(array.shape[axis], 99), step), axis
        )
    if kind == "repeat":
        return op.repeat(x, 2, axis), array.repeat(2, axis)
    return op.broadcast_to(x, (2, *array.shape)), np.broadcast_to(array, (2, *array.shape))


def offsets(view):
    found = np.array(view.offset)
    for extent, stride in (pair for axis in view.axes for pair in axis):
        found = np.add.outer(found, np.arange(extent) * stride)
    return found.reshape(view.shape)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False))
def test_a_view_reaches_the_elements_that_the_operators_would(random):
    shape = random.choice(SHAPES)
    arrays = [np.arange(24).reshape(shape)]

    def body(x):
        for _ in range(random.randint(1, 4)):
            call, array = moved(random, x, arrays[-1])
            x = named(call)
            arrays.append(array)
        return op.negative(x)

    found = []

    def look(graph, var, call):
        if getattr(getattr(call, "op", None), "name", "") == "relax.negative":
            found.extend(view for _, view in views_into(graph, call.args[0], int))

    inspect(model(body, (shape, "int64")), look)
    assert len(found) == len(arrays)
    assert found[-1].is_dense
    assert found[-2] is not None  # one operator on a dense tensor is always a view
    for view, source in zip(found, arrays, strict=True):
        if view is not None:
            np.testing.assert_array_equal(source.ravel()[offsets(view)], arrays[-1])
