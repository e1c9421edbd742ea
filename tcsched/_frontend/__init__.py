"""ONNX, torch.export and Relax in; a Relax module out."""

from tcsched._tvm.startup import prepare_tvm

prepare_tvm()
