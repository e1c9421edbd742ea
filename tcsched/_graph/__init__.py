"""Reading and rewriting Relax graphs. The front ends, the passes and the fallback share it."""

from tcsched._tvm.startup import prepare_tvm

prepare_tvm()
