"""torch.export programs. PyTorch decomposes what has no converter here, and each result is checked against its type."""
