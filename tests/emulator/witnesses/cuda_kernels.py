"""CUDA C++ kernels, whose synchronization is NVIDIA's: cooperative groups and libcu++."""

import numpy as np

from tcsched._cuda.nvrtc import compile_cuda
from tests.emulator.witnesses.witness import Witness

HISTOGRAM = """
#include <cooperative_groups.h>
namespace cg = cooperative_groups;

// Each block of the cluster keeps 64 of the bins.
extern "C" __global__ void histogram(const int* values, int* counts) {
  __shared__ int bins[64];
  const cg::cluster_group cluster = cg::this_cluster();
  bins[threadIdx.x] = 0;
  cluster.sync();
  const int bin = values[blockIdx.x * 64 + threadIdx.x];
  atomicAdd(cluster.map_shared_rank(bins, bin / 64) + bin % 64, 1);
  cluster.sync();
  const int neighbour = (cluster.block_rank() + 1) % cluster.num_blocks();
  atomicAdd(counts + neighbour * 64 + threadIdx.x, cluster.map_shared_rank(bins, neighbour)[threadIdx.x]);
  cluster.sync();
}
"""
LAST_BLOCK_ADDS = """
#include <cuda/atomic>
using namespace cuda::std;

extern "C" __global__ void add_rows(const int* values, int* partials, int* counter, int* totals) {
  __shared__ bool is_last;
  cuda::atomic_ref<int, cuda::thread_scope_device> arrived(*counter);
  partials[blockIdx.x * 64 + threadIdx.x] = 2 * values[blockIdx.x * 64 + threadIdx.x];
  ARRIVE
  if (!is_last) return;
  int total = 0;
  for (int block = 0; block < gridDim.x; ++block) total += partials[block * 64 + threadIdx.x];
  totals[threadIdx.x] = total;
}
"""
ARRIVALS = {
    "acq_rel": """__syncthreads();
      if (threadIdx.x == 0) is_last = arrived.fetch_add(1, memory_order_acq_rel) == gridDim.x - 1;
      __syncthreads();""",
    "one thread's fences": """__syncthreads();
      if (threadIdx.x == 0) {
        cuda::atomic_thread_fence(memory_order_release, cuda::thread_scope_device);
        is_last = arrived.fetch_add(1, memory_order_relaxed) == gridDim.x - 1;
        cuda::atomic_thread_fence(memory_order_acquire, cuda::thread_scope_device);
      }
      __syncthreads();""",
    "every thread's fences": """__threadfence();
      __syncthreads();
      if (threadIdx.x == 0) is_last = atomicAdd(counter, 1) == gridDim.x - 1;
      __syncthreads();
      __threadfence();""",
}


def histogram(blocks):
    values = np.random.default_rng(0).integers(0, 64 * blocks, 3 * 64 * blocks, "int32")
    counts, expected = np.zeros(64 * blocks, "int32"), np.bincount(values, minlength=64 * blocks)
    ptx = compile_cuda(HISTOGRAM, "sm_90").ptx
    return Witness(ptx, 3 * blocks, 64, 0, [values, counts], expected, options={"cluster": blocks})


def last_block_adds(arrival):
    values = np.random.default_rng(0).integers(-1000, 1000, (5, 64), "int32")
    arrays = [values, np.zeros_like(values), np.zeros(1, "int32"), np.zeros(64, "int32")]
    ptx = compile_cuda(LAST_BLOCK_ADDS.replace("ARRIVE", ARRIVALS[arrival]), "sm_90").ptx
    return Witness(ptx, len(values), 64, 0, arrays, 2 * values.sum(0))
