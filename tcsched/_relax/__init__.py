"""Whole models: importers, graph rewrites, and the Relax pass that links kernels into them."""

from tcsched._cuda import preload_cuda_runtime
from tcsched._versions import require_pinned_tvm

require_pinned_tvm()
preload_cuda_runtime()
