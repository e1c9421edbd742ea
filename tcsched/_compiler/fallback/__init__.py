"""Lowering and schedules for every operator that is not on tensor cores."""
