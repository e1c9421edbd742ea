"""The ways in which exported detectors turn their boxes and scores into detections, and their export to ONNX.

Each head takes corners as [images, boxes, 4] and scores as [images, boxes, classes]. It has the operators that the
named project's export has.
"""

import io
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

LEAST_SCORE, MOST_OVERLAP, MOST_DETECTIONS, MOST_CANDIDATES = 0.25, 0.45, 300, 1000
_NO_LIMIT = 2**63 - 1

Head = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


class _Suppression(torch.autograd.Function):
    """ONNX's operator. Tracing needs only some rows of the right form."""

    @staticmethod
    def forward(_: Any, boxes: Tensor, scores: Tensor, *settings: Tensor) -> Tensor:
        return torch.zeros(2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs)


def _selected(boxes: Tensor, scores: Tensor, limit: int, *least_score: float) -> Tensor:
    settings = (torch.tensor([each]) for each in (limit, MOST_OVERLAP, *least_score))
    return _Suppression.apply(boxes, scores, *settings)


def _nms(boxes: Tensor, scores: Tensor) -> Tensor:
    """As torchvision's is exported."""
    return _selected(boxes[None], scores[None, None], _NO_LIMIT).index_select(1, torch.tensor([2])).squeeze(1)


def padded(boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
    """Ultralytics with `nms=True`: a mask, one suppression for each image, and rows of zeros up to a fixed number."""
    best, labels = scores.max(-1)
    result = torch.zeros(boxes.shape[0], MOST_DETECTIONS, 6)
    for image in range(len(boxes)):
        mask = best[image] > LEAST_SCORE
        own = [each[image][mask] for each in (boxes, best, labels, scores[..., :0])]
        offsets = own[2].view(own[2].shape[0], 1).expand(own[2].shape[0], 4)
        kept = _nms(own[0] / 1024 + offsets, own[1])[:MOST_DETECTIONS]
        corners, score, label, extras = (each[kept] for each in own)
        rows = torch.cat([corners, score.view(-1, 1), label.view(-1, 1).float(), extras], -1)
        result[image] = nn.functional.pad(rows, (0, 0, 0, MOST_DETECTIONS - rows.shape[0]))
    return (result,)


def rows(boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
    """YOLOv7 with `--end2end`: classes are moved apart, and each detection is a row that names its image."""
    best, labels = scores.max(2, keepdim=True)
    found = _selected(boxes + 1024 * labels.float(), best.transpose(1, 2), MOST_DETECTIONS, LEAST_SCORE)
    image, box = found[:, 0], found[:, 2]
    columns = [each[image, box, :].float() for each in (boxes, labels, best)]
    return (torch.cat([image.unsqueeze(1).float(), *columns], 1),)


def top_k(boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
    """mmdeploy: a suppression for each class, and for each image a top-k whose k follows the number of detections."""
    found = _selected(boxes, scores.transpose(1, 2), MOST_DETECTIONS, LEAST_SCORE)
    (image, label, box), images = found.unbind(1), torch.arange(boxes.shape[0])[:, None]
    detections = torch.cat([boxes[image, box], scores[image, box, label].unsqueeze(1)], 1)
    is_own, count = image == images, boxes.shape[0]
    detections = detections[None].repeat(count, 1, 1).where(is_own[..., None], detections.new_zeros(1))
    labels = label[None].repeat(count, 1).where(is_own, -label.new_ones(1))
    detections = torch.cat([detections, detections.new_zeros(count, 1, 5)], 1)
    labels = torch.cat([labels, labels.new_zeros(count, 1)], 1)
    most, length = torch.tensor(MOST_DETECTIONS), detections.shape[1]
    order = detections[..., 4].topk(torch.where(most < length, most, length), 1)[1]
    return detections[images, order], labels[images, order]


def batched_nms(boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
    """torchvision's RetinaNet, on the first image: a mask, a top-k, a mask of large boxes, and classes moved apart."""
    flat, classes = scores[0].flatten(), scores.shape[2]
    places = torch.where(flat > LEAST_SCORE)[0]
    count = torch.cat([torch.tensor([MOST_CANDIDATES]), places.shape[0].unsqueeze(0)]).min()
    score, order = flat[places].topk(count)
    corners, labels = boxes[0][places[order] // classes], places[order] % classes
    large = torch.where((corners[:, 2:] - corners[:, :2] >= 1).all(1))[0]
    corners, score, labels = corners[large], score[large], labels[large]
    kept = _nms(corners + (labels * (corners.max() + 1))[:, None], score)[:MOST_DETECTIONS]
    return corners[kept], score[kept], labels[kept]


def every_box(boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
    """The operator alone, with no threshold for the scores and no limit: the most work that it can be given."""
    return (_selected(boxes, scores.transpose(1, 2), _NO_LIMIT),)


HEADS: dict[str, Head] = {head.__name__: head for head in (padded, rows, top_k, batched_nms, every_box)}


class Detector(nn.Module):
    """`network` gives the head's arguments. Without one, they are the inputs."""

    def __init__(self, head: Head, network: nn.Module | None = None) -> None:
        super().__init__()
        self.head, self.network = head, network

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.head(*(self.network(*inputs) if self.network else inputs))


def as_onnx(detector: Detector, feeds: Mapping[str, np.ndarray], **options: Any) -> onnx.ModelProto:
    file, example = io.BytesIO(), tuple(map(torch.from_numpy, feeds.values()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter is deprecated, and warns of every number that it traces
        torch.onnx.export(detector.eval(), example, file, input_names=list(feeds), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def candidates(images: int, count: int, classes: int, share: float, seed: int = 0) -> dict[str, np.ndarray]:
    """Boxes that crowd around objects in a 640×640 image. About `share` of the scores pass the threshold."""
    generator = np.random.default_rng([seed, images, count])
    objects = generator.uniform((64, 64, 16, 16), (576, 576, 128, 128), (images, count // 8 + 1, 4))
    own = objects[:, generator.integers(0, objects.shape[1], count)] + generator.normal(0, 4, (images, count, 4))
    boxes = np.concatenate([own[..., :2] - own[..., 2:] / 2, own[..., :2] + own[..., 2:] / 2], 2)
    scores = generator.random((images, count, classes))
    scores = np.where(generator.random(scores.shape) < share, 0.3 + 0.7 * scores, 0.2 * scores)
    return {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}
