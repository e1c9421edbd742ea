"""What users call: the command line and each command's work, the `torch.compile` backend, and the DLPack operators."""
