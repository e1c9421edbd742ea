"""NonMaxSuppression gives onnxruntime's rows, in its order."""

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._runtime.model.manifest import read_manifest
from tests.compiler.frontend.onnx_support import check
from tests.compiler.frontend.support import Net, assert_all_close, run_onnxruntime

ALL = np.iinfo(np.int64).max
ODD_COORDINATES = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1e-30, 3e38], np.float32)


def scene(images, classes, count, seed=0, side=12):
    """Small whole numbers give ties, flipped corners, empty boxes and overlaps that equal a threshold."""
    generator = np.random.default_rng([seed, images, classes, count])
    corners = generator.integers(0, side, (images, count, 2))
    boxes = np.concatenate([corners, corners + generator.integers(-2, 7, corners.shape)], 2).astype(np.float32)
    scores = generator.integers(-20, 21, (images, classes, count)) * generator.choice([-0.125, 0.125], count)
    return {"boxes": boxes, "scores": scores.astype(np.float32)}


def settings(limit, iou, score):
    return {"limit": np.array([limit]), "iou": np.array([iou], np.float32), "score": np.array(score, np.float32)}


def dynamic_net():
    """Its outputs are of corners, of centres, and of corners with no threshold for the scores."""
    net, feeds = Net(), scene(1, 1, 4)
    boxes = net.input("boxes", feeds["boxes"], ["images", "count", 4])
    scores = net.input("scores", feeds["scores"], ["images", "classes", "count"])
    inputs = [boxes, scores, *(net.input(*pair) for pair in settings(1, 0.5, 0).items())]
    forms = [net.op("NonMaxSuppression", *inputs, center_point_box=each) for each in (0, 1)]
    return net.model(*forms, net.op("NonMaxSuppression", *inputs[:4]))


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    """Compares one library with onnxruntime at any sizes and settings, and gives its outputs."""
    model, shapes = dynamic_net(), {"boxes": "images,count:0..100000,4", "scores": "images,classes,count:0..100000"}
    library = tcsched.compile(model, "h100", tmp_path_factory.mktemp("nms") / "model.so", shapes=shapes)
    with tcsched.load(library.path, "emulator") as loaded:

        def run(feeds, outputs=slice(None)):
            found = list(loaded(feeds).values())
            assert_all_close(found[outputs], run_onnxruntime(model, feeds)[outputs], 0)
            return found

        yield run


