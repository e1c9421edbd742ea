"""ONNX, torch.export and Relax in; a Relax module out."""
