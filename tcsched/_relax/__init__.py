"""The passes that turn a Relax module into calls to kernels. `passes.py` gives their order."""

from tcsched._tvm.startup import prepare_tvm

prepare_tvm()
