"""Importing this package fills the table of converters. Every entry is checked against PyTorch by a test."""

from tcsched._compiler.frontend.torch.converters import (
    elementwise,
    images,
    indexing,
    layers,
    packed,
    quantized,
    reductions,
    torchvision,
    views,
)

__all__ = ["elementwise", "images", "indexing", "layers", "packed", "quantized", "reductions", "torchvision", "views"]
