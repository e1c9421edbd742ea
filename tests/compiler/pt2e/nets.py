"""Small networks, and torchao's usual quantizers."""

import torch
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import arm_inductor_quantizer as arm
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

QUANTIZERS = {
    "x86": (x86.X86InductorQuantizer, x86.get_default_x86_inductor_quantization_config),
    "arm": (arm.ArmInductorQuantizer, arm.get_default_arm_inductor_quantization_config),
    "xnnpack": (xnnpack.XNNPACKQuantizer, xnnpack.get_symmetric_quantization_config),
}


def conv(inputs, outputs, size, stride=1, groups=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups), nn.BatchNorm2d(outputs))


class ConvNet(nn.Module):
    """With both kinds of residual add, a depthwise convolution, a concat and three pools."""

    shape = 3, 16, 16

    def __init__(self):
        super().__init__()
        self.stem, self.same = conv(3, 16, 3), conv(16, 16, 3)
        self.down, self.shortcut = conv(16, 32, 3, 2), conv(16, 32, 1, 2)
        self.depthwise, self.mix, self.head = conv(32, 32, 3, groups=32), conv(64, 16, 1), nn.Linear(16, 10)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x).relu(), 3, 2, 1)
        x = (self.same(x) + x).relu()
        x = (self.down(x) + self.shortcut(x)).relu()
        x = torch.cat([nn.functional.relu6(self.depthwise(x)), nn.functional.avg_pool2d(x, 3, 1, 1)], 1)
        return self.head(nn.functional.adaptive_avg_pool2d(self.mix(x).relu(), 1).flatten(1))


class Encoder(nn.Module):
    shape = 6, 32

    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        heads = (each(x).unflatten(-1, (2, 16)).transpose(1, 2) for each in self.projections[:3])
        mixed = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.norms[0](x + self.projections[3](mixed))
        return self.norms[1](x + self.mlp(x))


def quantized(net, quantizer, *, dtype=torch.float32, batch=None, **config):
    """The converted module, its program, and an input. `batch` is a dynamic axis."""
    torch.manual_seed(0)
    convert = {key: config.pop(key) for key in ("fold_quantize", "use_reference_representation") if key in config}
    make, configure = QUANTIZERS[quantizer]
    is_qat, x = config.get("is_qat", False), torch.randn(2, *net.shape).to(dtype)
    dynamic = batch and ({0: batch},)
    module = torch.export.export(net().to(dtype).train(is_qat), (x,), dynamic_shapes=dynamic).module()
    module = (prepare_qat_pt2e if is_qat else prepare_pt2e)(module, make().set_global(configure(**config)))
    module(x)
    module = move_exported_model_to_eval(convert_pt2e(module, **convert))
    return module, torch.export.export(module, (x,), dynamic_shapes=dynamic), x
