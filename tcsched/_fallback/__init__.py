"""Lowering and schedules for every operator that is not on tensor cores."""

from tcsched._tvm.startup import prepare_tvm

prepare_tvm()
