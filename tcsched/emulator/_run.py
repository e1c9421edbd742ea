"""Launches a kernel in the core."""

import ctypes
import math
import re
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from tcsched._base.errors import Failed, Refused
from tcsched.emulator._arguments import Argument, Memory, pack_params
from tcsched.emulator._counters import FIELDS, Counters, gather_counters
from tcsched.emulator._library import MESSAGE_BYTES, Allocation, LaunchArgs, core
from tcsched.emulator._ptx import decode
from tcsched.emulator._stream import Stream

Dimensions = int | Sequence[int]

LARGEST_SHARED_BYTES = 227 * 1024  # of any GPU, for one block


class KernelFault(Failed):
    """A kernel did something that a GPU would refuse, or might get wrong.

    The message names the kernel, the block, the thread and the PTX line.
    """

    __module__ = "tcsched.emulator"

    @property
    def kind(self) -> str:
        """What went wrong, such as "out of bounds", "race" or "deadlock"."""
        return str(self).partition(":")[0]


@dataclass(frozen=True)
class Run:
    counters: Counters
    blocks_run: int
    blocks_total: int
    _memory: Memory = field(repr=False)

    def written(self, array: np.ndarray) -> np.ndarray:
        """The sorted flat indices of the elements that the kernel wrote, in an array that it was given."""
        return self._memory.written(array)

    def written_count(self, array: np.ndarray) -> int:
        return self.written(array).size


class _Loaded:
    """A decoded kernel, and the core's copy of it."""

    def __init__(self, ptx: str, name: str | None) -> None:
        self.program = decode(ptx, name)
        message = ctypes.create_string_buffer(MESSAGE_BYTES)
        self.handle = core().tcemu_load(self.program.blob, len(self.program.blob), message, MESSAGE_BYTES)
        if not self.handle:
            raise Failed(message.value.decode())
        weakref.finalize(self, core().tcemu_unload, self.handle).atexit = False


_load = lru_cache(maxsize=64)(_Loaded)


def _three(what: str, given: Dimensions) -> tuple[int, ...]:
    sizes = list(given) if isinstance(given, Iterable) else [given]
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise Refused(f"{what} must be one to three positive integers, not {given!r}")
    if max(sizes) >= 2**32:
        raise KernelFault(f"launch limits: the {what} {given!r} is past every GPU's")
    return (*map(int, sizes), 1, 1)[:3]


def _fault(message: str, ptx: str) -> KernelFault:
    if line := re.search(r"PTX line (\d+)$", message):
        message += ": " + " ".join(ptx.split("\n")[int(line[1]) - 1].split())[:200]
    return KernelFault(message)


def _launch_interruptibly(loaded: _Loaded, request: LaunchArgs, message: ctypes.Array[ctypes.c_char]) -> int:
    """Python handles Ctrl-C only between its own instructions, so the core runs in a thread while this one waits."""
    stop = ctypes.c_uint32()
    request.stop = ctypes.pointer(stop)
    with ThreadPoolExecutor(1) as pool:  # leaving it waits for the core, which holds pointers to the arrays
        try:
            return pool.submit(core().tcemu_launch, loaded.handle, request, message, MESSAGE_BYTES).result()
        finally:
            stop.value = 1


def run(
    ptx: str,
    *,
    grid: Dimensions,
    block: Dimensions,
    args: Sequence[Argument],
    shared_bytes: int = 0,
    name: str | None = None,
    cluster: Dimensions | None = None,
    stream: Stream | None = None,
    programmatic: bool = False,
    blocks: Iterable[int] | None = None,
    memory: Iterable[np.ndarray] = (),
    max_shared_bytes: int = LARGEST_SHARED_BYTES,
    checks: bool = True,
    threads: int = 0,
    max_steps: int = 0,
) -> Run:
    """`launch`, with the choices that tcemu_launch_args describes.

    `blocks` are linear indices, and each one's whole cluster runs. `memory` lists arrays that the kernel reaches only
    through addresses inside bytes.
    """
    if not isinstance(ptx, str):
        raise Refused(f"ptx must be a str, not {type(ptx).__name__}")
    if not isinstance(shared_bytes, int | np.integer) or not 0 <= shared_bytes < 2**63:
        raise Refused(f"shared_bytes must be a count of bytes, not {shared_bytes!r}")
    if not (isinstance(stream, Stream) or (stream is None and not programmatic)):
        raise Refused(f"stream must be the tcsched.emulator.Stream of the earlier launches, not {stream!r}")
    cluster_shape = (0, 0, 0) if cluster is None else _three("cluster", cluster)
    loaded = _load(ptx, name)
    arrays = Memory()
    params = pack_params(loaded.program, args, arrays)
    for array in memory:
        arrays.add(array)
    chosen = None if blocks is None else np.array(sorted(set(blocks)), np.uint64)
    counts = np.zeros((len(loaded.program.ops), FIELDS), np.uint64)
    blocks_run = ctypes.c_uint64()
    request = LaunchArgs(
        grid=_three("grid", grid),
        block=_three("block", block),
        cluster=cluster_shape,
        programmatic=bool(programmatic),
        stream=stream._enter(arrays) if stream else None,
        shared_bytes=shared_bytes,
        max_shared_bytes=max_shared_bytes,
        params=params,
        param_bytes=len(params),
        allocations=(Allocation * len(arrays.table))(*arrays.table),
        allocation_count=len(arrays.table),
        blocks=None if chosen is None else chosen.ctypes.data,
        block_count=0 if chosen is None else chosen.size,
        max_steps=max_steps,
        checks=checks,
        threads=threads,
        counts=counts.ctypes.data,
        blocks_run=ctypes.pointer(blocks_run),
    )
    message = ctypes.create_string_buffer(MESSAGE_BYTES)
    if _launch_interruptibly(loaded, request, message):
        raise _fault(message.value.decode(errors="replace"), ptx)
    if stream and not programmatic:
        stream._forget_earlier_launches()
    return Run(gather_counters(loaded.program.sources, counts), blocks_run.value, math.prod(request.grid), arrays)


def launch(
    ptx: str,
    *,
    grid: Dimensions,
    block: Dimensions,
    args: Sequence[Argument],
    shared_bytes: int = 0,
    name: str | None = None,
    cluster: Dimensions | None = None,
    stream: Stream | None = None,
    programmatic: bool = False,
) -> Counters:
    """Runs one kernel on the CPU with every check on, and returns what it counted.

    `args` holds a NumPy array for each pointer, which is changed in place, a number for each scalar, and bytes for
    each struct. `name` picks the kernel if the PTX has several. A faulty kernel raises `KernelFault`. PTX or arguments
    that the emulator cannot take raise `TcschedError`.

    `cluster` is a cluster's size in blocks, unless the kernel has `.reqnctapercluster`. A `programmatic` launch is
    checked as if it might start before the earlier launches of its `stream` end.
    """
    return run(
        ptx,
        grid=grid,
        block=block,
        args=args,
        shared_bytes=shared_bytes,
        name=name,
        cluster=cluster,
        stream=stream,
        programmatic=programmatic,
    ).counters
