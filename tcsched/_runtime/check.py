"""Checking a kernel against NumPy on a device: whole if the workload is small, and by sample if it is large.

There are two inputs. Small integers must match exactly, and with random reals every output must lie within its bound.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tcsched._base.dtypes import is_integer
from tcsched._base.errors import Failed, Refused
from tcsched._base.sizes import bind
from tcsched._cuda.driver import CudaError
from tcsched._runtime.arguments import POISON
from tcsched._runtime.call import call_kernel
from tcsched._runtime.kernel import Kernel
from tcsched._workloads.gemm.matmul import rotary_of
from tcsched._workloads.gemm.rotary import LAUNCH_SUFFIX
from tcsched._workloads.records import TensorSpec, Workload
from tcsched._workloads.samples import Draw, outside_range, reference_of, sample_inputs, with_own_updated, wrong_update

# About a second of the emulator or of NumPy, for each input.
MACS_AT_MOST = 2**30
_ELEMENTS_AT_MOST = 2**23
_MACS_IN_A_TILE = 2**36  # a sample is of whole tiles, whose operands the reference holds in float64
_SAMPLE_SIDE = 256  # on a GPU, the square of this many outputs are compared
_DOUBLINGS = 15  # of the extents, which turn a single row into more tiles than a GPU splits K for
_PERIOD = 1_000_003  # a prime, so that no slip of a power of two lands on the same values


@dataclass(frozen=True)
class Check:
    device: str
    failure: str | None  # None if the kernel passed
    sampled: bool
    # At the typical extents, for the input that had the fewest compared.
    outputs_checked: int
    outputs_total: int

    def __str__(self) -> str:
        if self.failure:
            return f"FAILED: {self.failure}"
        if self.sampled:
            return f"ok, sampled {self.outputs_checked:,} of {self.outputs_total:,} outputs"
        return f"ok, all {self.outputs_total:,} outputs"


def check_kernel(
    kernel: Kernel, device: str = "emulator", *, seed: int = 0, macs: int = MACS_AT_MOST, ordinal: int = 0
) -> Check:
    """Run `kernel` on "emulator" or "gpu" number `ordinal`, and compare. A workload of more than `macs` is sampled.

    A fault that the emulator finds is a failed check. A CudaError is raised, since it has spoilt the process.
    """
    total = _elements(kernel.workload.at().output)
    checked, sampled = total, False
    for extents, exact in _trials(kernel):
        try:
            count = _compare(kernel, device, extents, exact=exact, seed=seed, macs=macs, ordinal=ordinal)
        except CudaError:
            raise
        except MemoryError:
            raise Refused(f"checking {kernel.workload} needs more memory than this process may use.") from None
        except Failed as error:
            at = "".join(f" and {key}={value}" for key, value in extents.items())
            failure = f"with {'small integers' if exact else 'random values'}{at}, {error}"
            return Check(device, failure, sampled, 0, total)
        sampled = sampled or count < _elements(kernel.workload.at(**extents).output)
        checked = min(checked, count) if extents == kernel.workload.extents else checked
    return Check(device, None, sampled, checked, total)


def large_inputs(workload: Workload, *, exact: bool, seed: int = 0) -> list[np.ndarray]:
    """Inputs of any size for a GPU. Drawing costs more than copying, so a large one repeats its values."""
    return sample_inputs(workload, exact=exact, seed=seed, make=_repeating)


def _repeating(shape: tuple[int, ...], dtype: str, draw: Draw) -> np.ndarray:
    return np.resize(draw(min(math.prod(shape), _PERIOD)), shape)


def _trials(kernel: Kernel) -> Iterator[tuple[dict[str, int], bool]]:
    """The run-time extents and the kind of input of each run.

    Extents are tried at their least, past the typical, and at the first doubling that each other launch takes.
    """
    workload = kernel.workload
    yield workload.extents, True
    yield workload.extents, False
    if workload.dynamic:
        yield workload.least_extents, True
        ragged = {key: (value + 1 + value // 8) | 1 for key, value in workload.extents.items()}
        yield ragged, True
        doubled = [
            workload.extents | {key: workload.extents[key] << step for key in workload.tuned_keys}
            for step in range(1, _DOUBLINGS)
        ]
        for condition in dict.fromkeys(launch.condition for launch in kernel.program.launches):
            taken = [extents for extents in doubled if bind(condition, extents)]
            if taken and not bind(condition, ragged) and not bind(condition, workload.extents):
                yield taken[0], True


def _elements(tensor: TensorSpec) -> int:
    return math.prod(tensor.shape_at({}))


def _compare(
    kernel: Kernel, device: str, extents: dict[str, int], *, exact: bool, seed: int, macs: int, ordinal: int
) -> int:
    """Run once, and give the number of outputs that were compared. Raises Failed if one is wrong."""
    workload, kernel = kernel.workload.at(**extents), kernel.running_at(extents)
    tiles = reference_of(workload).tiles(kernel.config).as_built_for(kernel.workload)
    if device == "emulator" and tiles.macs_each > _MACS_IN_A_TILE:
        raise Refused(
            f"{workload} is too large to check: one tile takes {tiles.macs_each:,} multiply-accumulates, "
            f"and the limit is {_MACS_IN_A_TILE:,}."
        )
    cost = tiles.count * tiles.macs_each if device == "emulator" else workload.macs
    if cost <= macs and sum(map(_elements, (*workload.inputs, workload.output))) <= _ELEMENTS_AT_MOST:
        inputs, low, high = _whole_case(workload, exact, seed)
        if wrong := outside_range(_call(kernel, workload, inputs, device, ordinal), low, high):
            raise Failed(wrong)
        return low.size
    # A pack carries this module, but not the emulator.
    if device == "emulator" and kernel.program.launches[-1].name.endswith(LAUNCH_SUFFIX):
        from tcsched._runtime.check_rotary import check_rotary_launch

        projection = check_rotary_launch(kernel, extents, exact=exact, seed=seed)
        extents = {key: extents[key] for key in projection.workload.dynamic}
        return _compare(projection, device, extents, exact=exact, seed=seed, macs=macs, ordinal=ordinal)
    if device == "emulator" and not rotary_of(workload):  # which has few rows here, and needs all of its tiles
        from tcsched._runtime.check_blocks import run_sample
        from tcsched.emulator._arrays import lazy_random

        inputs = sample_inputs(workload, exact=exact, seed=seed, make=lazy_random)
        sample = run_sample(kernel, tiles, extents, inputs, macs=macs, seed=seed + exact)
        output, points = sample.output, sample.points
        low, high = reference_of(workload).allowed_range_at(inputs, points, exact=exact)
    else:
        inputs, points, low, high = _sampled_case(workload, exact, seed)
        output = _call(kernel, workload, inputs, device, ordinal)
        _require_written(output)
    _require_within(output, points, low, high)
    return len(points)


def _call(kernel: Kernel, workload: Workload, inputs: Sequence[np.ndarray], device: str, ordinal: int) -> np.ndarray:
    """The output. Raises Failed if an input that the kernel writes to is wrong. The given arrays stay as they are."""
    after = with_own_updated(workload, inputs)
    output = call_kernel(kernel, after, device, ordinal)
    if wrong := wrong_update(workload, inputs, after, output):
        raise Failed(wrong)
    return output


# A tuner checks many kernels of one workload in a row, so these two keep that workload's cases.
@functools.lru_cache(maxsize=4)
def _whole_case(workload: Workload, exact: bool, seed: int) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    inputs = sample_inputs(workload, exact=exact, seed=seed)
    return inputs, *reference_of(workload).allowed_range(inputs, exact=exact)


@functools.lru_cache(maxsize=2)
def _sampled_case(
    workload: Workload, exact: bool, seed: int
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray, np.ndarray]:
    inputs = large_inputs(workload, exact=exact, seed=seed)
    points = reference_of(workload).sample_points(_SAMPLE_SIDE, seed + exact)
    return inputs, points, *reference_of(workload).allowed_range_at(inputs, points, exact=exact)


def _require_written(output: np.ndarray) -> None:
    """Outside the sample too. The poison that an output starts with is a NaN, but as an integer it may be right."""
    if is_integer(output.dtype.name):
        return
    bits = output.view(f"uint{8 * output.itemsize}")
    poisoned = bits == int.from_bytes(bytes([POISON]) * output.itemsize, "little")
    if poisoned.any():
        raise Failed(f"{np.count_nonzero(poisoned)} of {output.size} outputs were not written")


def _require_within(output: np.ndarray, points: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    where = np.unravel_index(points, output.shape)
    if wrong := outside_range(output[where], low, high, where):
        raise Failed(wrong)
