"""Other compilers' kernels that use clusters, ordering between blocks and overlapped launches."""
