"""`tcsched.load`: a compiled model that stays loaded, on a GPU or in the emulator."""

from tcsched._cuda.tvm_runtime import load_tvm_runtime

load_tvm_runtime()
