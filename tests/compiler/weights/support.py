"""Small PyTorch models, and a comparison of a library whose weights are apart with one that has them compiled in."""

import numpy as np
import pytest

import tcsched
from tcsched._runtime.model.run import run_model

torch = pytest.importorskip("torch")
nn = torch.nn


def trained(module, seed):
    """A fresh module has zero biases, unit scales and equal tensors, which a trained one has not."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and not name.endswith("mask"):
                values = torch.randn(tensor.shape, generator=generator) * 0.2
                tensor.copy_(values.abs() + 0.5 if name.endswith("running_var") else values)
    return module.eval()


def saved(module, path):
    """As its user would save it: by safetensors' own code, with tied weights once."""
    from safetensors.torch import save_model

    save_model(module, str(path))
    return path


def exported(module, *inputs, **options):
    return torch.export.export(module.eval(), inputs, **options)


class ConvNet(nn.Module):
    """A stem, a residual block, and a dense layer on the flattened image."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16))
        self.head = nn.Linear(16 * 4 * 4, 8)

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.relu(x + self.block(x)).flatten(1))


class Decoder(nn.Module):
    """With tied embeddings, a mask in a buffer, learned positions, and keys that have no bias."""

    def __init__(self, width=32, tokens=8):
        super().__init__()
        self.embed, self.positions = nn.Embedding(40, width), nn.Parameter(torch.zeros(1, tokens, width))
        self.q, self.k, self.v = (nn.Linear(width, width, bias=bias) for bias in (True, False, True))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 40, bias=False)
        self.temperature = nn.Parameter(torch.ones(()))
        self.head.weight = self.embed.weight
        self.register_buffer("mask", torch.ones(tokens, tokens).tril())

    def forward(self, x):
        hidden = self.embed(x) + self.positions
        q, k, v = (each(hidden).unflatten(-1, (2, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, self.mask == 1).transpose(1, 2).flatten(2)
        return self.head(self.norm(hidden * self.temperature.exp() + mixed))


def compare_modes(first, second, checkpoint, inputs, folder, **options):
    """`first` with its weights apart, run with the checkpoint of `second`, against `second` compiled in.

    They must have the same workloads and launches. Gives the outputs of each.
    """
    apart = tcsched.compile(first, "a100", folder / "apart.so", weights=folder / "first.safetensors", **options)
    whole = tcsched.compile(second, "a100", folder / "whole.so", **options)
    np.testing.assert_equal(*([op["workload"] for op in each.report["ops"]] for each in (apart, whole)))
    np.testing.assert_equal(*(len(each.report["fallback"]) for each in (apart, whole)))
    found, wanted = run_model(apart.path, inputs, "emulator", checkpoint), run_model(whole.path, inputs, "emulator")
    assert sum(found.launches.values()) == sum(wanted.launches.values()) == apart.report["launches"]
    return list(found.outputs.values()), list(wanted.outputs.values())


def relative_error(found, wanted):
    found, wanted = (np.asarray(each, np.float64) for each in (found, wanted))
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
