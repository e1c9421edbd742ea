"""Integer arithmetic and bit operations.

The core has no 16-bit form of operations that ignore the sign: the upper bits of a lane are then of no account.
"""

from tcsched.emulator._ptx.builder import Builder
from tcsched.emulator._ptx.instruction import Decoder, Instruction
from tcsched.emulator._ptx.syntax import BITS

SIGNED = ("s16", "s32", "s64")
INTEGERS = ("u16", "u32", "u64", *SIGNED)
BIT_TYPES = ("b16", "b32", "b64")


def stored(type: str) -> str:
    """The core's name for the lanes that hold this type."""
    return "u64" if BITS[type] == 64 else "u32"


def with_sign(type: str) -> str:
    return "u" + type[1:] if type[0] == "b" else type


def clamp(b: Builder, row: int, type: str, into: str) -> int:
    """Limits a value of one integer type to the range of another."""

    def limits(of: str) -> tuple[int, int]:
        return (-(1 << BITS[of] - 1), (1 << BITS[of] - 1) - 1) if of[0] == "s" else (0, (1 << BITS[of]) - 1)

    (low, high), (least, most) = limits(type), limits(into)
    if least > low:
        row = b.compute(f"max.{type}", BITS[type], row, b.constant(least, BITS[type]))
    if most < high:
        row = b.compute(f"min.{type}", BITS[type], row, b.constant(most, BITS[type]))
    return row


def _apply(b: Builder, i: Instruction, name: str, result: str, *inputs: str) -> None:
    target, *operands = i.expect(1 + len(inputs))
    rows = [b.read(operand, type) for operand, type in zip(operands, inputs, strict=True)]
    b.assign(target, result, b.compute(name, BITS[result], *rows))


def _sum(b: Builder, i: Instruction, verb: str, type: str, x: int, y: int) -> int:
    """x + y or x - y, with the carry flag read (addc, subc, madc) and written (.cc) as the instruction says."""
    sets_carry, uses_carry = i.take("cc"), i.name.endswith("c")
    if not sets_carry and not uses_carry:
        return b.compute(f"{verb}.{stored(type)}", BITS[type], x, y)
    carry = b.carry if uses_carry else b.zero
    result = b.compute(f"{verb}c.{stored(type)}", BITS[type], x, y, carry)
    if sets_carry:
        b.emit(f"{'carry' if verb == 'add' else 'borrow'}.{stored(type)}", [b.carry], [x, y, carry])
    return result


def _add(b: Builder, i: Instruction) -> None:
    type, verb = i.need(*INTEGERS), i.name[:3]
    target, *operands = i.expect(3)
    x, y = (b.read(operand, type) for operand in operands)
    if type == "s32" and i.take("sat"):
        exact = b.compute(f"{verb}.u64", 64, *(b.compute("cvt.s64.s32", 64, row) for row in (x, y)))
        b.assign(target, type, b.compute("cvt.s32.s64", 32, clamp(b, exact, "s64", "s32")))
    else:
        b.assign(target, type, _sum(b, i, verb, type, x, y))


def _multiply(b: Builder, i: Instruction) -> None:
    part = i.need("lo", "hi", "wide")
    type = i.need(*(type for type in INTEGERS if part != "wide" or BITS[type] < 64))
    result = f"{type[0]}{2 * BITS[type]}" if part == "wide" else type
    name = f"mul.{part}.{stored(type) if part == 'lo' else type}"
    if i.name == "mul":
        _apply(b, i, name, result, type, type)
    elif i.name == "mad" and part == "lo" and "cc" not in i.modifiers:
        _apply(b, i, f"mad.lo.{stored(type)}", type, type, type, type)
    else:
        target, x, y, addend = i.expect(4)
        product = b.compute(name, BITS[result], b.read(x, type), b.read(y, type))
        b.assign(target, result, _sum(b, i, "add", result, product, b.read(addend, result)))


def _binary(b: Builder, i: Instruction) -> None:
    type = i.need(*INTEGERS)
    target, *operands = i.expect(3)
    row = b.compute(f"{i.name}.{type}", BITS[type], *(b.read(operand, type) for operand in operands))
    if i.name in ("min", "max") and type == "s32" and i.take("relu"):
        row = b.compute("max.s32", 32, row, b.zero)
    b.assign(target, type, row)


def _absolute(b: Builder, i: Instruction) -> None:
    type = i.need(*SIGNED)
    _apply(b, i, f"abs.{type}", type, type)


def _negate(b: Builder, i: Instruction) -> None:
    type = i.need(*SIGNED)
    target, value = i.expect(2)
    b.assign(target, type, b.compute(f"sub.{stored(type)}", BITS[type], b.constant(0, BITS[type]), b.read(value, type)))


