"""A decoded kernel, and the blob that carries it to the core (read by _core/program.cpp)."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from functools import cached_property
from typing import NamedTuple

MAGIC = b"TCEMU\0\0\2"  # the last byte is the version
WINDOW_SHIFT = 60  # a generic address holds its space above this bit
MODULE_DATA = 0xF << 56  # where .global and .const variables lie
SHARED_START = 1024
RANK_SHIFT = 24  # a shared address holds its block's rank in the cluster from this bit on


class Space(IntEnum):
    GENERIC = 0
    GLOBAL = 1
    SHARED = 2
    LOCAL = 3
    PARAM = 4
    SHARED_CLUSTER = 5

    @property
    def window(self) -> int:
        """The generic address of this space's address 0."""
        if self == Space.SHARED_CLUSTER:
            return Space.SHARED.window
        return 0 if self <= Space.GLOBAL else self << WINDOW_SHIFT


class Semantics(IntFlag):
    """An instruction's part in the memory consistency model. A weak access has no scope."""

    WEAK = 0
    BLOCK = 1
    CLUSTER = 2
    GPU = 3  # or wider
    ACQUIRES = 1 << 2
    RELEASES = 1 << 3
    ATOMIC = 1 << 4
    COMPARES = 1 << 5
    NON_COHERENT = 1 << 6
    IN_BULK_GROUP = 1 << 7


class Flow(IntEnum):
    WAIT = 0
    JUMP = 1
    EXIT = 2


ROUNDINGS = ("rn", "rz", "rm", "rp")
ELEMENTS = ("f16", "bf16", "s8", "u8", "f32", "s32")


class Address(NamedTuple):
    space: Space
    row: int
    wide: bool
    offset: int


@dataclass
class Op:
    """One step of the core. A PTX instruction becomes one or a few."""

    name: str
    line: int
    guard: int
    negated: bool
    outputs: list[int]
    inputs: Sequence[int]
    addresses: Sequence[Address]
    options: list[int]
    flow: Flow = Flow.WAIT
    rounding: int = 0
    copies: bool = False
    semantics: Semantics = Semantics.WEAK


class Source(NamedTuple):
    """A PTX instruction, and the first of its ops."""

    first_op: int
    line: int
    opcode: str


@dataclass
class Program:
    name: str
    rows: int = 0
    static_shared_bytes: int = 0
    dynamic_shared_start: int = 0
    local_bytes: int = 0
    param_bytes: int = 0
    max_threads: int = 0
    required_block: tuple[int, ...] = (0, 0, 0)
    max_registers: int = 0
    required_cluster: tuple[int, ...] = (0, 0, 0)
    max_cluster_size: int = 0
    explicit_cluster: bool = False
    cta_group: int = 0  # of its tcgen05 instructions
    params: list[tuple[int, int]] = field(default_factory=list)  # offset, size
    param_types: list[str] = field(default_factory=list)
    constants: list[tuple[int, bool, int]] = field(default_factory=list)  # row, wide, value
    specials: dict[str, int] = field(default_factory=dict)  # name: row
    param_registers: list[tuple[int, int, int]] = field(default_factory=list)  # row, offset, size
    module_data: bytearray = field(default_factory=bytearray)
    ops: list[Op] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)

    @cached_property
    def blob(self) -> bytes:
        words = array("Q", MAGIC)

        def text(data: bytes | bytearray) -> None:
            words.append(len(data))
            words.frombytes(data + bytes(-len(data) % 8))

        def records(items: Sequence[Iterable[int]]) -> None:
            words.append(len(items))
            for item in items:
                words.extend(item)

        text(self.name.encode())
        words.extend((self.rows, self.static_shared_bytes, self.dynamic_shared_start, self.local_bytes))
        words.extend((self.param_bytes, self.max_threads, *self.required_block, self.max_registers))
        words.extend((*self.required_cluster, self.max_cluster_size, self.explicit_cluster, self.cta_group))
        records(self.params)
        records(self.constants)
        words.append(len(self.specials))
        for name, row in self.specials.items():
            words.append(row)
            text(name.encode())
        records(self.param_registers)
        text(self.module_data)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(op.name for op in self.ops))}
        words.append(len(numbers))
        for name in numbers:
            text(name.encode())
        words.append(len(self.ops))
        for op in self.ops:
            words.extend((numbers[op.name], op.semantics, op.line, op.guard, op.negated, op.flow, op.rounding))
            words.extend((len(op.outputs), op.copies, len(op.outputs) + len(op.inputs), *op.outputs, *op.inputs))
            records(op.addresses)
            words.extend((len(op.options), *op.options))
        return words.tobytes()
