"""`tcsched.load`: a compiled model that stays loaded, on a GPU or in the emulator."""

from tcsched._cuda.tvm_runtime import prepare_tvm

prepare_tvm()
