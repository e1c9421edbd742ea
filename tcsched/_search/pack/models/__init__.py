"""Whole models in a pack: each is checked against PyTorch, and timed beside it."""
