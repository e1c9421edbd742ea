"""Why float32 is refused, and the error that narrowing it in silence would cause. No GPU is needed.

Tensor cores multiply float16, which keeps 11 significant bits of float32's 24 and ends at 65504. A compiler that puts a
float32 matmul on them has changed the model. tcsched leaves that choice to you.
"""

import numpy as np

import tcsched

SIZE = 64
SHAPE = f"dense:m={SIZE},n={SIZE},k={SIZE}"

# 1. Both operands must be float16, or both int8. Anything else is refused, with the way out.
for dtypes in ("dtype=float32", "dtype=float16,weight_dtype=float32"):
    try:
        tcsched.build(f"{SHAPE},{dtypes}", gpu="a100")
    except tcsched.IllegalWorkload as error:
        print(f"Refused: {error}\n")

# 2. This is what narrowing would do. Even with a float32 accumulator and output, the operands have been rounded.
kernel = tcsched.build(f"{SHAPE},out=float32", gpu="a100")


def narrowed(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return kernel(x.astype("float16"), w.astype("float16"), device="emulator")


ones = np.ones((SIZE, SIZE), "float32")
identity = np.eye(SIZE, dtype="float32")
for what, x, w in (
    ("The low bits go", ones * (1 + 2**-12), identity),
    ("A large value overflows", ones * 70_000, ones / SIZE),
    ("A small value vanishes", ones * 2**-26, ones * 1024),
):
    right, got = float((x @ w.T)[0, 0]), float(narrowed(x, w)[0, 0])
    print(f"{what}: {right} becomes {got}")
    assert got != right

# 3. On ordinary values the error is small, but hundreds of times float32's own.
x, w = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), dtype="float32")
exact = x.astype("float64") @ w.astype("float64").T
in_float32, in_float16 = (np.abs(result - exact).max() for result in (x @ w.T, narrowed(x, w)))
print(f"\nThe worst error is {in_float32:.1e} in float32, and {in_float16:.1e} after narrowing.")
assert in_float16 > 100 * in_float32

# 4. Many models tolerate that. If yours does, say so: cast the operands as above, or compile with --cast float16.
#    Without the flag, a model's float32 matmuls keep their dtype and fall back to TVM's schedules.
