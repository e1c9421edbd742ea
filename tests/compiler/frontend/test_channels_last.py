"""Networks from PyTorch and from ONNX change layout only at their inputs and outputs."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks.export_models import model_path
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.passes import prepare, run_stages
from tests.compiler.frontend.support import assert_all_close, on_cpu, operators


class Everything(nn.Module):
    def __init__(self, rank):
        super().__init__()
        conv = getattr(nn, f"Conv{rank}d")
        self.rank = rank
        self.stem = nn.Sequential(conv(3, 8, 3, padding=1), getattr(nn, f"BatchNorm{rank}d")(8), nn.Hardswish())
        self.depthwise = conv(8, 8, 3, padding=1, groups=8, padding_mode="reflect")
        self.pixelwise = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())
        self.gate = nn.Sequential(getattr(nn, f"AdaptiveAvgPool{rank}d")(1), conv(8, 8, 1), nn.Hardsigmoid())
        self.down = nn.Sequential(getattr(nn, f"MaxPool{rank}d")(2), nn.GroupNorm(2, 8), nn.PReLU(8), conv(8, 8, 1))
        self.up = getattr(nn, f"ConvTranspose{rank}d")(4, 4, 2, 2)
        self.head = nn.Sequential(getattr(nn, f"InstanceNorm{rank}d")(20, affine=True), conv(20, 2, 3))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.pixelwise(self.depthwise(x).movedim(1, -1)).movedim(-1, 1)
        x = x * self.gate(x)
        first, second = self.down(x).chunk(2, 1)
        smooth = ("linear", "bilinear", "trilinear")[self.rank - 1]
        larger = [functional.interpolate(first, scale_factor=2, mode=mode) for mode in ("nearest", smooth)]
        return self.head(torch.cat([x, *larger, self.up(second)], 1)).softmax(1)


def exported(network, x, form, dynamic):
    sizes = {"batch": {0: torch.export.Dim.DYNAMIC}, "image": {2: 2 * torch.export.Dim("half", min=3, max=64)}}
    program = torch.export.export(network, (x,), dynamic_shapes=dynamic and (sizes[dynamic],))
    return program if form == "torch" else torch.onnx.export(program, opset_version=18, verbose=False).model_proto


def check(form, rank, dynamic=None):
    torch.manual_seed(0)
    network, x = Everything(rank).eval(), torch.randn(2, 3, *[8, 6, 4][:rank])
    ranges = {"batch": "1..8x3x8x6", "image": "2x3x6..128x6"}  # which an ONNX file does not keep
    shapes = {"x": ranges[dynamic]} if dynamic and form == "onnx" else None
    mod = prepare(load_model(exported(network, x, form, dynamic), shapes))
    assert operators(mod).count("permute_dims") == 2
    return mod, x.numpy(), network(x).detach().numpy()


def test_a_network_from_pytorch_is_transposed_twice():
    check("torch", 2)


@pytest.mark.full
@pytest.mark.parametrize("form", ["torch", "onnx"])
@pytest.mark.parametrize(("rank", "dynamic"), [(1, None), (2, None), (3, None), (2, "batch"), (2, "image")])
def test_any_network_is_transposed_twice_and_keeps_its_values(form, rank, dynamic):
    mod, x, right = check(form, rank, dynamic)
    assert_all_close(on_cpu(run_stages(mod, "precision"))(x), [right], 1e-4)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "transposes"),
    [
        ("resnet50_float32_b1.onnx", 1),
        ("mobilenetv2_float16_b1.pt2", 1),
        ("convnext_float16_b1.pt2", 1),
        ("unet_float16_b1.pt2", 2),
    ],
)
def test_real_networks(name, transposes):
    assert operators(run_stages(prepare(load_model(model_path(name))), "weights")).count("permute_dims") == transposes


def test_a_layer_before_a_smooth_resize_still_stores_halves():
    network = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Upsample(scale_factor=2, mode="bilinear")).half()
    names = operators(prepare(load_model(torch.export.export(network, (torch.zeros(1, 8, 4, 4).half(),)))))
    assert "astype" not in names[: names.index("call_tir")]
