"""Seeded inputs for checking a kernel, and the check itself."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tcsched._workloads.dtypes import is_integer
from tcsched._workloads.gemm.reference import allowed_range
from tcsched._workloads.records import TensorSpec, Workload

_INT8_SPREAD = 74  # the standard deviation of uniform int8 values

Draw: TypeAlias = Callable[..., np.ndarray]  # from a shape or a count to that many values


def sample_inputs(
    workload: Workload,
    *,
    exact: bool,
    seed: int = 0,
    make: Callable[[tuple[int, ...], str, Draw], np.ndarray] = lambda shape, _, draw: draw(shape),
) -> list[np.ndarray]:
    """Small integers if `exact`, whose sums have no rounding, or else random reals. int8 takes its full range.

    `make(shape, dtype, draw)` builds each input. One that repeats a few drawn values makes a huge input cheap.
    """
    generator = np.random.default_rng([seed, exact])
    inputs = []
    rescaled = False
    for tensor in workload.inputs:
        draw = functools.partial(sample_values, workload, tensor, generator=generator, exact=exact, rescaled=rescaled)
        inputs.append(make(tensor.shape_at(workload.extents), tensor.dtype, draw))
        rescaled = rescaled or _is_multiplier(tensor)
    return inputs


def sample_values(
    workload: Workload,
    tensor: TensorSpec,
    shape: tuple[int, ...],
    generator: np.random.Generator,
    *,
    exact: bool,
    rescaled: bool = False,
) -> np.ndarray:
    """Values for some or all of one input. `rescaled` says that an earlier step has scaled the sums down."""
    if tensor.dtype == "int8":
        return generator.integers(-128, 128, shape, dtype=np.int8)
    if tensor.dtype == "int32":
        return generator.integers(-20_000, 20_000, shape, dtype=np.int32)
    if _is_multiplier(tensor):
        # Bring int8 sums to about ±40, so that neither saturation nor an activation's flat end hides a fault.
        sums = _INT8_SPREAD**2 * math.sqrt(workload.reduction_length)
        typical = 40 / sums if is_integer(workload.dtype) and not rescaled else 1
        return (typical * generator.uniform(0.5, 1.5, shape)).astype(tensor.dtype)
    if exact:
        reach = 1 if workload.accumulate == "float16" else 3  # float16 holds whole numbers only up to 2048
        return generator.integers(-reach, reach + 1, shape, dtype=np.int8).astype(tensor.dtype)
    return generator.standard_normal(shape, dtype=np.float32).astype(tensor.dtype)


def _is_multiplier(tensor: TensorSpec) -> bool:
    return tensor.name.startswith(("scale", "requantize"))


def mismatch(workload: Workload, inputs: Sequence[np.ndarray], output: np.ndarray, *, exact: bool) -> str | None:
    """What is wrong with `output`, or None if every element is right."""
    return outside_range(output, *allowed_range(workload, inputs, exact=exact))


def outside_range(
    output: np.ndarray, low: np.ndarray, high: np.ndarray, where: Sequence[np.ndarray] = ()
) -> str | None:
    """If `output` is a flat sample, `where` has its coordinates in the whole output, one array an axis."""
    if (output.shape, output.dtype) != (low.shape, low.dtype):
        return f"the output is {output.dtype}{list(output.shape)}, not {low.dtype}{list(low.shape)}"
    wrong = ~((low <= output) & (output <= high))
    if not wrong.any():
        return None
    first = np.unravel_index(wrong.argmax(), wrong.shape)
    expected = f"{low[first]}" if low[first] == high[first] else f"{low[first]} to {high[first]}"
    place = [axis[first] for axis in where] or first
    return (
        f"{wrong.sum()} of {wrong.size} outputs are wrong; the first, at {list(map(int, place))}, "
        f"is {output[first]} instead of {expected}"
    )
