"""Seeded random graphs around GEMMs, convolutions and attention. See __main__.py to run them."""
