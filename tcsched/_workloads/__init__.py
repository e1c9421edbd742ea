"""What to compute: the workload interface, spec strings, and a folder for each family of operators. No TVM."""
