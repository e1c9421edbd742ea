"""What NVRTC makes of ordinary CUDA: math library expansions, calls, tables, local memory and warp operations."""

import math

import numpy as np
import pytest

from tests.emulator.support import run_cuda

MATH = {
    "expf(x)": np.exp,
    "logf(fabsf(x))": lambda x: np.log(np.abs(x)),
    "erff(x)": np.vectorize(math.erf),
    "tanhf(x)": np.tanh,
    "powf(fabsf(x), 1.75f)": lambda x: np.abs(x) ** 1.75,
    "sqrtf(fabsf(x))": lambda x: np.sqrt(np.abs(x)),
    "1.0f / x": np.reciprocal,
    "sinf(x * 1048576.0f)": lambda x: np.sin(x * 1048576),  # the slow path, with its table and local array
    "atanf(x)": np.arctan,
    "fmodf(x, 0.75f)": lambda x: np.fmod(x, 0.75),
    "roundf(x)": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "pow(double(x), 3.0)": lambda x: x**3,  # a call
    "cos(x * 4294967296.0)": lambda x: np.cos(x * 2.0**32),
    "log1p(exp(double(x)))": lambda x: np.log1p(np.exp(x)),
}


def test_the_math_library():
    stores = "".join(f"out[{n} * 256 + threadIdx.x] = {call};" for n, call in enumerate(MATH))
    source = f'extern "C" __global__ void k(float* in, float* out) {{ float x = in[threadIdx.x]; {stores} }}'
    x, out = (np.random.default_rng(0).standard_normal(256) * 3).astype("f4"), np.zeros((len(MATH), 256), "f4")
    run_cuda(source, x, out, block=256)
    for actual, (call, reference) in zip(out, MATH.items(), strict=True):
        np.testing.assert_allclose(actual, reference(x.astype("f8")), rtol=4 * 2.0**-23, err_msg=call)


MODULE = r"""
__constant__ int primes[5] = {2, 3, 5, 7, 11};
__device__ short squares[4] = {0, 1, 4, -9};
struct Pair { long long wide; char narrow; };
__device__ __noinline__ Pair step(Pair p, int* anywhere) {
  if (p.narrow < 0) return {-p.wide, 1};
  return {p.wide * 3 + *anywhere, char(p.narrow + 1)};
}
extern "C" __global__ void calls(long long* out, Pair first) {
  __shared__ int shared[32];
  int t = threadIdx.x, local[8];
  for (int i = 0; i < 8; ++i) local[i] = primes[(i + t) % 5];
  shared[t] = squares[t % 4];
  out[t] = step(step({first.wide, char(first.narrow + t)}, t % 2 ? shared + t : local + t % 8), local).wide;
}
extern "C" __global__ void collatz(int* out) {
  int t = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z), steps = 0;
  for (int n = t + 1; n != 1; ++steps) {
    if (n % 2) n = 3 * n + 1; else n /= 2;
    if (n == 7) return;
  }
  __syncthreads();
  out[t] = steps;
}
extern "C" __global__ void warps(int* out, int* total) {
  int t = threadIdx.x, *mine = out + 8 * t;
  mine[0] = __shfl_up_sync(~0u, t, 3, 16);
  mine[1] = __shfl_down_sync(~0u, t, 3, 16);
  mine[2] = __shfl_xor_sync(~0u, t, 5);
  mine[3] = __shfl_sync(~0u, t, 10, 8);
  mine[4] = __ballot_sync(~0u, t % 32 < 3);
  mine[5] = __any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t != 40);
  mine[6] = __syncthreads_count(t % 3 == 0) + 100 * __syncthreads_or(t == 63) + 1000 * __syncthreads_and(t);
  if (t % 2) mine[7] = __shfl_sync(0xAAAAAAAA, t, 1);
  atomicAdd(total, t);
#if __CUDA_ARCH__ >= 800
  if (t % 2 == 0) mine[7] = __reduce_add_sync(0x55555555, t) + __reduce_min_sync(0x55555555, 5 - t);
#endif
}
"""


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_calls_tables_structs_and_generic_pointers(arch):
    def step(wide, narrow, value):
        return (-wide, 1) if narrow < 0 else (wide * 3 + value, narrow + 1)

    primes, squares, out = [2, 3, 5, 7, 11], [0, 1, 4, -9], np.zeros(32, np.int64)
    run_cuda(MODULE, out, np.array([2**40, -4], np.int64).tobytes(), name="calls", arch=arch)
    for t in range(32):
        first = step(2**40, t - 4, squares[t % 4] if t % 2 else primes[(t % 8 + t) % 5])
        assert out[t] == step(*first, primes[t % 5])[0]


def test_divergent_loops_and_early_exits_in_a_partial_warp():
    def steps(n):
        after = 3 * n + 1 if n % 2 else n // 2
        return 0 if n == 1 else -math.inf if after == 7 else 1 + steps(after)

    out = np.full(75, -1, np.int32)
    run_cuda(MODULE, out, name="collatz", block=(5, 5, 3))
    assert out.tolist() == [max(-1, steps(n)) for n in range(1, 76)]


def test_shuffles_votes_and_atomics():
    out, total, t = np.zeros((64, 8), np.int32), np.zeros(1, np.int32), np.arange(64)
    run_cuda(MODULE, out, total, name="warps", block=64)
    expected = [
        np.where(t % 16 >= 3, t - 3, t),
        np.where(t % 16 < 13, t + 3, t),
        t ^ 5,
        t // 8 * 8 + 2,
        np.full(64, 7),
        np.where(t < 32, 2, 1),
        np.full(64, 122),
        np.where(t % 2, t // 32 * 32 + 1, np.where(t < 32, 240 - 25, 752 - 57)),
    ]
    np.testing.assert_array_equal(out.T, expected)
    assert total[0] == t.sum()


def test_bitwise_reductions_in_a_warp():
    source = """extern "C" __global__ void k(unsigned* x) {
      unsigned v = x[threadIdx.x];
      x[32] = __reduce_and_sync(~0u, v), x[33] = __reduce_or_sync(~0u, v), x[34] = __reduce_xor_sync(~0u, v);
    }"""
    x = np.random.default_rng(0).integers(0, 2**20, 35).astype(np.uint32) | 0x1010
    run_cuda(source, x)
    assert x[32:].tolist() == [ufunc.reduce(x[:32]) for ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)]
