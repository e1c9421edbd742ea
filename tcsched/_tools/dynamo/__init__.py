"""`torch.compile(module, backend="tcsched")`. PyTorch finds it through the `torch_dynamo_backends` entry point."""
