"""Compiled models in service: text generation, repeat calls, `torch.compile`, and whole-model latency."""
