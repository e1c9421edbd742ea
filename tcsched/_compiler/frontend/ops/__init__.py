"""Operators in Relax that belong to no framework, for the importers to share.

Each takes typed tensors, emits into the function that is being built, and gives a typed tensor. Extents may be
symbolic. Work on float16 and bfloat16 is done in float32, and rounded once. Relax's own operator is used where it means
the same, since the later passes know it.
"""