def _logic(b: Builder, i: Instruction) -> None:
    type = i.need("pred", *BIT_TYPES)
    name = i.name
    if name == "not":
        name, i.operands = "xor", [*i.expect(2), "-1"]
    _apply(b, i, f"{name}.{type if type == 'pred' else stored(type)}", type, type, type)


def _shift(b: Builder, i: Instruction) -> None:
    type = i.need(*BIT_TYPES, *(INTEGERS if i.name == "shr" else ()))
    _apply(b, i, f"shr.{with_sign(type)}" if i.name == "shr" else f"shl.{stored(type)}", type, type, "u32")


def _funnel_shift(b: Builder, i: Instruction) -> None:
    name, mode, type = f"shf.{i.need('l', 'r')}", i.need("wrap", "clamp"), i.need("b32")
    target, *operands = i.expect(4)
    low, high, amount = (b.read(operand, type) for operand in operands)
    if mode == "wrap":
        amount = b.compute("and.u32", 32, amount, b.constant(31))
    b.assign(target, type, b.compute(name, 32, low, high, amount))


def _scan_bits(b: Builder, i: Instruction) -> None:
    type = i.need("b32", "b64")
    _apply(b, i, f"{i.name}.{stored(type)}", type if i.name == "brev" else "u32", type)


def _find_bit(b: Builder, i: Instruction) -> None:
    type = i.need("u32", "u64", "s32", "s64")
    _apply(b, i, f"bfind.shiftamt.{type}" if i.take("shiftamt") else f"bfind.{type}", "u32", type)


def _extract_field(b: Builder, i: Instruction) -> None:
    type = i.need("u32", "u64", "s32", "s64")
    _apply(b, i, f"bfe.{type}", type, type, "u32", "u32")


def _insert_field(b: Builder, i: Instruction) -> None:
    type = i.need("b32", "b64")
    _apply(b, i, f"bfi.{stored(type)}", type, type, type, "u32", "u32")


def _mix_words(b: Builder, i: Instruction) -> None:
    _apply(b, i, i.name, i.need("b32"), *["b32"] * (3 if i.name == "prmt" else 4))


def _dot_product(b: Builder, i: Instruction) -> None:
    name = f"{i.name}.{i.need('s32', 'u32')}.{i.need('s32', 'u32')}"
    target, *operands = i.expect(4)
    x, y, addend = (b.read(operand, "b32") for operand in operands)
    if i.name == "dp2a" and i.need("lo", "hi") == "hi":
        y = b.compute("shr.u32", 32, y, b.constant(16))
    b.assign(target, "b32", b.compute(name, 32, x, y, addend))


def _multiply_24_bits(b: Builder, i: Instruction) -> None:
    part, type = i.need("lo", "hi"), i.need("u32", "s32")
    target, x, y, *addends = i.expect(3 if i.name == "mul24" else 4)
    factors = [b.compute(f"bfe.{type}", 32, b.read(operand, type), b.zero, b.constant(24)) for operand in (x, y)]
    product = b.compute(f"mul.wide.{type}", 64, *factors)
    row = b.compute("cvt.u32.u64", 32, b.compute("shr.u64", 64, product, b.constant(16 if part == "hi" else 0)))
    b.assign(target, type, b.compute("add.u32", 32, row, b.read(addends[0], type)) if addends else row)


def _extend(b: Builder, i: Instruction) -> None:
    wraps, type = i.need("clamp", "wrap") == "wrap", i.need("u32", "s32")
    target, value, width = i.expect(3)
    bits = b.compute("and.u32" if wraps else "min.u32", 32, b.read(width, "u32"), b.constant(31 if wraps else 32))
    b.assign(target, type, b.compute(f"bfe.{type}", 32, b.read(value, type), b.zero, bits))


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("add", "sub", "addc", "subc"), _add),
    **dict.fromkeys(("mul", "mad", "madc"), _multiply),
    **dict.fromkeys(("div", "rem", "min", "max"), _binary),
    **dict.fromkeys(("and", "or", "xor", "not"), _logic),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("popc", "clz", "brev"), _scan_bits),
    **dict.fromkeys(("prmt", "lop3"), _mix_words),
    **dict.fromkeys(("dp2a", "dp4a"), _dot_product),
    **dict.fromkeys(("mul24", "mad24"), _multiply_24_bits),
    "abs": _absolute,
    "neg": _negate,
    "shf": _funnel_shift,
    "bfind": _find_bit,
    "bfe": _extract_field,
    "bfi": _insert_field,
    "szext": _extend,
}
