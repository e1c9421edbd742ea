"""Matrix products by other compilers, built from installed packages with no GPU (the `peers` extra)."""