@pytest.mark.parametrize("seed", range(12))
def test_random_scenes(dynamic, seed):
    generator = np.random.default_rng(seed)
    count = generator.choice([1, 2, 31, 33, 70, 130])
    feeds = scene(*generator.integers(1, 4, 2), count, seed)
    is_odd = generator.random(feeds["boxes"].shape) < 0.03
    feeds["boxes"][is_odd] = generator.choice(ODD_COORDINATES, is_odd.sum())
    feeds["scores"][generator.random(feeds["scores"].shape) < 0.05] = generator.choice([np.inf, -np.inf])
    limit, iou = generator.choice([1, 5, 40, ALL]), generator.choice([0, 0.25, 1 / 3, 0.5, 1])
    assert len(dynamic(feeds | settings(limit, iou, generator.choice([-np.inf, -1, 0, 1.5])))[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("images", "classes", "count", "side", "limit"),
    [(1, 1, 513, 60, ALL), (1, 2, 2048, 30, ALL), (1, 1, 2049, 150, 700), (1, 1, 9001, 25, ALL), (3, 90, 5, 4, 2)],
)
def test_more_than_a_block_has_threads_a_tile_has_keys_and_a_launch_has_blocks(
    dynamic, images, classes, count, side, limit
):
    assert len(dynamic(scene(images, classes, count, side=side) | settings(limit, 0.3, -2.25))[0]) > 100


@pytest.mark.parametrize(("count", "limit", "score"), [(9, 5, 100), (9, 5, np.nan), (9, 0, 0), (9, -3, 0), (0, 5, 0)])
def test_no_detections(dynamic, count, limit, score):
    assert dynamic(scene(2, 2, count) | settings(limit, 0.5, score))[0].shape == (0, 3)


def test_a_score_of_nan_passes_no_threshold_and_is_otherwise_the_highest(dynamic):
    """Without a threshold, onnxruntime's order depends on its heap."""
    feeds = scene(1, 1, 40) | settings(ALL, 0.5, -np.inf)
    feeds["scores"][0, 0, [7, 30]] = -np.nan, np.nan
    found = dynamic(feeds, slice(2))
    feeds["scores"][0, 0, [7, 30]] = np.inf
    np.testing.assert_array_equal(found[2], dynamic(feeds)[2])


@pytest.mark.slow
def test_an_overlap_is_rounded_as_onnxruntime_rounds_it(dynamic):
    """Each image has a pair whose IoU is within a few roundings of the threshold."""
    generator = np.random.default_rng(0)
    corners, sizes = generator.random((2, 200, 2)) + 0.5
    boxes = np.stack([np.concatenate([corners, corners + sizes], 1)] * 2, 1)
    boxes[:, 1, ::2] += sizes[:, :1] / 3
    feeds = {"boxes": boxes.astype(np.float32), "scores": np.ones((200, 1, 2), np.float32)}
    assert 250 < len(dynamic(feeds | settings(2, 0.5, 0))[0]) < 350


@pytest.mark.parametrize("iou", [-0.1, 1.5, np.nan])
def test_a_threshold_that_is_no_overlap_is_an_error(dynamic, iou):
    with pytest.raises(tcsched.TcschedError, match="iou_threshold that is not from 0 to 1"):
        dynamic(scene(1, 1, 4) | settings(2, iou, 0))


def test_constant_and_absent_settings(tmp_path):
    net = Net(opset=11)
    inputs = [net.input(*pair) for pair in scene(2, 3, 50).items()]
    half, count = np.float32(0.5), net.op("Gather", net.op("Shape", "scores"), [2])
    given = [[], [[ALL]], [[0], half], [[3], None, half], [count, half, half]]
    found = check(tmp_path, net, *(net.op("NonMaxSuppression", *inputs, *each) for each in given))
    assert [len(rows) > 0 for rows in found] == [False, True, False, True, True]


@pytest.mark.slow
def test_float16_is_compared_in_float32(tmp_path):
    """The areas would overflow float16. The standard has only float32, so onnxruntime gets the widened values."""
    feeds, models = scene(1, 1, 60), []
    feeds["boxes"] *= 128
    for dtype in (np.float16, np.float32):
        net = Net()
        inputs = [net.input(name, array.astype(dtype)) for name, array in feeds.items()]
        models.append(net.model(net.op("NonMaxSuppression", *inputs, [ALL], dtype(0.25), dtype(0))))
    library = tcsched.compile(models[0], "t4", tmp_path / "model.so")
    assert read_manifest(library.path).outputs[0].shape == (None, 3)
    found = library({name: array.astype(np.float16) for name, array in feeds.items()}, device="emulator")
    assert_all_close(list(found.values()), run_onnxruntime(models[1], feeds), 0)
    assert [each["schedule"] for each in library.report["fallback"]].count("suppression") == 1


@pytest.mark.parametrize(
    ("boxes", "scores", "dtype", "iou", "center", "words"),
    [
        ((5, 4), (1, 1, 5), "float32", 0.5, 0, r"boxes of the shape \[batch, boxes, 4\]"),
        ((1, 5, 3), (1, 1, 5), "float32", 0.5, 0, "extents 3 and 4"),
        ((1, 5, 4), (1, 1, 6), "float32", 0.5, 0, "extents 5 and 6"),
        ((1, 5, 4), (1, 1, 5), "float64", 0.5, 0, "not float64"),
        ((1, 5, 4), (1, 1, 5), "float32", 2, 0, "iou_threshold that is not from 0 to 1"),
        ((1, 5, 4), (1, 1, 5), "float32", 0.5, 2, "center_point_box must be 0 or 1"),
    ],
)
def test_a_malformed_node_is_refused(boxes, scores, dtype, iou, center, words):
    net = Net()
    inputs = net.input("boxes", np.zeros(boxes, dtype)), net.input("scores", np.zeros(scores, dtype))
    with pytest.raises(Refused, match=words):
        load_model(net.model(net.op("NonMaxSuppression", *inputs, [3], np.float32(iou), center_point_box=center)))
