"""One launch's accesses to global memory, counted by the emulator and told apart by tensor."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from tcsched._compiler.fallback.cuda.memory import VECTOR_BYTES
from tcsched.emulator._run import run

_SECTOR_BYTES = 32
# A tensor is small, as a bias or a row's mean is, if the kernel's largest has this many times its elements.
_SMALL_RATIO = 8
_ADDRESS_REGISTER = re.compile(r"%rd\d+")


@dataclass(frozen=True)
class Traffic:
    """A broadcast operand stays in the cache, so it counts once in `moved` and not at all in the rest."""

    launches: int = 0
    moved: int = 0  # bytes of the sectors that were requested
    fetched: int = 0  # the same, without broadcast operands
    used: int = 0  # of those bytes
    instructions: int = 0  # of warps
    widths: int = 0  # the bytes that a thread accesses, summed over those instructions
    narrow: int = 0  # those with fewer elements than 16 bytes of the widest dtype, except to small tensors

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def sector_use(self) -> float:
        return self.used / self.fetched

    @property
    def bytes_per_instruction(self) -> float:
        return self.widths / self.instructions


def measure(ptx: str, name: str, grid: Sequence[int], block: Sequence[int], arrays: Sequence[np.ndarray]) -> Traffic:
    """Runs the whole grid. `ptx` has one kernel, and `arrays` one array for each of its parameters."""
    counters = run(ptx, grid=grid, block=block, args=arrays, name=name, checks=False).counters
    parameters, lines = _parameters_by_line(ptx, name), [line for line in counters.lines if line.global_sectors]
    # Of a table that a gather reads, only the rows that it takes.
    accessed = (
        sum(line.global_bytes for line in lines if each in parameters[line.line]) for each in range(len(arrays))
    )
    largest = max(min(array.size, own // array.itemsize) for array, own in zip(arrays, accessed, strict=True))
    large = {each for each, array in enumerate(arrays) if array.size * _SMALL_RATIO > largest}
    lanes = VECTOR_BYTES // max(arrays[each].itemsize for each in large)
    total, of_broadcast = Traffic(launches=1), defaultdict[int, int](int)
    for line in lines:
        fetched, (parameter, *others) = line.global_sectors * _SECTOR_BYTES, parameters[line.line]
        is_small, width = not others and parameter not in large, _width(line.opcode)
        if is_small and line.opcode.startswith("ld"):
            of_broadcast[parameter] += fetched
        else:
            narrow = line.executed * (width < lanes * arrays[parameter].itemsize and not is_small)
            total += Traffic(0, fetched, fetched, line.global_bytes, line.executed, line.executed * width, narrow)
    return total + Traffic(moved=sum(min(fetched, arrays[each].nbytes) for each, fetched in of_broadcast.items()))


def _width(opcode: str) -> int:
    """16 for `ld.global.v4.u32`."""
    lanes, bits = re.findall(r"(?:\.v(\d))?\.[a-z]+(\d+)$", opcode)[0]
    return int(lanes or 1) * int(bits) // 8


def _parameters_by_line(ptx: str, name: str) -> dict[int, set[int]]:
    """For each load and store, the pointer parameters that its address was computed from."""
    lines = ptx.split("\n")
    start = next(number for number, line in enumerate(lines) if f".entry {name}(" in line)
    body = list(enumerate(lines[start:], start + 1))
    origins: dict[str, set[int]] = defaultdict(set)
    known = -1
    while known < (known := sum(map(len, origins.values()))):  # a loop carries addresses back to earlier lines
        for _, line in body:
            result, *operands = _ADDRESS_REGISTER.findall(line) or [""]
            if parameter := re.search(rf"ld\.param.*\[{name}_param_(\d+)\]", line):
                origins[result].add(int(parameter[1]))
            elif "[" not in line:
                origins[result].update(*(origins[operand] for operand in operands))
    addresses = ((number, re.search(r"\[(%rd\d+)", line)) for number, line in body)
    return {number: origins[address[1]] for number, address in addresses if address}
