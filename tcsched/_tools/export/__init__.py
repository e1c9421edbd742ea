"""Kernels as C source that any runtime can link. The `.c` and `.h` files here are its fixed parts."""
