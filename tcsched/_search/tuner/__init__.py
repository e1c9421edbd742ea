"""Searching for the fastest config of a workload."""
