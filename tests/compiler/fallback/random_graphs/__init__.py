"""Seeded random graphs, compiled, emulated and compared with PyTorch in float64. See __main__.py to run them."""
