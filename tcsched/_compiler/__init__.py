"""From a model to a library. `compile.py` is the entrance, and `passes.py` lists every pass, in order."""

from tcsched._cuda.tvm_runtime import prepare_tvm

prepare_tvm()
