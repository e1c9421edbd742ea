"""Kernel templates, a folder each. Their rules and cost traits need no TVM; only their code generators import it."""
