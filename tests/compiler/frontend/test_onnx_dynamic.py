"""ONNX models whose axes depend on each other, or on data, compiled and run in the emulator."""

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tests.compiler.frontend.onnx_support import check, compiled
from tests.compiler.frontend.support import Net, normal

STEP_SHAPES = {"cache": "pastx4", "mask": "total"}


def step_feeds(past, total=None):
    return {"mask": normal(total or past + 1), "cache": normal(past, 4), "key": normal(1, 4, seed=1)}


def decoding_step(reads_mask_by_position):
    net, feeds = Net(), step_feeds(3)
    mask, cache = net.input("mask", feeds["mask"], ["total"]), net.input("cache", feeds["cache"], ["past", 4])
    keys = net.op("Concat", cache, net.input("key", feeds["key"]), axis=0)
    if reads_mask_by_position:
        places = net.op("Range", 0, net.op("Add", net.op("Gather", net.op("Shape", cache), 0), 1), 1)
        mask = net.op("GatherND", mask, net.op("Unsqueeze", places, [1]))
    return net, net.op("Add", keys, net.op("Unsqueeze", mask, [1]))


def test_a_mask_is_one_longer_than_the_cache(tmp_path):
    net, scores = decoding_step(reads_mask_by_position=False)
    check(tmp_path, net, scores, others=map(step_feeds, (1, 40)), shapes=STEP_SHAPES)
    with tcsched.load(tmp_path / "model.so", device="emulator") as model:
        for total in (3, 5):
            with pytest.raises(Refused, match=rf"total of the input 'mask' has size {total}.*total = past \+ 1 = 4"):
                model(step_feeds(3, total))


def test_a_mask_that_is_read_by_position_must_reach_the_last(tmp_path):
    net, scores = decoding_step(reads_mask_by_position=True)
    check(tmp_path, net, scores, others=map(step_feeds, (1, 40)), shapes=STEP_SHAPES)
    words = r"total to be at least past \+ 1.*past = 3"
    with tcsched.load(tmp_path / "model.so", device="emulator") as model, pytest.raises(Refused, match=words):
        model(step_feeds(3, total=3))


@pytest.mark.parametrize("by_position", [False, True])
def test_the_random_inputs_of_a_check_keep_the_relation(tmp_path, by_position):
    net, scores = decoding_step(by_position)
    library = tcsched.compile(net.model(scores), "a100", tmp_path / "model.so", shapes=STEP_SHAPES, check=True)
    assert library.report["check"]["ok"]


def test_one_library_takes_a_prompt_with_an_empty_cache_and_then_decodes(tmp_path):
    def feeds(past, length):
        lengths = {"query": length, "key": length, "value": length, "keys": past, "values": past}
        arrays = {name: normal(1, 2, n, 16, seed=ord(name[0]), dtype="float16") for name, n in lengths.items()}
        return {**arrays, "mask": normal(1, 1, length, past + length) > -1.5}

    net, axes = Net(opset=23), ["n", "n", "n", "past", "past"]
    *tensors, (_, mask) = feeds(4, 1).items()
    names = [net.input(*pair, [1, 2, axis, 16]) for pair, axis in zip(tensors, axes, strict=True)]
    outputs = net.op("Attention", *names[:3], net.input("mask", mask, [1, 1, "n", "total"]), *names[3:], outputs=3)
    shapes = {"query": "1x2x1..16x16", "keys": "1x2x0..16x16", "mask": "1x1x?x?"}
    check(tmp_path, net, *outputs, others=[feeds(0, 4), feeds(5, 3)], shapes=shapes, tolerance=3e-3)


def test_slices_of_a_short_axis_are_empty(tmp_path):
    net = Net()
    x = net.input("x", normal(1, 3), ["n", 3])
    inner = net.op("Slice", x, [1], [-1])
    outputs = (inner, net.op("Concat", net.op("Neg", inner), x, axis=0), net.op("ReduceSum", inner, [0]))
    others = [{"x": normal(length, 3)} for length in (2, 5)]
    assert check(tmp_path, net, *outputs, others=others, shapes={"x": "nx3"})[0].shape == (0, 3)


def test_lengths_that_depend_on_data(tmp_path):
    net = Net()
    x, count = net.input("x", normal(4, 5)), net.input("count", np.array([2]))
    is_large = net.op("Greater", x, np.float32(0.5))
    outputs = [
        net.op("Neg", net.op("GatherND", x, net.op("Transpose", net.op("NonZero", is_large)))),
        net.op("Slice", x, [0], count, [1]),
        *net.op("TopK", x, count, outputs=2),
    ]
    others = [{"x": -abs(normal(4, 5)), "count": np.array([5])}]
    check(tmp_path, net, *outputs, others=others)


def test_a_length_beyond_a_position_table_is_refused_when_the_model_runs(tmp_path):
    net = Net()
    x = net.input("x", normal(3, 4), ["n", 4])
    places = net.op("Range", 0, net.op("Gather", net.op("Shape", x), 0), 1)
    run = compiled(net.model(net.op("Add", x, net.op("Gather", normal(6, 4), places))), tmp_path, shapes={"x": "nx4"})
    np.testing.assert_array_equal(run({"x": np.zeros((6, 4), np.float32)})[0], normal(6, 4))
    with pytest.raises(Refused, match="has size 7, and the model is compiled for 1 to 6"):
        run({"x": normal(7, 4)})
