"""Graph rewrites. They give plain Relax, which runs on any target."""
