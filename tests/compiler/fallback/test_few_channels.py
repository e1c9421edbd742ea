"""Transposes of a few channels give the right values, and move whole sectors in 16-byte accesses."""

import numpy as np
import pytest
from tvm import relax

from benchmarks.fallback.ours import fallback_parts, traffic_of
from tests.compiler.fallback.support import assert_all_equal, compiled, run, schedules
from tests.compiler.passes.models import A100, model, nn, op, reals


def swapped(x):
    return op.permute_dims(x, [0, 2, 1])


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(each, marks=pytest.mark.full) for each in ("float16", "int8"))]
)
def test_both_ways_with_a_residual_at_any_size(tmp_path, dtype):
    def body(x, y):
        return relax.Tuple([op.add(swapped(x), y), op.subtract(x, swapped(y))])

    for pixels, sizes in ((1040, [1040]), ("n", [1, 131])):
        library = compiled(tmp_path, body, (("b", 3, pixels), dtype), (("b", pixels, 3), dtype))
        for size in sizes:
            x, y = (np.random.default_rng(seed).integers(-50, 50, (3, 3, size)).astype(dtype) for seed in (0, 1))
            assert_all_equal(run(library, x, y.swapaxes(1, 2).copy()), [(x + y).swapaxes(1, 2), x - y])


def test_what_shared_memory_cannot_hold_is_stored_directly(tmp_path):
    x = reals(1, 8, 24)
    library = compiled(tmp_path, lambda x: relax.Tuple([op.clip(swapped(x), 0, top) for top in range(1, 5)]), x)
    assert schedules(library) == ["transpose"]
    assert_all_equal(run(library, x), [x.swapaxes(1, 2).clip(0, top) for top in range(1, 5)])


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ((2, 3, 1024), lambda x: nn.pad(swapped(x), [0, 0, 0, 0, 0, 1])),
        ((2, 1024, 3), swapped),
        ((2, 1024, 8), swapped),
    ],
)
def test_each_byte_is_moved_once_in_a_vector(shape, body):
    (part,), kernels = fallback_parts(model(body, reals(*shape)), A100)
    traffic = traffic_of(*kernels.values(), A100)
    assert (traffic.moved, traffic.bytes_per_instruction) == (part.least_bytes, 16)
