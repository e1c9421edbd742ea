"""`tcsched.dense`, `batch_matmul` and `conv2d` on the caller's own tensors."""
