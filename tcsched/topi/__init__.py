"""TOPI-style compute definitions for tensor cores, and their schedules.

out = topi.dense(data, weight, bias, "float16")
library = tvm.compile(topi.schedule_dense(out), target)
"""

from tcsched._cuda.tvm_runtime import prepare_tvm

prepare_tvm()

from tcsched.topi._compiler import take_over_our_kernels  # noqa: E402
from tcsched.topi._compute import batch_matmul, conv1d, conv2d, conv2d_transpose, conv3d, dense  # noqa: E402
from tcsched.topi._schedule import schedule_gemm  # noqa: E402

take_over_our_kernels()

# Every operator is the same implicit GEMM, so one schedule serves them all.
schedule_dense = schedule_batch_matmul = schedule_gemm
schedule_conv1d = schedule_conv2d = schedule_conv3d = schedule_conv2d_transpose = schedule_gemm

__all__ = [
    "batch_matmul",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "dense",
    "schedule_batch_matmul",
    "schedule_conv1d",
    "schedule_conv2d",
    "schedule_conv2d_transpose",
    "schedule_conv3d",
    "schedule_dense",
]
