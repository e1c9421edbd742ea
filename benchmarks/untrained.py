"""Networks with seeded random weights, for counts and times that do not depend on a weight's value."""

import torch
import transformers
from torch import nn
from torch.nn import functional

_GROUPS = 32


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=pixel_values).logits


class _Block(nn.Module):
    """Normalise, activate and convolve, twice, beside a shortcut."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for width in (inputs, outputs):
            self.body.extend([nn.GroupNorm(_GROUPS, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)])
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


class UNet(nn.Module):
    """Of the kind in diffusion models. It pools and resizes in two ways each, so that all four are covered."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.down = nn.ModuleList([_Block(width, width), _Block(width, 2 * width)])
        self.middle = _Block(2 * width, 2 * width)
        self.up = nn.ModuleList([_Block(4 * width, 2 * width), _Block(3 * width, width)])
        self.head = nn.Sequential(nn.GroupNorm(_GROUPS, width), nn.SiLU(), nn.Conv2d(width, 3, 3, padding=1))

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        x, skips = self.stem(pixel_values), []
        for block, pool in zip(self.down, (functional.max_pool2d, functional.avg_pool2d), strict=True):
            skips.append(block(x))
            x = pool(skips[-1], 2)
        x = self.middle(x)
        for block, mode in zip(self.up, ("nearest", "bilinear"), strict=True):
            x = block(torch.cat([functional.interpolate(x, scale_factor=2, mode=mode), skips.pop()], 1))
        return self.head(x)


def network(name: str) -> tuple[nn.Module, int]:
    """The network in float32, and the side of its image."""
    torch.manual_seed(0)
    if name == "unet":
        model, side = UNet(), 64
    else:
        config = {"mobilenetv2": transformers.MobileNetV2Config, "convnext": transformers.ConvNextConfig}[name]
        classifier = transformers.AutoModelForImageClassification.from_config(config(num_labels=1000))
        model, side = Logits(classifier), 224
    return with_random_weights(model), side


def with_random_weights(model: nn.Module) -> nn.Module:
    """The model in evaluation mode, with weights drawn from PyTorch's generator."""
    with torch.no_grad():
        # Biases start at 0 and norms at 1, which a compiler could fold away.
        for key, tensor in model.state_dict().items():
            if tensor.ndim > 1:
                nn.init.kaiming_normal_(tensor, nonlinearity="linear")
            elif tensor.ndim:
                tensor.uniform_(*((-0.2, 0.2) if key.endswith(("bias", "mean")) else (0.7, 1.3)))
    return model.eval()
