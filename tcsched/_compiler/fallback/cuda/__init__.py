"""Writing CUDA C from expressions."""
