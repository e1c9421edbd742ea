"""What a peer's compiler gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsched._runtime.program import Argument, Pointer

POINTERS = (Pointer("x"), Pointer("w"), Pointer("out"))


@dataclass(frozen=True)
class PeerKernel:
    """A GEMM is c[m, n] = a × b, summed in float32 or int32, and stored in that unless `half_output` was asked for."""

    name: str
    ptx: str
    cubin: bytes
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    # From a GEMM's a, b and c to the emulator's arguments. The arrays must also be listed as its `memory`.
    arguments: Callable[[np.ndarray, np.ndarray, np.ndarray], list[Any]] | None = None
    # The same for a driver, which calls a, b and c by a workload's names.
    launch_args: tuple[Argument, ...] = POINTERS
