"""Dynamic axes from torch.export: one library, run at several sizes in the emulator."""

import numpy as np
import pytest

from tcsched._base.conditions import holds
from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.support import assert_all_close, normal

torch = pytest.importorskip("torch")
functional, Dim = torch.nn.functional, torch.export.Dim

from tests.compiler.frontend.torch_support import check, compiled, exported, in_pytorch  # noqa: E402


def decode(mask, cache, key):
    keys = torch.cat([cache, key], 1)
    return keys + mask[:, None], mask[torch.arange(cache.shape[1] + 1)], keys.transpose(1, 2)


def decode_inputs(past, total=None):
    return normal(total or past + 1), normal(2, past, 3), normal(2, 1, 3)


@pytest.mark.parametrize("derived", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_cache_grows_by_one(tmp_path, derived):
    past = Dim("past", max=64)
    dynamic = [{0: past + 1}, {1: past}, None] if derived else [{0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}, None]
    torch.export.save(exported(decode, *decode_inputs(4), dynamic=dynamic), tmp_path / "decode.pt2")
    run = compiled(tmp_path / "decode.pt2", tmp_path)
    for length in (1, 2, 37):
        assert_all_close(run(*decode_inputs(length)), in_pytorch(decode, *decode_inputs(length)))
    with pytest.raises(Refused, match="has size 7, and the model needs 5"):
        run(*decode_inputs(4, total=7))


@pytest.mark.full
def test_a_size_given_for_one_axis_settles_those_that_follow_from_it():
    past = Dim("past", max=64)
    program = exported(decode, *decode_inputs(4), dynamic=[{0: past + 1}, {1: past}, None])
    assert int(load_model(program, {"tensors_0": (10,)})["main"].params[1].ty.shape[1]) == 9
    with pytest.raises(Refused, match="is 10, not 12"):
        load_model(program, {"tensors_0": (12,), "tensors_1": (2, 9, 3)})


def test_an_axis_that_is_a_multiple(tmp_path):
    def function(x):
        return x.view(-1, 2).sum(1)

    run = compiled(exported(function, normal(6), dynamic=[{0: 2 * Dim("half")}]), tmp_path)
    assert_all_close(run(normal(10)), in_pytorch(function, normal(10)))
    with pytest.raises(Refused, match="was traced for sizes where"):
        run(normal(7))


class Branching(torch.nn.Module):
    def forward(self, x, more, *, z):
        x = x + 1 if x.shape[0] % 2 == 0 else x - 1
        x = x * 2 if x.shape[0] > more["y"].shape[0] else x
        return x[1:-1] + (z.sum() if z.shape[0] != 8 else 0)


@pytest.mark.parametrize("as_assertions", [False, pytest.param(True, marks=pytest.mark.full)])
def test_sizes_at_which_the_model_would_branch_otherwise_are_refused(tmp_path, as_assertions):
    x, y, z, free = torch.ones(12), torch.ones(4), torch.ones(5), {0: Dim.AUTO}
    options = {
        "dynamic_shapes": (free, {"y": free}, free),
        "prefer_deferred_runtime_asserts_over_guards": as_assertions,
    }
    torch.export.save(torch.export.export(Branching(), (x, {"y": y}), {"z": z}, **options), tmp_path / "model.pt2")
    run = compiled(tmp_path / "model.pt2", tmp_path)
    assert_all_close(run(normal(6), normal(1), normal(1)), [(normal(6)[1:-1] + 1) * 2 + normal(1)])
    for sizes, reason in (((7, 4, 5), "% 2 == 0"), ((6, 6, 5), "[<>]"), ((6, 4, 8), "!= 8")):
        with pytest.raises(Refused, match=f"traced for sizes where .*{reason}"):
            run(*map(normal, sizes))
    with pytest.raises(Refused, match=r"would need .*7.* % 2"):
        load_model(tmp_path / "model.pt2", {"x": (7,)})


@pytest.mark.parametrize("text", ["open('x')", "n.real", "m > 1", "'a' * n", "n >", "[n]"])
def test_a_condition_is_arithmetic_on_sizes_and_nothing_else(text):
    with pytest.raises(ValueError, match="is not a condition"):
        holds(text, {"n": 2})


@pytest.mark.parametrize("as_assertions", [False, pytest.param(True, marks=pytest.mark.full)])
def test_slices_of_a_short_axis_are_right_or_refused_as_the_program_refuses_them(tmp_path, as_assertions):
    def function(x):
        return x[1:-1], x[1:] - x[:-1], x[-1], x[::2], x[-2:], x.flip(0), torch.cat([x[1:-1], x]), x[1:-1].sum(0)

    options = {"prefer_deferred_runtime_asserts_over_guards": as_assertions}
    program = exported(function, normal(5, 3), dynamic=[{0: Dim.DYNAMIC}], **options)
    run = compiled(program, tmp_path)
    for length in (4, 9):
        assert_all_close(run(normal(length, 3)), in_pytorch(function, normal(length, 3)))
    for length in (1, 2, 3):
        with pytest.raises((AssertionError, RuntimeError)):
            program.module()(torch.ones(length, 3))
        with pytest.raises(Refused, match=r"traced for sizes where|compiled for"):
            run(normal(length, 3))


@pytest.mark.full
def test_images_of_any_size(tmp_path):
    weight = torch.from_numpy(normal(2, 2, 3, 3))

    def function(x):
        height, width = x.shape[2:]
        small = functional.conv2d(x, weight, stride=2, padding=1)
        return (
            functional.interpolate(x, (4, 5), mode="bilinear"),
            functional.interpolate(x[:, :, 0], 7, mode="linear"),
            functional.interpolate(x, scale_factor=2.0),
            functional.interpolate(x, scale_factor=1.7, mode="bilinear", align_corners=True),
            functional.interpolate(x, (3, 3), mode="bilinear", antialias=True),
            functional.interpolate(small, (height, width)) + x,
            functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            functional.adaptive_avg_pool2d(x, (2, 3)),
            functional.pad(x, (1, 2, 2, 1), "reflect"),
            functional.group_norm(x, 2) / (height * width) ** 0.5,
            x.flatten(2).var(2) + x.new_ones(width).sum(),
        )

    dynamic = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    check(
        tmp_path,
        function,
        normal(2, 2, 8, 10),
        dynamic=dynamic,
        others=[(normal(1, 2, 13, 7),), (normal(3, 2, 3, 3),)],
        tolerance=2e-5,
    )


@pytest.mark.full
def test_indexing_sorting_and_masks_at_any_length(tmp_path):
    def function(x, at):
        length = x.shape[0]
        written = x.clone()
        written[at] = 0.0
        written[:, 1:] = x[:, :1]
        causal = torch.full((length, length), -1.0).triu(1)
        return written, x[at, at], causal, x.sort(0)[0], x.argmax(0), x.cumsum(0), x.repeat(2, 1), x.roll(1, 0)

    dynamic, others = [{0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}], [(normal(9, 3), np.array([-1]))]
    check(tmp_path, function, normal(4, 3), np.array([2, 0, 2]), dynamic=dynamic, others=others)
