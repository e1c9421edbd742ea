"""Rewriting quantized models so that each GEMM is int8 × int8 into int32, in plain Relax."""
