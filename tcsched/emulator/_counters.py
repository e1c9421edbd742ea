"""What a launch did. These figures model the PTX, which ptxas may merge, split or drop."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tcsched.emulator._ptx.program import Source

_CLASSES = {
    "tensor": ("mma", "wmma.mma", "wgmma.mma_async", "tcgen05.mma"),
    "synchronization": (
        *("bar", "barrier", "mbarrier", "fence", "membar", "wgmma", "tcgen05", "cp.async.mbarrier"),
        *(f"cp.async{bulk}.{verb}" for bulk in ("", ".bulk") for verb in ("commit_group", "wait_group", "wait_all")),
    ),
    "memory": ("ld", "st", "ldmatrix", "stmatrix", "wmma", "cp", "atom", "red", "prefetch", "tcgen05.ld", "tcgen05.st"),
    "warp": ("shfl", "vote", "redux", "elect", "activemask"),
    "control": ("bra", "call", "ret", "exit", "trap", "setmaxnreg", "nanosleep", "griddepcontrol"),
    "move": ("mov", "cvta", "mapa", "getctarank", "ld.param", "st.param"),
}
_CLASS_OF_PREFIX = {prefix: name for name, prefixes in _CLASSES.items() for prefix in prefixes}
_SECTOR_BYTES = 32


class LineCounters(NamedTuple):
    """One PTX instruction, summed over the warps that ran it."""

    line: int
    opcode: str
    executed: int
    macs: int
    shared_wavefronts: int
    bank_conflicts: int
    global_sectors: int
    global_bytes: int


FIELDS = len(LineCounters._fields) - 2  # of tcemu_counts


@dataclass(frozen=True)
class Counters:
    instructions: dict[str, int]  # warp instructions, by class
    macs: int  # multiply-accumulates on tensor cores
    shared_wavefronts: int
    bank_conflicts: int  # the wavefronts beyond the fewest possible
    global_sectors: int  # of 32 bytes, counted for each request
    global_bytes: int  # the bytes of those sectors that were asked for
    l2_read_bytes: int  # of the sectors that loads ask for; a multicast asks once for all its blocks
    lines: tuple[LineCounters, ...] = field(repr=False)


def _class_of(opcode: str) -> str:
    prefix = opcode
    while prefix and prefix not in _CLASS_OF_PREFIX:
        prefix = prefix.rpartition(".")[0]
    return _CLASS_OF_PREFIX.get(prefix, "arithmetic")


def _is_store(opcode: str) -> bool:
    return opcode.startswith(("st.", "wmma.store")) or "bulk_group" in opcode


def gather_counters(sources: Sequence[Source], counts: np.ndarray) -> Counters:
    """Turns the core's counts for each op into counts for each PTX instruction."""
    starts = [source.first_op for source in sources]
    per_source = np.add.reduceat(counts, starts)
    per_source[:, 0] = np.maximum.reduceat(counts[:, 0], starts)  # however many ops it has, an instruction runs once
    lines = tuple(
        LineCounters(source.line, source.opcode, *values)
        for source, values in zip(sources, per_source.tolist(), strict=True)
        if values[0]
    )
    by_opcode: Counter[str] = Counter()
    for line in lines:
        by_opcode[line.opcode] += line.executed
    instructions = dict.fromkeys((*_CLASSES, "arithmetic"), 0)
    for opcode, executed in by_opcode.items():
        instructions[_class_of(opcode)] += executed
    _, macs, wavefronts, conflicts, sectors, used = per_source.sum(axis=0).tolist()
    loaded = _SECTOR_BYTES * sum(line.global_sectors for line in lines if not _is_store(line.opcode))
    return Counters(instructions, macs, wavefronts, conflicts, sectors, used, loaded, lines)
