"""What detectors do with the boxes that a suppression keeps, whose number depends on data."""

import sys

import numpy as np
import pytest
from onnx import helper

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tests.compiler.fallback.test_suppression import ALL, scene
from tests.compiler.frontend.onnx_support import check
from tests.compiler.frontend.support import Net, assert_all_close, operators, run_onnxruntime

torch = pytest.importorskip("torch")

from benchmarks.families.detections import HEADS, Detector, as_onnx, candidates  # noqa: E402


@pytest.mark.slow
@pytest.mark.parametrize(("head", "opset"), [("padded", 17), ("rows", 12), ("top_k", 11), ("batched_nms", 18)])
def test_the_heads_of_real_exports_with_no_one_few_and_too_many_detections(tmp_path, head, opset):
    axes = {1: "count"} if head == "padded" else {0: "images", 1: "count"}
    example, names = candidates(2, 40, 3, 0.5), ("boxes", "scores")
    model = as_onnx(Detector(HEADS[head]), example, opset_version=opset, dynamic_axes=dict.fromkeys(names, axes))
    shapes = {name: (2 if head == "padded" else "images", "count", example[name].shape[2]) for name in names}
    one = candidates(2, 9, 3, 0)
    one["scores"][0, 4, 1] = 0.9
    runs = [candidates(2, 9, 3, 0), one, example, candidates(2 if head == "padded" else 3, 1500, 3, 0.4)]
    with tcsched.load(tcsched.compile(model, "a100", tmp_path / "model.so", shapes=shapes).path, "emulator") as loaded:
        for feeds in runs:
            assert_all_close(list(loaded(feeds).values()), run_onnxruntime(model, feeds), 0)


def test_tensors_that_one_mask_selects_from_have_one_length():
    net = Net()
    x = net.input("x", np.arange(6, dtype=np.float32))
    mask = net.op("Greater", x, np.float32(2))
    gathered = net.op("GatherND", x, net.op("Transpose", net.op("NonZero", mask)))
    total = net.op("Add", gathered, net.op("Compress", net.op("Neg", x), mask))
    assert operators(load_model(net.model(total))).count("tensor_to_shape") == 1


@pytest.mark.slow
def test_a_squeeze_with_no_axes_drops_the_axis_of_one_detection(tmp_path):
    net = Net()
    x = net.input("x", np.array([0, 3, 0, 5], np.float32))
    kept = net.op("Gather", x, net.op("Squeeze", net.op("NonZero", x)))
    others = [{"x": np.zeros(4, np.float32)}, {"x": np.eye(4, dtype=np.float32)[1]}]
    check(tmp_path, net, kept, net.op("Reshape", net.op("Exp", kept), [-1, 1]), others=others)


def kept_rows(net, limit=ALL):
    inputs = [net.input(*pair) for pair in scene(2, 2, 30).items()]
    least = net.input("least", np.float32(0))
    return net.op("NonMaxSuppression", *inputs, [limit], np.float32(0.3), least)


def at_other_thresholds(net):
    """With no detection, and with a few."""
    return [net.feeds | {"least": np.array(each, np.float32)} for each in (9, 2.4)]


