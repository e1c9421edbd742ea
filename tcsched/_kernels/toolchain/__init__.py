"""From TVM functions to CUDA, PTX and cubin, with a cache on disk."""
