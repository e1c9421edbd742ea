"""tcgen05: asynchronous MMAs into tensor memory, and that memory's allocation, loads and stores.

An address has a lane in its high half and a column in its low half. Every column holds 32 bits for each of 128 lanes.
Where `blocks` is 2, a pair of blocks takes part, and all of a kernel's instructions must say so.
"""

from collections.abc import Iterable, Iterator, Sequence

from tcsched._kernels.hardware import TCGEN05_M
from tcsched._kernels.templates.tirx.builder import KernelBuilder, typed
from tcsched._kernels.templates.tirx.ptx.inline import Written, instruction
from tcsched._kernels.templates.tirx.shared_tiles import DESCRIPTOR_STRIDE, MatrixDescriptor, OperandTile
from tcsched._tvm.aliases import PrimExpr

DESCRIPTOR_HIGH_WORD = DESCRIPTOR_STRIDE | 1 << 14 | 2 << 29  # Blackwell's format, and the 128-byte swizzle
# The instruction descriptor's codes.
_ACCUMULATOR_TYPES = {"float16": 0, "float32": 1, "int32": 2}
_KINDS_AND_OPERAND_TYPES = {"float16": ("f16", 0), "int8": ("i8", 1)}
_MOST_REPEATS = 8  # an instruction's registers must be neighbours, and ptxas places short runs more easily

_Part = tuple[int, int, Sequence[PrimExpr]]  # of a transfer: its first column, its repeats and its registers


def offset_of(lane: PrimExpr, column: PrimExpr) -> PrimExpr:
    return (lane << 16) + column


def allocate(kernel: KernelBuilder, result: PrimExpr, columns: int, blocks: int = 1) -> None:
    """A whole warp of each block calls this, and it writes the address to shared memory at `result`."""
    assert not kernel.has_waited, "the next kernel may start after the wait, and would take the memory and wait for us"
    text = f"tcgen05.alloc.cta_group::{blocks}.sync.aligned.shared::cta.b32 [{{result}}], {{columns}};"
    instruction(kernel, text, result=result, columns=columns)
    # Until this, the SM would keep any other block that wants tensor memory from starting.
    instruction(kernel, f"tcgen05.relinquish_alloc_permit.cta_group::{blocks}.sync.aligned;")


def free(kernel: KernelBuilder, address: PrimExpr, columns: int, blocks: int = 1) -> None:
    text = f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 {{address}}, {{columns}};"
    instruction(kernel, text, address=address, columns=columns)


def instruction_descriptor(accumulate: str, a: OperandTile | None, b: OperandTile, blocks: int = 1) -> int:
    """Dense, with nothing negated. Integers wrap, as they do in the other MMAs. In tensor memory, A has no tile."""
    _, operand_type = _KINDS_AND_OPERAND_TYPES[b.dtype]
    types = _ACCUMULATOR_TYPES[accumulate] << 4 | operand_type << 7 | operand_type << 10
    transposes = (a is not None and not a.k_major) << 15 | (not b.k_major) << 16
    return types | transposes | blocks * b.extent // 8 << 17 | blocks * TCGEN05_M // 16 << 24


def multiply(
    kernel: KernelBuilder,
    accumulate: str,
    d: PrimExpr,
    a: MatrixDescriptor | PrimExpr,
    b: MatrixDescriptor,
    adds: PrimExpr,
    blocks: int = 1,
) -> None:
    """One thread has 128 rows of A multiplied by all of B's tile. Unless it `adds`, the product overwrites `d`.

    `a` may be an address in tensor memory, where a lane has a row, packed along K. For a pair, a thread of the
    first block calls it. Each block then has its own rows of A and of the product, and half of B's columns.
    """
    kind, _ = _KINDS_AND_OPERAND_TYPES[b.tile.dtype]
    a_tile, a_bits = (a.tile, a.encoded(DESCRIPTOR_HIGH_WORD)) if isinstance(a, MatrixDescriptor) else (None, a)
    text = f"tcgen05.mma.cta_group::{blocks}.kind::{kind} "
    text += f"[{{d}}], {'{a}' if a_tile else '[{a}]'}, {{b}}, {{shape}}, {{adds}};"
    shape = typed(instruction_descriptor(accumulate, a_tile, b.tile, blocks), "uint32")
    instruction(kernel, text, d=d, a=a_bits, b=b.encoded(DESCRIPTOR_HIGH_WORD), shape=shape, adds=adds)


