"""Checking a large projection with a rotary embedding in the emulator, where a few of its tiles hold no whole heads."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tcsched._base.errors import Failed
from tcsched._runtime.emulated import emulate
from tcsched._runtime.kernel import Kernel
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.rotary_reference import RotaryReference
from tcsched._workloads.samples import outside_range, reference_of, sample_inputs, with_own_updated, wrong_update
from tcsched.emulator._arrays import lazy_random

_SAMPLED_HEADS = 4096


def check_rotary_launch(kernel: Kernel, extents: Mapping[str, int], *, exact: bool, seed: int) -> Kernel:
    """Run the kernel's last launch alone, on a random projection. Gives the kernel of the others, to be sampled.

    Raises Failed if an output is wrong.
    """
    assert isinstance(kernel.workload, Matmul) and kernel.workload.rotary
    workload, size, (*others, last) = (
        kernel.workload.at(**extents),
        kernel.workload.rotary.head_dim,
        kernel.program.launches,
    )
    reference, generator = reference_of(workload), np.random.default_rng([seed, exact])
    assert isinstance(reference, RotaryReference)
    inputs = sample_inputs(workload, exact=exact, seed=seed, make=lazy_random)
    projection = lazy_random(workload.output.shape_at({}), "float16", generator.standard_normal)

    alone, after = (
        replace(kernel, program=replace(kernel.program, launches=(last,))),
        with_own_updated(workload, inputs),
    )
    output = emulate(alone, after, initial_output=projection).output
    count = output.size // size
    heads = np.unique([0, count - 1, *generator.integers(count, size=_SAMPLED_HEADS)])
    before, found = (each.reshape(count, size)[heads].reshape(-1) for each in (projection, output))
    where = np.unravel_index((heads[:, None] * size + np.arange(size)).reshape(-1), output.shape)
    low, high = reference.rotated_range(inputs, (before, before), heads)
    if wrong := outside_range(found, low, high, where) or wrong_update(workload, inputs, after, output):
        raise Failed(wrong)
    plain = kernel.workload.without_rotary
    return replace(kernel, workload=plain, program=replace(kernel.program, launches=tuple(others)))
