"""torch.export programs. Most operators go to TVM's converters, each result checked against PyTorch's own type."""
