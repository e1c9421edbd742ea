"""MobileNetV2 and two detectors. DETR has the hub's weights; the others have seeded ones."""

import numpy as np
import torch
import transformers
from torch import nn

from benchmarks.export_models import RESNET, images
from benchmarks.families.case import Case, Selected

DETR = "facebook/detr-resnet-50"
# The hub's DETR has a timm backbone. These are its weights' names in transformers' own ResNet.
_TIMM_NAMES = {
    r"model\.conv1\.": "model.embedder.embedder.convolution.",
    r"model\.bn1\.": "model.embedder.embedder.normalization.",
    **{
        rf"model\.layer{stage + 1}\.(\d+)\.{old}\.": rf"model.encoder.stages.{stage}.layers.\1.{new}."
        for stage in range(4)
        for old, new in {
            **{f"conv{index + 1}": f"layer.{index}.convolution" for index in range(3)},
            **{f"bn{index + 1}": f"layer.{index}.normalization" for index in range(3)},
            "downsample.0": "shortcut.convolution",
            "downsample.1": "shortcut.normalization",
        }.items()
    },
}


def photograph(height: int, width: int, count: int = 1) -> np.ndarray:
    return nn.functional.interpolate(torch.from_numpy(images(RESNET, count)), (height, width), mode="bilinear").numpy()


def calibrated(module: nn.Module, side: int) -> nn.Module:
    """Seeded weights, with the batch norms' statistics taken from photographs, so that activations keep their scale."""
    torch.manual_seed(0)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.reset_parameters()
        elif isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            # A bias keeps most units in their linear range. Without one, a random network amplifies rounding errors.
            nn.init.uniform_(layer.weight, 0.4, 0.8)
            nn.init.uniform_(layer.bias, 0.5, 1.5)
    with torch.no_grad():
        module.train()(torch.from_numpy(photograph(side, side, 8)))
    return module.eval()


def mobilenet_v2(_: int) -> Case:
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1001))
    module = calibrated(Selected(model, ["pixel_values"], ["logits"]), 224)
    return Case(module, [{"pixel_values": photograph(224, 224)}])


def detr(layers: int) -> Case:
    settings, _ = transformers.DetrConfig.get_config_dict(DETR)
    del settings["backbone"]
    backbone = transformers.ResNetConfig(out_features=[f"stage{stage}" for stage in (1, 2, 3, 4)])
    settings.update(backbone_config=backbone, encoder_layers=layers, decoder_layers=layers)
    model, loading = transformers.DetrForObjectDetection.from_pretrained(
        DETR, config=transformers.DetrConfig(**settings), key_mapping=_TIMM_NAMES, output_loading_info=True
    )
    if loading["missing_keys"]:
        raise RuntimeError(f"DETR's checkpoint lacks {sorted(loading['missing_keys'])[:3]}")
    mask = np.ones((1, 200, 264), np.int64)
    mask[..., 230:] = 0
    inputs = {"pixel_values": photograph(200, 264) * mask[:, None].astype(np.float32), "pixel_mask": mask}
    return Case(Selected(model, list(inputs), ["logits", "pred_boxes"]), [inputs])


def _conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class _CrossStage(nn.Module):
    """Half of the channels pass through a residual bottleneck, and all three parts are merged."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.expand, self.merge = _conv(inputs, outputs), _conv(3 * half, outputs)
        self.bottleneck = nn.Sequential(_conv(half, half, 3), _conv(half, half, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kept, passed = self.expand(x).chunk(2, dim=1)
        return self.merge(torch.cat([kept, passed, passed + self.bottleneck(passed)], dim=1))


class _PyramidPooling(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce, self.merge = _conv(channels, channels // 2), _conv(2 * channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.reduce(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
        return self.merge(torch.cat(levels, dim=1))


class Yolo(nn.Module):
    """A detector in YOLO's manner: a cross-stage backbone, a feature pyramid, and boxes decoded at three strides."""

    BINS, CLASSES, STRIDES = 16, 80, (8, 16, 32)

    def __init__(self) -> None:
        super().__init__()

        def stage(inputs: int) -> nn.Module:
            return nn.Sequential(_conv(inputs, 2 * inputs, 3, 2), _CrossStage(2 * inputs, 2 * inputs))

        self.fine = nn.Sequential(_conv(3, 16, 3, 2), stage(16), stage(32))
        self.middle, self.coarse = stage(64), nn.Sequential(stage(128), _PyramidPooling(256))
        self.into_middle, self.into_fine = _CrossStage(256 + 128, 128), _CrossStage(128 + 64, 64)
        self.heads = nn.ModuleList(
            nn.Sequential(_conv(channels, 64, 3), nn.Conv2d(64, 4 * self.BINS + self.CLASSES, 1))
            for channels in (64, 128, 256)
        )

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        fine = self.fine(images)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.into_middle(torch.cat([nn.functional.interpolate(coarse, scale_factor=2.0), middle], dim=1))
        fine = self.into_fine(torch.cat([nn.functional.interpolate(middle, scale_factor=2.0), fine], dim=1))
        levels = zip(self.heads, (fine, middle, coarse), self.STRIDES, strict=True)
        boxes, scores = zip(*(self._decode(head(x), stride) for head, x, stride in levels), strict=True)
        return torch.cat(boxes, dim=2), torch.cat(scores, dim=2)

    def _decode(self, x: torch.Tensor, stride: int) -> tuple[torch.Tensor, torch.Tensor]:
        batch, _, height, width = x.shape
        sides, scores = x.flatten(2).split([4 * self.BINS, self.CLASSES], dim=1)
        bins = torch.arange(self.BINS, dtype=x.dtype).view(1, 1, -1, 1)
        before, after = (sides.view(batch, 4, self.BINS, -1).softmax(2) * bins).sum(2).chunk(2, dim=1)
        rows, columns = torch.meshgrid(*(torch.arange(size).to(x.dtype) for size in (height, width)), indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1) + 0.5
        return torch.cat([centres - before, centres + after], dim=1) * stride, scores.sigmoid()


def yolo(_: int) -> Case:
    return Case(calibrated(Yolo(), 160), [{"images": photograph(256, 320)}])


def yolo_dynamic(_: int) -> Case:
    runs = [{"images": photograph(*sides)} for sides in ((256, 320), (64, 96), (640, 640))]
    axes = {"images": {2: "height", 3: "width"}}
    return Case(calibrated(Yolo(), 160), runs, axes, shortest=64, longest=640, multiple=32)
