"""mov and cvt."""

from tcsched.emulator._ptx import floats
from tcsched.emulator._ptx.builder import Builder
from tcsched.emulator._ptx.instruction import Decoder, Instruction, elements
from tcsched.emulator._ptx.integers import BIT_TYPES, INTEGERS, clamp, stored
from tcsched.emulator._ptx.program import ROUNDINGS
from tcsched.emulator._ptx.syntax import BITS, Malformed

_WHOLE = ("u8", "s8", *INTEGERS)


def _part_type(type: str, parts: list[str]) -> str:
    if type not in BIT_TYPES or len(parts) not in (1, 2, 4) or BITS[type] < 8 * len(parts):
        raise Malformed(f"a .{type} cannot be split in {len(parts)}")
    return f"b{BITS[type] // len(parts)}"


def _join(b: Builder, rows: list[int], bits: int) -> int:
    if len(rows) == 1:
        return rows[0]
    low, high = _join(b, rows[: len(rows) // 2], bits // 2), _join(b, rows[len(rows) // 2 :], bits // 2)
    if bits == 16:
        return b.compute("bfi.u32", 32, high, low, b.constant(8), b.constant(8))
    return b.compute(f"pack.u{bits}", bits, low, high)


def _move(b: Builder, i: Instruction) -> None:
    type = i.need("pred", *BIT_TYPES, *INTEGERS, "f32", "f64")
    target, source = i.expect(2)
    targets, sources = elements(target), elements(source)
    first_op = len(b.program.ops)
    source_type = _part_type(type, sources) if len(sources) > 1 else type
    row = _join(b, [b.read(part, source_type) for part in sources], BITS[type])
    if len(targets) == 1:
        b.assign(targets[0], type, row)
    else:
        part_type = _part_type(type, targets)
        for number, part in enumerate(targets):
            value = b.compute(f"shr.{stored(type)}", BITS[type], row, b.constant(number * BITS[part_type]))
            b.assign(part, part_type, b.compute("cvt.u32.u64", 32, value) if BITS[type] == 64 else value)
    for op in b.program.ops[first_op:]:
        op.copies = True


def _between_integers(b: Builder, i: Instruction, row: int, to: str, source: str) -> int:
    if i.take("sat"):
        if BITS[source] == 8:
            row, source = b.compute(f"cvt.s32.{source}", 32, row), "s32"
        row = clamp(b, row, source, to)
    return b.compute(f"cvt.{to}.{source}", BITS[to], row)


def _with_floats(b: Builder, i: Instruction, operands: list[str], to: str, source: str) -> list[int]:
    to_whole = i.need("rni", "rzi", "rmi", "rpi") if to in _WHOLE else ""
    if to == source:
        to_whole = i.take("rni", "rzi", "rmi", "rpi")
    rounding = ROUNDINGS.index((not to_whole and i.take(*ROUNDINGS)) or "rn")
    flushes, limit = bool(i.take("ftz")), i.take("sat", "relu")
    results = []
    for operand in operands:
        row = b.read(operand, source, or_wider=True)
        row = floats.widen(b, row, source, flushes and source == "f32")
        type = "f32" if source in floats.HALVES else source
        if to_whole:
            row = b.compute(f"{to_whole}.{type}", BITS[type], row)
        if to in _WHOLE:  # this always saturates
            results.append(b.compute(f"cvt.{to}.{type}", BITS[to], row))
            continue
        work = floats.working_type(to)
        if to in floats.HALVES and type != "f32":
            row = b.compute("to_odd", 32, b.compute(f"cvt.f64.{type}", 64, row))
        elif type != work:
            row = b.compute(f"cvt.{work}.{type}", BITS[work], row, rounding=rounding)
        if limit:
            row = b.compute(f"{limit}.{work}", BITS[work], row)
        if flushes and to == "f32":
            row = floats.flush(b, row, to)
        results.append(floats.narrow(b, row, to, rounding))
    return results


def _convert(b: Builder, i: Instruction) -> None:
    if i.take("pack"):
        _, to, _, _ = i.need("sat"), i.need("s8", "u8"), i.need("s32"), i.need("b32")
        target, *operands = i.expect(4)
        b.assign(target, "b32", b.compute(f"cvt.pack.{to}", 32, *(b.read(operand, "b32") for operand in operands)))
        return
    to = i.need(*_WHOLE, *floats.SCALARS, "f16x2", "bf16x2")
    source = i.need("f32") if to.endswith("x2") else i.need(*_WHOLE, *floats.SCALARS)
    target, *operands = i.expect(3 if to.endswith("x2") else 2)
    if to in _WHOLE and source in _WHOLE:
        row = _between_integers(b, i, b.read(operands[0], source, or_wider=True), to, source)
    else:  # of two operands, the first goes to the upper half
        row = floats.pack(b, _with_floats(b, i, operands[::-1], to.removesuffix("x2"), source), to)
    b.assign(target, to, row, or_wider=True)


DECODERS: dict[str, Decoder] = {"mov": _move, "cvt": _convert}
