"""Operators whose definition is TVM's: each is read, fused and scheduled like our own. PyTorch is the reference."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from tvm import relax, te, tirx

import tcsched
from tests.compiler.fallback.support import assert_all_close, compiled, run, schedules
from tests.compiler.passes.models import const, named, op, reals

nn, image = op.nn, op.image


def resized(size, method, mode, **options):
    return lambda x, *_: image.resize2d(x, size, method=method, coordinate_transformation_mode=mode, **options)


def sampled(method, padding):
    return (
        lambda x, grid, _: image.grid_sample(x, op.permute_dims(grid, [0, 3, 1, 2]), method, "NCHW", padding, False),
        lambda x, grid, _: functional.grid_sample(x, grid, method, padding, False),
    )


def padded(mode):
    return lambda x, *_: nn.pad(x, [0, 0, 0, 0, 2, 1, 0, 3], mode), lambda x, *_: functional.pad(x, [0, 3, 2, 1], mode)


# Each takes an image, a sampling grid and indices.
CASES = {
    "pads": [padded(mode) for mode in ("constant", "reflect", "replicate", "circular")],
    "resizes": [
        (resized((7, 16), "linear", "half_pixel"), lambda x, *_: functional.interpolate(x, (7, 16), mode="bilinear")),
        (
            resized((10, 4), "nearest_neighbor", "asymmetric", rounding_method="floor"),
            lambda x, *_: functional.interpolate(x, (10, 4)),
        ),
        (
            resized((7, 9), "cubic", "align_corners", cubic_alpha=-0.75),
            lambda x, *_: functional.interpolate(x, (7, 9), mode="bicubic", align_corners=True),
        ),
        sampled("bilinear", "zeros"),
        sampled("nearest", "border"),
        sampled("bilinear", "reflection"),
    ],
    "rearrangements": [
        (lambda x, *_: op.flip(x, 3), lambda x, *_: x.flip(3)),
        (lambda x, *_: op.tile(x, [2, 1, 3]), lambda x, *_: x.tile(2, 1, 3)),
        (lambda x, *_: op.repeat(x, 3, 2), lambda x, *_: x.repeat_interleave(3, 2)),
        (lambda x, *_: op.tril(x, -1), lambda x, *_: x.tril(-1)),
        (lambda x, *_: op.triu(x, 2), lambda x, *_: x.triu(2)),
        (lambda x, *_: op.strided_slice(x, [3], [7], [0], [-3]), lambda x, *_: x[..., [7, 4, 1]]),
        (
            lambda x, *_: op.slice_scatter(x, op.strided_slice(x, [3], [0], [3]), 1, 7, 2, 3),
            lambda x, *_: x.slice_scatter(x[..., :3], 3, 1, 7, 2),
        ),
    ],
    "indices": [
        (lambda x, _, at: op.index_tensor(op.squeeze(x, [0]), [at, at]), lambda x, _, at: x[0][at, at]),
        (
            lambda _, __, at: op.one_hot(at, relax.prim_value(1.0), relax.prim_value(0.0), 5),
            lambda _, __, at: functional.one_hot(at, 5),
        ),
        (lambda x, *_: op.einsum([x, x, x], "nchw,nchw,nchw->ch"), lambda x, *_: (x**3).sum((0, 3))),
        (
            lambda x, *_: op.reverse_sequence(x, const([2]), 3, 0),
            lambda x, *_: x[..., [1, 0, 2, 3, 4, 5, 6, 7]],
        ),
    ],
}


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[pytest.mark.full] * (each == "resizes")) for each in CASES]
)
def test_it_is_right_and_needs_no_plain_schedule(tmp_path, family):
    arrays = [reals(1, 4, 5, 8, dtype="float32"), reals(1, 3, 6, 2, dtype="float32"), np.array([[3, 0, 1], [2, 2, 0]])]
    library = compiled(tmp_path, lambda *inputs: relax.Tuple([body(*inputs) for body, _ in CASES[family]]), *arrays)
    assert "plain" not in schedules(library)
    given = [torch.from_numpy(each.astype("float64") if each.dtype == np.float32 else each) for each in arrays]
    assert_all_close(run(library, *arrays), [reference(*given) for _, reference in CASES[family]], 1e-5)


def test_float16_is_sampled_in_float32(tmp_path):
    x, grid = reals(1, 2, 50, 60), reals(1, 3, 6, 2) / 2
    body, reference = sampled("bilinear", "zeros")
    (found,) = run(compiled(tmp_path, lambda x, grid: body(x, grid, None), x, grid), x, grid)
    wanted = reference(torch.from_numpy(x).double(), torch.from_numpy(grid).double(), None)
    np.testing.assert_allclose(found, wanted, rtol=2**-11, atol=2e-5)


def test_a_call_to_a_library_stays_on_the_host(tmp_path):
    def through_a_library(x):
        return te.extern(x.shape, [x], lambda ins, outs: tirx.call_packed("library.function", *ins, *outs))

    library = compiled(tmp_path, lambda x: relax.BlockBuilder.current().call_te(through_a_library, x), reals(4))
    assert schedules(library) == []


def test_an_operator_that_sorts_on_the_cpu_is_refused(tmp_path):
    def body(boxes, scores):
        limits = const(3, "int64"), const(0.5, "float32"), const(0, "float32")
        return named(op.vision.all_class_non_max_suppression(boxes, scores, *limits, "onnx"))[0]

    with pytest.raises(tcsched.TcschedError, match="non_max_suppression sorts on the CPU"):
        compiled(tmp_path, body, ((1, 6, 4), "float32"), ((1, 2, 6), "float32"))
