"""Reading and rewriting Relax graphs. The front ends, the passes and the fallback share it."""
