"""Loads and stores. Those that a thread makes to neighbouring elements become one access of up to 16 bytes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tcsched._compiler.fallback.cuda.syntax import C_TYPES
from tcsched._compiler.fallback.ir.indices import Index
from tcsched._compiler.fallback.ir.values import FALSE, TRUE, Value, constant, itemsize, value

VECTOR_BYTES = 16
_VECTOR_TYPES = {
    **{"float32": "float", "int32": "int", "uint32": "uint"},
    **{"float64": "double", "int64": "longlong", "uint64": "ulonglong"},
}
_WORD_TYPES = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}


@dataclass(eq=False)
class Buffer:
    name: str
    dtype: str
    size: Index
    alignment: int = 1  # the bytes of its widest access so far

    @property
    def c_type(self) -> str:
        return "unsigned char" if self.dtype == "bool" else C_TYPES[self.dtype]

    def load(self, offset: Index, guard: Value = TRUE) -> Value:
        if guard is FALSE or self.size == 0:
            return constant(0, self.dtype)
        is_safe = offset.low >= 0 and offset.high < self.size.low
        return value("load", self.dtype, self, offset, TRUE if is_safe else guard)


class Access(NamedTuple):
    buffer: Buffer
    offset: Index
    guard: Value
    element: Value  # what is stored, or the load itself


Vector = list[list[Access]]  # for each of some neighbouring elements, the accesses to it


def in_vectors(accesses: Sequence[Access]) -> Iterator[Vector]:
    """Each is as wide as its offset is known to be aligned."""
    runs: dict[tuple[Buffer, object], dict[int, list[Access]]] = defaultdict(lambda: defaultdict(list))
    for access in accesses:
        runs[access.buffer, access.offset.key][access.offset.constant].append(access)
    for (buffer, _), run in runs.items():
        terms = next(iter(run.values()))[0].offset.terms
        widest = math.gcd(VECTOR_BYTES // itemsize(buffer.dtype), *terms.values())
        for first in sorted(run):
            width = math.gcd(widest, first) if first in run else 0
            while not all(first + lane in run for lane in range(width)):
                width //= 2
            if width:
                buffer.alignment = max(buffer.alignment, width * itemsize(buffer.dtype))
                yield [run.pop(first + lane) for lane in range(width)]


def may_be_widened_past_the_end(access: Access, width: int) -> bool:
    """Where NVRTC can see the alignment, it loads three elements as four, even if the fourth is not in the tensor."""
    buffer, offset = access.buffer, access.offset
    aligned = math.gcd(VECTOR_BYTES // itemsize(buffer.dtype), *offset.terms.values())
    is_near_the_end = not buffer.size.is_multiple_of(aligned) and offset.high + aligned > buffer.size.low
    return aligned > max(width, 2) and is_near_the_end


def vector_type(dtype: str, width: int) -> str:
    """Elements of under four bytes are packed in words, or NVRTC would move them a few at a time."""
    return f"{_VECTOR_TYPES[dtype]}{width}" if dtype in _VECTOR_TYPES else _WORD_TYPES[width * itemsize(dtype)]


def unpacked(vector: str, dtype: str, width: int) -> list[str]:
    if dtype in _VECTOR_TYPES:
        return [f"{vector}.{'xyzw'[lane]}" for lane in range(width)]
    size = itemsize(dtype)
    words = [f"{vector}.{'xyzw'[lane * size // 4]}" if width * size > 4 else vector for lane in range(width)]
    return [f"({C_TYPES[f'uint{8 * size}']})({word} >> {lane * size % 4 * 8})" for lane, word in enumerate(words)]


def packed(elements: Sequence[str], dtype: str) -> str:
    size = itemsize(dtype)
    if dtype not in _VECTOR_TYPES:
        bits = [
            f"(unsigned)({C_TYPES[f'uint{8 * size}']}){each} << {at * size % 4 * 8}" for at, each in enumerate(elements)
        ]
        words = [" | ".join(bits[first : first + 4 // size]) for first in range(0, len(bits), 4 // size)]
    else:
        words = list(elements)
    return words[0] if len(words) == 1 else f"make_{vector_type(dtype, len(elements))}({', '.join(words)})"
