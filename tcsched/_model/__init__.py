"""Whole models: compiling one to a library, loading it, checking it, and its manifest."""

from tcsched._tvm.startup import prepare_tvm

prepare_tvm()
