"""Comparing a compiled model's outputs with a reference's."""
