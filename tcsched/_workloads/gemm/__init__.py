"""Dense, batch_matmul and convolution: the workloads that are one implicit GEMM."""
