"""Whole models: importers, graph rewrites, and the Relax pass that links kernels into them."""

from tcsched._cuda import give_tvm_cuda
from tcsched._versions import require_pinned_tvm

require_pinned_tvm()
give_tvm_cuda()
