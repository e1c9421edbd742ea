"""CUDA source and how to launch it: the one record that a template or the fallback writes, and that each host reads.

There are three hosts: Python's (`host.py`), C's (`_tools/export/launch.c`) and TVM's (`_compiler/codegen/host.py`).
A `Size` here may follow the run-time extents, and a host evaluates it for each call.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, Generic, TypeAlias, TypeVar

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import Size, Symbolic, bind, ceil_div, maximum, minimum, names_in, symbol
from tcsched._cuda.gpus import MAX_GRID_X, Gpu
from tcsched._runtime.arguments import ALIGNMENT
from tcsched._workloads.records import MAX_EXTENT

WORKSPACE = "workspace"  # the name of the scratch tensor, which need not be cleared
COUNTERS = "counters"  # the name of the words that count a tile's blocks: zeros before a launch, and after it
COUNTER_BYTES = 4
FLAGS = "flags"  # the name of the bytes that a model's kernel sets when a value fails a check
SM_COUNT = "sms"  # the name by which a grid follows the GPU that runs it

_LARGE_TENSOR_BYTES, _LARGE_TENSOR_BIT = 128 * 1024, 1 << 21

_Size = TypeVar("_Size", bound=Size)  # an int, once a host has evaluated it


@dataclass(frozen=True)
class Pointer:
    """A launch argument: a tensor's address."""

    tensor: str
    alignment: int = ALIGNMENT


@dataclass(frozen=True)
class Scalar(Generic[_Size]):
    """A launch argument: an integer, such as a run-time extent."""

    value: _Size
    dtype: str = "int32"


@dataclass(frozen=True)
class TensorMap(Generic[_Size]):
    """A launch argument: a tiled CUtensorMap, passed by value.

    Element strides are 1, nothing is interleaved, L2 promotion is 128 bytes, and what lies out of bounds reads as zero.
    """

    tensor: str
    dtype: str
    dims: tuple[_Size, ...]  # innermost first
    stride_bytes: tuple[_Size, ...]  # of every dimension but the innermost
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128
    alignment: int = ALIGNMENT
    offset_bytes: int = 0  # of its first element in the tensor; a multiple of 16

    def bits_to_clear(self, gpu: Gpu) -> Size:
        """Of the encoded map's second 64-bit word.

        Up to CUDA 13.1 the driver may mark a small tensor as a large one, and Blackwell's TMA then reads past its end.
        Later drivers clear the bit themselves. CUTLASS and Triton work around it in this way.
        """
        nbytes = self.dims[0] * itemsize(self.dtype)
        nbytes += sum((dim - 1) * stride for dim, stride in zip(self.dims[1:], self.stride_bytes, strict=True))
        is_small = minimum(maximum(_LARGE_TENSOR_BYTES - nbytes, 0), 1)
        return is_small * _LARGE_TENSOR_BIT if gpu.capability >= 100 else 0


Argument: TypeAlias = Pointer | Scalar | TensorMap


@dataclass(frozen=True)
class Launch(Generic[_Size]):
    name: str
    grid: tuple[_Size, _Size, _Size]
    block: tuple[int, int, int]
    shared_bytes: int  # dynamic shared memory; above 48 KiB the host must opt in
    args: tuple[Argument, ...]
    # Sizes that the code's integer types must hold, each with its greatest value. A host refuses a call above one.
    limits: tuple[tuple[_Size, int], ...] = ()
    cluster: int = 1  # blocks along x, of which the grid is a multiple
    # Whether the code has `griddepcontrol.wait`, so that it may start before the launch before it has ended.
    programmatic: bool = False
    condition: Size = 1  # of the run-time extents. Where it fails, a host neither makes the launch nor checks it
    is_prologue: bool = False  # it prepares operands for the launch that multiplies, as a norm does

    @staticmethod
    def over_tiles(
        name: str,
        tiling: Sequence[tuple[Size, int]],
        block: tuple[int, int, int],
        shared_bytes: int,
        args: tuple[Argument, ...],
    ) -> "Launch":
        """A block for each tile of `tiling`'s (size, tile) pairs, in code that counts in 32 bits."""
        blocks = math.prod(ceil_div(size, tile) for size, tile in tiling)
        counted = [*(arg.value for arg in args if isinstance(arg, Scalar)), *(size for size, _ in tiling)]
        limits = {blocks: MAX_GRID_X} | dict.fromkeys(counted, MAX_EXTENT)
        at_run_time = tuple((size, greatest) for size, greatest in limits.items() if isinstance(size, Symbolic))
        return Launch(name, (blocks, 1, 1), block, shared_bytes, args, at_run_time)

    def persistent(self: "Launch[Size]", blocks_per_sm: int = 1) -> "Launch":
        """At most so many blocks for each SM, in whole clusters.

        It is for code in which block i of n takes every n-th tile, so that any number of clusters is right.
        """
        clusters = ceil_div(self.grid[0], self.cluster)
        if blocks_per_sm > 1:  # fewer blocks would not share the SMs evenly
            resident = symbol(SM_COUNT) * blocks_per_sm // self.cluster
            return replace(self, grid=(minimum(clusters, resident) * self.cluster, 1, 1))
        # No more clusters than the last wave needs: the rest would only compete for L2 and power.
        waves = ceil_div(clusters, symbol(SM_COUNT) // self.cluster)
        return replace(self, grid=(ceil_div(clusters, waves) * self.cluster, 1, 1))

    @property
    def uses_counters(self) -> bool:
        return Pointer(COUNTERS) in self.args

    @property
    def is_persistent(self) -> bool:
        return SM_COUNT in names_in(self.grid[0])


@dataclass(frozen=True)
class Program:
    source: str
    launches: tuple[Launch, ...]  # in order, on one stream
    workspace_bytes: Size = 0
    arch: str | None = None  # what to compile for, if its instructions need more than the GPU's usual arch
    # The condition and the config of launches that take over at extents which the kernel's own config does not suit.
    other_configs: tuple[tuple[Size, Mapping[str, Any]], ...] = ()
    # How many. A model's kernels share theirs. Elsewhere they are the workspace's last words, which the host clears.
    counters: int = 0

    @property
    def main_index(self) -> int:
        """Of the first launch that is no prologue. The kernel's config describes that one."""
        return sum(launch.is_prologue for launch in self.launches)

    @property
    def sets_flags(self) -> bool:
        return any(Pointer(FLAGS, 1) in launch.args for launch in self.launches)

    def alone(self) -> "Program":
        """As it is called outside a model: it starts once the caller's earlier work has ended, and is timed so."""
        firsts = {launch.condition: launch for launch in reversed(self.launches)}.values()
        launches = (replace(each, programmatic=False) if each in firsts else each for each in self.launches)
        return replace(self, launches=tuple(launches))

    def launches_at(self, extents: Mapping[str, int], sms: int) -> tuple[Launch[int], ...]:
        """The launches that are made at these extents, with a number in the place of each size."""
        made = tuple(launch for launch in self.launches if bind(launch.condition, extents))
        return _evaluated(made, {**extents, SM_COUNT: sms})


def _evaluated(part: Any, values: Mapping[str, int]) -> Any:
    if isinstance(part, Symbolic):
        return bind(part, values)
    if isinstance(part, tuple):
        return tuple(_evaluated(each, values) for each in part)
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{name: _evaluated(each, values) for name, each in vars(part).items()})
    return part
