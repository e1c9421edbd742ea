"""Rewriting quantized models so that each product is int8 × int8 into int32, in plain Relax."""

from tcsched._relax.transform.int8.rewrite import rewrite_int8

__all__ = ["rewrite_int8"]