@pytest.mark.slow
def test_indexing_along_the_detections(tmp_path):
    net = Net()
    rows = kept_rows(net)
    image, _, box = net.op("Split", rows, [1, 1, 1], axis=1, outputs=3)
    places, count = net.op("Concat", image, box, axis=1), net.op("Shape", rows, end=1)
    scores, corners = net.op("GatherND", "scores", rows), net.op("GatherND", "boxes", places)
    numbers, k = net.op("Range", 0, net.op("Squeeze", count), 1), net.op("Min", count, [7])
    top, order = net.op("TopK", scores, k, outputs=2)
    # TensorFlow's converter takes a maximum in floats, so these pads are known only on the GPU.
    spare = net.op("Cast", net.op("Relu", net.op("Cast", net.op("Sub", [7], count), to=1)), to=7)
    is_first = net.op("Equal", net.op("Squeeze", image, [1]), 0)
    firsts = net.op("ReduceSum", net.op("Cast", is_first, to=7))
    features = np.arange(288, dtype=np.float32).reshape(2, 1, 12, 12)
    regions = net.op("Max", corners, net.op("Gather", corners, [0, 1, 0, 1], axis=1))
    outputs = [
        net.op("Pad", top, net.op("Concat", [0], net.op("Sub", [7], k), axis=0), np.float32(-1)),
        net.op("Pad", net.op("Gather", corners, order), net.op("Concat", [0, -1], spare, [2], axis=0)),
        net.op("ScatterND", np.zeros((2, 2, 30), np.int64), rows, net.op("Add", numbers, 1)),
        net.op("Compress", corners, is_first, axis=0),
        *net.op("Split", scores, net.op("Concat", firsts, net.op("Sub", count, firsts), axis=0), outputs=2),
        net.op("Slice", rows, [-1], [-ALL], [0], [-2]),
        net.op("Slice", rows, [-3], [-ALL], [0], [-1]),
        net.op("Slice", rows, firsts, [-ALL], [0], [-1]),
        net.op("Slice", corners, firsts, [ALL], [0]),
        net.op("Expand", np.float32(3), net.op("Shape", corners)),
        net.op("Unique", net.op("Reshape", box, [-1])),
        net.op("GatherElements", corners, net.op("ArgMax", corners, axis=1), axis=1),
        net.op("RoiAlign", features, regions, net.op("Squeeze", image, [1])),
        net.op("MatMul", corners, np.eye(4, dtype=np.float32)[::-1].copy()),
    ]
    assert len(check(tmp_path, net, *outputs, others=at_other_thresholds(net), tolerance=1e-4)[3]) > 7


@pytest.mark.slow
def test_pads_from_data_that_crop_too_much_are_an_error(tmp_path):
    net = Net()
    padded = net.op("Pad", net.input("x", np.arange(6.0).reshape(2, 3)), net.input("pads", np.array([1, -2, -1, 3])))
    model = net.model(padded)
    library = tcsched.compile(model, "a100", tmp_path / "model.so")
    assert_all_close(list(library(net.feeds, device="emulator").values()), run_onnxruntime(model, net.feeds), 0)
    with pytest.raises(tcsched.TcschedError, match="crops more than an axis has"):
        library(net.feeds | {"pads": np.array([0, -2, 0, -2])}, device="emulator")


@pytest.mark.slow
def test_suppressions_in_both_branches_of_an_if(tmp_path):
    """Each branch's length has a bound of its own."""
    net, branches = Net(), {}
    for name, limit in (("then_branch", 30), ("else_branch", 1)):
        start = len(net.nodes)
        rows = kept_rows(net, limit)
        ordered = net.op("TopK", net.op("GatherND", "scores", rows), net.op("Shape", rows, end=1), outputs=2)[0]
        graph = net.model(ordered).graph
        del graph.input[:], graph.initializer[:], graph.node[:start], net.inputs[3:]
        branches[name] = graph
    result = net.op("If", net.op("Less", "least", np.float32(1)), **branches)
    del net.nodes[:-2]
    assert len(check(tmp_path, net, result, others=at_other_thresholds(net))[0]) > 4


