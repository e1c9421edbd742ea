"""Each workload's reference, seeded inputs for checking a kernel, and the comparison of its output."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tcsched._workloads.attention.reference import AttentionReference
from tcsched._workloads.attention.workload import Attention
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.conv_reference import ConvReference
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.matmul_reference import MatmulReference
from tcsched._workloads.gemm.packed import PackedDense
from tcsched._workloads.gemm.packed_reference import PackedReference
from tcsched._workloads.gemm.rotary_reference import RotaryReference
from tcsched._workloads.records import Workload
from tcsched._workloads.reference import Reference

Draw: TypeAlias = Callable[..., np.ndarray]  # from a shape or a count to that many values


@functools.singledispatch
def reference_of(workload: Workload) -> Reference:
    raise NotImplementedError(f"{workload.op} has no reference.")


def _of_matmul(kind: Callable[[Any], Reference], matmul: Matmul) -> Reference:
    return RotaryReference(matmul, kind(matmul.without_rotary)) if matmul.rotary else kind(matmul)


reference_of.register(Matmul, functools.partial(_of_matmul, MatmulReference))
reference_of.register(PackedDense, functools.partial(_of_matmul, PackedReference))
reference_of.register(Conv, ConvReference)
reference_of.register(Attention, AttentionReference)


def sample_inputs(
    workload: Workload,
    *,
    exact: bool,
    seed: int = 0,
    make: Callable[[tuple[int, ...], str, Draw], np.ndarray] = lambda shape, _, draw: draw(shape),
) -> list[np.ndarray]:
    """Small integers if `exact`, which add without rounding, or else random reals. int8 takes its full range.

    `make(shape, dtype, draw)` builds each input. One that repeats a few drawn values makes a huge input cheap.
    """
    generator = np.random.default_rng([seed, exact])
    inputs = []
    for tensor in workload.inputs:
        draw = functools.partial(reference_of(workload).sample_values, tensor, generator=generator, exact=exact)
        inputs.append(make(tensor.shape_at(workload.extents), tensor.dtype, draw))
    return inputs


def mismatch(workload: Workload, inputs: Sequence[np.ndarray], output: np.ndarray, *, exact: bool) -> str | None:
    """What is wrong with `output`, or None if every element is right."""
    return outside_range(output, *reference_of(workload).allowed_range(inputs, exact=exact))


def with_own_updated(workload: Workload, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The inputs, with a copy of each that a kernel writes to."""
    pairs = zip(workload.inputs, inputs, strict=True)
    return [array.copy() if tensor.name in workload.updated else array for tensor, array in pairs]


def wrong_update(
    workload: Workload, before: Sequence[np.ndarray], after: Sequence[np.ndarray], output: np.ndarray
) -> str | None:
    """What is wrong with the inputs that a kernel has written to, or None if every element is right."""
    found = {tensor.name: array for tensor, array in zip(workload.inputs, after, strict=True)}
    for name, wanted in reference_of(workload).updated(before, output).items():
        if wrong := outside_range(found[name], wanted, wanted):
            return f"in {name}, {wrong}"
    return None


def outside_range(
    output: np.ndarray, low: np.ndarray, high: np.ndarray, where: Sequence[np.ndarray] = ()
) -> str | None:
    """If `output` is a flat sample, `where` has its coordinates in the whole output, one array an axis."""
    if (output.shape, output.dtype) != (low.shape, low.dtype):
        return f"the output is {output.dtype}{list(output.shape)}, not {low.dtype}{list(low.shape)}"
    wrong = ~((low <= output) & (output <= high) | np.isnan(low) & np.isnan(output))
    if not wrong.any():
        return None
    first = np.unravel_index(wrong.argmax(), wrong.shape)
    expected = f"{low[first]}" if low[first] == high[first] else f"{low[first]} to {high[first]}"
    index = [axis[first] for axis in where] or first
    return (
        f"{wrong.sum()} of {wrong.size} outputs are wrong; the first, at {list(map(int, index))}, "
        f"is {output[first]} instead of {expected}"
    )
