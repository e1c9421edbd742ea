"""A dense layer, from its compute definition to a checked wmma kernel. No GPU is needed."""

import numpy as np
import tvm
from tvm import te

import tcsched
from tcsched import topi

# No tile divides any of these. The kernel predicates its edges, and pads nothing in memory.
M, N, K = 100, 72, 200
CONFIG = {"template": "wmma", "block_m": 64, "block_n": 32, "block_k": 32, "stages": 3}

# Small integers have no rounding, so every correct kernel gives exactly this.
generator = np.random.default_rng(0)
x, w, b = (generator.integers(-3, 4, shape).astype("float16") for shape in ((M, K), (N, K), (N,)))
expected = np.maximum(x.astype("float32") @ w.astype("float32").T + b, 0).astype("float16")

# 1. The definition is ordinary TE: a float16 matmul with a float32 accumulator, then bias, relu and one rounding.
data = te.placeholder((M, K), "float16", "data")
weight = te.placeholder((N, K), "float16", "weight")
bias = te.placeholder((N,), "float16", "bias")
out = topi.dense(data, weight, bias, "float16", activation="relu")
definition = te.create_prim_func([data, weight, bias, out])
print(definition.script())

# 2. It needs no schedule to be right, so the CPU can run it.
on_cpu = np.empty((M, N), "float16")
tvm.compile(definition, "llvm")(x, w, b, on_cpu)
np.testing.assert_array_equal(on_cpu, expected)

# 3. The schedule turns it into one tensor-core kernel, which plain tvm.compile builds.
#    With a GPU, call library(data, weight, bias, out) on TVM tensors.
with tvm.target.Target("nvidia/nvidia-a100"):
    library = tvm.compile(topi.schedule_dense(out, config=CONFIG))
source = library.mod.imports[0].inspect_source()
print("The scheduled kernel's fragments:")
print("\n".join(line for line in source.splitlines() if "wmma::fragment<" in line))

# 4. tcsched.build takes the same definition and schedule by name, and compiles with no driver.
kernel = tcsched.build(f"dense:m={M},n={N},k={K},epilogue=bias+relu", gpu="a100", config=CONFIG)
(launch,) = kernel.launches
print(f"\nThe completed config: {kernel.config}")
print(f"{launch.grid[0]} blocks of {launch.block} threads, with {launch.shared_bytes} bytes of shared memory each")
print(f"Its PTX has {kernel.ptx.count('wmma.mma.sync')} wmma.mma instructions")

# 5. The emulator runs that PTX, and stops at any race or stray access.
np.testing.assert_array_equal(kernel(x, w, b, device="emulator"), expected)
print(f"All {expected.size} outputs match NumPy exactly.")