def arrive_when_done(kernel: KernelBuilder, barrier: PrimExpr, blocks: int = 1) -> None:
    """Arrive at an mbarrier, in each block, once this thread's MMAs have finished. The thread goes on meanwhile."""
    text = f"tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.shared::cluster"
    if blocks == 1:
        instruction(kernel, text + ".b64 [{barrier}];", barrier=barrier)
    else:
        mask = typed(2**blocks - 1, "uint16")
        instruction(kernel, text + ".multicast::cluster.b64 [{barrier}], {mask};", barrier=barrier, mask=mask)


def start_load(kernel: KernelBuilder, address: PrimExpr, columns: int, dtype: str) -> list[PrimExpr]:
    """Each thread gets these columns of one lane, once it has called `wait_for_load`."""
    registers = kernel.registers("accumulator", columns, dtype)
    text = f"tcgen05.ld.sync.aligned.32x32b.x{columns}.b32 {{registers}}, [{{address}}];"
    instruction(kernel, text, registers=Written(registers), address=address)
    return registers


def start_loading_tiles(kernel: KernelBuilder, address: PrimExpr, registers: Sequence[PrimExpr]) -> None:
    """A warp gets 16 lanes as a row of mma.sync's accumulator tiles: four registers for each 8 columns."""
    for column, repeats, part in _in_powers_of_two(registers, each=4, columns_each=8):
        text = f"tcgen05.ld.sync.aligned.16x256b.x{repeats}.b32 {{registers}}, [{{address}}];"
        instruction(kernel, text, registers=Written(part), address=address + column)


def start_storing_tiles(kernel: KernelBuilder, address: PrimExpr, registers: Sequence[PrimExpr]) -> None:
    """The reverse of `start_loading_tiles`."""
    _start_store(kernel, "16x256b", address, _in_powers_of_two(registers, each=4, columns_each=8))


def start_storing_halves(kernel: KernelBuilder, address: PrimExpr, words: Sequence[PrimExpr]) -> None:
    """As `start_storing_tiles`, for tiles whose pairs of columns are packed into one. An MMA can take them as A."""
    _start_store(kernel, "16x128b", address, _in_powers_of_two(words, each=2, columns_each=4))


def _start_store(kernel: KernelBuilder, shape: str, address: PrimExpr, parts: Iterable[_Part]) -> None:
    for column, repeats, part in parts:
        text = f"tcgen05.st.sync.aligned.{shape}.x{repeats}.b32 [{{address}}], {{registers}};"
        instruction(kernel, text, address=address + column, registers=part)


def _in_powers_of_two(registers: Sequence[PrimExpr], *, each: int, columns_each: int) -> Iterator[_Part]:
    """An instruction repeats its shape, which has `each` registers, a power of two times."""
    done, count = 0, len(registers) // each
    while done < count:
        repeats = min(1 << (count - done).bit_length() - 1, _MOST_REPEATS)
        yield done * columns_each, repeats, registers[done * each : (done + repeats) * each]
        done += repeats


def wait_for_stores(kernel: KernelBuilder) -> None:
    instruction(kernel, "tcgen05.wait::st.sync.aligned;")


def wait_for_load(kernel: KernelBuilder, registers: list[PrimExpr]) -> None:
    """Naming the registers keeps the compiler from using them sooner."""
    instruction(kernel, "tcgen05.wait::ld.sync.aligned;", registers=Written(registers, also_read=True))


def fence_before_arriving(kernel: KernelBuilder) -> None:
    """An mbarrier orders tcgen05 instructions only between this fence and `fence_after_waiting`."""
    instruction(kernel, "tcgen05.fence::before_thread_sync;")


def fence_after_waiting(kernel: KernelBuilder) -> None:
    instruction(kernel, "tcgen05.fence::after_thread_sync;")
