"""Tensors defined element by element, in expressions that are cheap to build and that nothing rewrites."""
