"""Kernel templates. Each schedules an implicit-GEMM view and knows no operator."""

from tcsched._versions import require_pinned_tvm

require_pinned_tvm()