@pytest.mark.slow
def test_a_suppression_for_each_label_in_a_loop(tmp_path):
    """As torchvision's `batched_nms` is for many boxes. The labels that occur depend on data."""
    net, feeds = Net(), scene(1, 2, 60)
    boxes, scores = net.input("boxes", feeds["boxes"]), net.input("scores", feeds["scores"][:, :1])
    labels = net.input("labels", feeds["scores"][0, 1].astype(np.int64))
    distinct, start = net.op("Unique", labels), len(net.nodes)
    own = net.op("Reshape", net.op("NonZero", net.op("Equal", labels, net.op("Gather", distinct, "step"))), [-1])
    chosen = net.op("Gather", boxes, own, axis=1), net.op("Gather", scores, own, axis=2)
    kept = net.op(
        "Gather", own, net.op("Gather", net.op("NonMaxSuppression", *chosen, [ALL], np.float32(0.2)), 2, axis=1)
    )
    marks = net.op("ScatterElements", "marks", kept, net.op("Expand", True, net.op("Shape", kept)))
    inputs = [
        helper.make_tensor_value_info(*each) for each in (("step", 7, []), ("goes_on", 9, []), ("marks", 9, [60]))
    ]
    outputs = [
        helper.make_tensor_value_info(*each) for each in ((net.op("Identity", "goes_on"), 9, []), (marks, 9, [60]))
    ]
    body = helper.make_graph(net.nodes[start:], "body", inputs, outputs)
    result = net.op("NonZero", net.op("Loop", net.op("Size", distinct), True, np.zeros(60, bool), body=body))
    del net.nodes[start:-3]
    (found,) = check(tmp_path, net, result, others=[net.feeds | {"labels": np.zeros(60, np.int64)}])
    assert 10 < found.size < 60


@pytest.mark.slow
def test_a_sort_of_the_detections_has_the_launches_that_their_bound_needs(tmp_path):
    net = Net()
    rows = kept_rows(net, 20)
    ordered = net.op("TopK", net.op("GatherND", "scores", rows), net.op("Shape", rows, end=1), outputs=2)
    report = tcsched.compile(net.model(*ordered), "a100", tmp_path / "model.so").report
    assert sum("dynamic_topk" in each["operators"] for each in report["fallback"]) <= 2


def greedy(boxes, scores, threshold):
    """torchvision's definition."""
    boxes, kept = boxes.numpy(), []
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for box in scores.argsort(descending=True, stable=True).tolist():
        sides = np.minimum(boxes[kept, 2:], boxes[box, 2:]) - np.maximum(boxes[kept, :2], boxes[box, :2])
        shared = sides.clip(0).prod(1)
        with np.errstate(all="ignore"):
            if not ((shared / (areas[kept] + areas[box] - shared)).astype(float) > threshold).any():
                kept.append(box)
    return torch.tensor(kept, dtype=torch.int64)


@pytest.fixture(scope="module")
def nms():
    """The operator as torchvision declares it, which is not installed."""
    if hasattr(torch.ops.torchvision, "nms"):
        return torch.ops.torchvision.nms
    torch.library.define("torchvision::nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    torch.library.impl("torchvision::nms", "cpu", greedy)
    torch.library.register_fake(
        "torchvision::nms",
        lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64),
    )
    return torch.ops.torchvision.nms


@pytest.mark.slow
def test_torchvisions_nms_from_a_file(tmp_path, nms):
    from tests.compiler.frontend import torch_support

    def detect(boxes, scores):
        mask = scores > 0
        kept = nms(boxes[mask], scores[mask], 0.2)  # The nearest float32 is above 0.2, and some overlaps equal that.
        return boxes[mask][kept], scores[mask][kept[:5]], nms(boxes, scores, 0.5)

    boxes, scores = (each.reshape(each.shape[-2:]).squeeze() for each in scene(1, 1, 200).values())
    torch.export.save(torch_support.exported(detect, boxes, scores), tmp_path / "model.pt2")
    run = torch_support.compiled(tmp_path / "model.pt2", tmp_path)
    for given in (scores, -abs(scores)):
        assert_all_close(run(boxes, given), torch_support.in_pytorch(detect, boxes, given), 0)


def test_a_file_with_torchvisions_nms_says_what_to_install(monkeypatch):
    from tcsched._compiler.frontend.torch import serialized

    monkeypatch.setattr(torch.ops, "torchvision", object(), raising=False)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(Refused, match="pip install torchvision"):
        serialized._check_operator("torch.ops.torchvision.nms.default")


@pytest.mark.full
def test_a_whole_detector_with_8400_boxes_matches_onnxruntime():
    pytest.importorskip("transformers")
    from benchmarks import detectors

    feeds = {"images": detectors.photograph(640, 640)}
    detector = Detector(HEADS["top_k"], detectors.Network(feeds["images"]))
    assert detectors.measured(detector, feeds, detectors.TOLERANCE)[-1] != "differs"
