"""The tuning log: its records, its file, and what they say about a workload. No TVM."""
