"""Compiling small Relax models for the emulator."""

import numpy as np

import tcsched
from tests.compiler.passes.models import model

SCHEDULES = ("elementwise", "transpose", "row reduction", "column reduction", "window", "gemm", "plain")


def compiled(folder, body, *inputs, bounds=None, gpu="a100"):
    """`bounds` gives the least and the greatest size of dynamic axes."""
    mod = model(body, *inputs)
    for end, name in enumerate(("tir_var_lower_bound", "tir_var_upper_bound") if bounds else ()):
        mod["main"] = mod["main"].with_attr(name, {axis: ends[end] for axis, ends in bounds.items()})
    return tcsched.compile(mod, gpu, folder / "model.so")


def run(library, *arrays):
    return list(library(dict(zip("xyzuvwrst", arrays, strict=False)), device="emulator").values())


def schedules(library):
    return [launch["schedule"] for launch in library.report["fallback"]]


def assert_all_equal(found, wanted):
    for number, (one, other) in enumerate(zip(found, wanted, strict=True)):
        np.testing.assert_array_equal(one, np.asarray(other), err_msg=f"output {number}")


def assert_all_close(found, wanted, tolerance):
    for number, (one, other) in enumerate(zip(found, wanted, strict=True)):
        np.testing.assert_allclose(one, np.asarray(other), rtol=tolerance, atol=tolerance, err_msg=f"output {number}")
