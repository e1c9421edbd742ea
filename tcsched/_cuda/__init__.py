"""The CUDA driver, the GPU table, NVIDIA's pip packages, and other frameworks' tensors."""
