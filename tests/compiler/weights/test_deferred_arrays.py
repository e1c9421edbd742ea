"""A DeferredArray's recipe computes what NumPy does with the same steps."""

import numpy as np
import pytest
from tvm import relax

from tcsched._compiler.graph.deferred import DeferredArray, stored_weight
from tcsched._compiler.transform.recipes import emit_recipe
from tests.compiler.passes.models import in_emulator, model, reals


def random_step(random, shape):
    axis, order = int(random.integers(len(shape))), random.permutation(len(shape)).tolist()
    picked, dtype = random.integers(-shape[axis], shape[axis], 3), random.choice(["float16", "float32", "float64"])
    steps = [
        lambda x: x.transpose(order),
        lambda x: x.T,
        lambda x: x.reshape([shape[each] for each in order]),
        lambda x: x.reshape(-1, 1, shape[axis]),
        lambda x: x.astype(dtype),
        lambda x: x.astype(dtype),
        lambda x: x[(*[slice(None)] * axis, slice(None, None, int(picked[0]) or 2))],
        lambda x: np.concatenate([x, -x, np.ones(shape, "float16")], axis),
        lambda x: np.take(x, picked, axis),
        lambda x: np.repeat(x, 2, axis),
        lambda x: np.pad(x, [(1, 2) if each == axis else (0, 0) for each in range(len(shape))]),
        lambda x: np.broadcast_to(np.expand_dims(x, 0), (2, *shape)),
        lambda x: 3 / (x - np.arange(shape[-1], dtype=dtype)),
    ]
    return steps[random.integers(len(steps))]


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 150), marks=pytest.mark.full)], ids=str)
def test_random_steps(seeds):
    source, arrays, deferred = reals(3, 1, 4, dtype="float32"), [], []
    for random in map(np.random.default_rng, seeds):
        pair = source, DeferredArray(stored_weight("w", source.shape, "float32"))
        for _ in range(5):
            with np.errstate(divide="ignore"):
                pair = tuple(map(random_step(random, pair[0].shape), pair))
            assert (pair[1].shape, pair[1].dtype) == (pair[0].shape, pair[0].dtype)
        if pair[1].is_exactly("float16"):
            np.testing.assert_array_equal(pair[0].astype("float16"), pair[0])
        arrays.append(pair[0])
        deferred.append(pair[1].as_call())
    mod = model(lambda x: [emit_recipe(relax.BlockBuilder.current(), each, lambda _: x) for each in deferred], source)
    np.testing.assert_equal(in_emulator(mod, source), arrays)


def test_steps_that_undo_each_other_leave_the_stored_weight():
    weight = DeferredArray(stored_weight("w", (2, 3, 4), "float16"))
    wide = weight.transpose(2, 0, 1).astype("float64").reshape(-1).reshape(4, 2, 3)
    assert wide.transpose(1, 2, 0).narrowed().as_call().same_as(weight.recipe)


@pytest.mark.parametrize("read", [bool, np.asarray, np.any, lambda x: x == 0, lambda x: x > 0])
def test_no_value_can_be_read(read):
    with pytest.raises(TypeError):
        read(DeferredArray(stored_weight("w", (1,), "float32")))
