"""The elementwise work after a GEMM, read as the steps of an epilogue. Rewrites and partitioning both ask it."""
