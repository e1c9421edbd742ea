"""Blackwell's tensor memory and MMA, for one block or a pair."""

from tcsched.emulator._ptx.builder import Builder
from tcsched.emulator._ptx.instruction import Decoder, Instruction, elements
from tcsched.emulator._ptx.memory import SHARED, take_space
from tcsched.emulator._ptx.program import Space
from tcsched.emulator._ptx.syntax import Malformed, integer

# How many registers one repeat of each shape takes. The core numbers the shapes in this order.
_SHAPES = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}
_MAX_REGISTERS = 128
_COLUMNS = 512


def _take_cta_group(b: Builder, i: Instruction) -> int:
    blocks = int(i.need("cta_group::1", "cta_group::2")[-1])
    if b.program.cta_group not in (0, blocks):
        raise Malformed("all the tcgen05 instructions of a kernel must have the same .cta_group")
    b.program.cta_group = blocks
    return blocks


def _tensor_address(b: Builder, operand: str) -> int:
    """The row that holds [register + offset], whose high half is a lane and whose low half is a column."""
    address = b.address(operand, Space.GENERIC)
    if address.wide or address.space != Space.GENERIC:
        raise Malformed(f"{operand} is not a 32-bit address in tensor memory")
    return b.compute("add.u32", 32, address.row, b.constant(address.offset)) if address.offset else address.row


def _manage(b: Builder, i: Instruction, verb: str) -> None:
    _take_cta_group(b, i)
    i.need_all("sync", "aligned")
    if verb == "relinquish_alloc_permit":
        i.expect(0)
        b.emit(f"tcgen05.{verb}")
        return
    address, columns = i.expect(2)
    count = b.read(columns, i.need("b32"))
    if verb == "alloc":
        b.emit("tcgen05.alloc", (), [count], [b.address(address, take_space(i, *SHARED))])
    else:
        b.emit("tcgen05.dealloc", (), [b.read(address, "b32"), count])


def _transfer(b: Builder, i: Instruction, verb: str) -> None:
    i.need_all("sync", "aligned")
    shape = i.need(*_SHAPES)
    counts = [_SHAPES[shape] << power for power in range(8) if _SHAPES[shape] << power <= _MAX_REGISTERS]
    count = int(i.need(*(f"x{count // _SHAPES[shape]}" for count in counts))[1:]) * _SHAPES[shape]
    packs = bool(i.take("pack::16b" if verb == "ld" else "unpack::16b"))
    type = i.need("b32")
    operands = i.expect(3 if shape == "16x32bx2" else 2)
    vector, address, *split = operands if verb == "ld" else [operands[-1], *operands[:-1]]
    second_half = integer(split[0]) if split else 0
    if not 0 <= second_half < _COLUMNS:
        raise Malformed(f"the second half must start within {_COLUMNS} columns")
    options = [list(_SHAPES).index(shape), packs, second_half]
    registers, at = elements(vector, count), _tensor_address(b, address)
    if verb == "ld":
        b.emit("tcgen05.ld", [b.target(register, type).row for register in registers], [at], (), options)
    else:
        b.emit("tcgen05.st", (), [*(b.read(register, type) for register in registers), at], (), options)


def _multiply(b: Builder, i: Instruction) -> None:
    blocks = _take_cta_group(b, i)
    integers = i.need("kind::f16", "kind::i8") == "kind::i8"
    d, x, y, descriptor, *rest = i.expect(5, 6)
    disabled = elements(rest.pop(0), 4 * blocks) if rest[0].startswith("{") else []
    if any(rest[1:]):
        raise Malformed("tcgen05.mma is supported without scale-input-d")
    in_tensor_memory = x.startswith("[")
    inputs = [
        _tensor_address(b, d),
        _tensor_address(b, x) if in_tensor_memory else b.read(x, "b64"),
        b.read(y, "b64"),
        b.read(descriptor, "b32"),
        b.read(rest[0], "pred"),
        *(b.read(word, "b32") for word in disabled),
    ]
    b.emit("tcgen05.mma", (), inputs, (), [integers, in_tensor_memory])


def _commit(b: Builder, i: Instruction) -> None:
    _take_cta_group(b, i)
    i.need_all("mbarrier::arrive::one", "b64")
    address, *masks = i.expect(2 if i.take("multicast::cluster") else 1)
    b.emit("tcgen05.commit", (), [b.read(mask, "b16") for mask in masks], [b.address(address, take_space(i, *SHARED))])


def _tcgen05(b: Builder, i: Instruction) -> None:
    managing, waits = ("alloc", "dealloc", "relinquish_alloc_permit"), ("wait::ld", "wait::st")
    fences = ("fence::before_thread_sync", "fence::after_thread_sync")
    verb = i.need("mma", "commit", "ld", "st", *managing, *waits, *fences)
    if verb == "mma":
        _multiply(b, i)
    elif verb == "commit":
        _commit(b, i)
    elif verb in ("ld", "st"):
        _transfer(b, i, verb)
    elif verb in managing:
        _manage(b, i, verb)
    else:
        if verb in waits:
            i.need_all("sync", "aligned")
        i.expect(0)
        b.emit(f"tcgen05.{verb}")


DECODERS: dict[str, Decoder] = {"tcgen05": _tcgen05}
