"""What to compute: records, spec strings, implicit-GEMM views and NumPy references. No TVM."""
