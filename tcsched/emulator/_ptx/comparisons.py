"""setp, set, selp and testp."""

from tcsched.emulator._ptx import floats
from tcsched.emulator._ptx.builder import Builder
from tcsched.emulator._ptx.instruction import Decoder, Instruction
from tcsched.emulator._ptx.integers import BIT_TYPES, INTEGERS, stored, with_sign
from tcsched.emulator._ptx.syntax import BITS

# Each test as one of the core's: its name, whether the operands swap, and whether the result is negated.
_ORDERED = {name: (name, False, False) for name in ("eq", "ne", "lt", "le")}
_ORDERED |= {"gt": ("lt", True, False), "ge": ("le", True, False)}
_UNSIGNED = _ORDERED | {"lo": _ORDERED["lt"], "ls": _ORDERED["le"], "hi": _ORDERED["gt"], "hs": _ORDERED["ge"]}
_FLOAT = _ORDERED | {
    "equ": ("ne", False, True),
    "neu": ("eq", False, True),
    "ltu": ("le", True, True),
    "leu": ("lt", True, True),
    "gtu": ("le", False, True),
    "geu": ("lt", False, True),
    "nan": ("nan", False, False),
    "num": ("nan", False, True),
}
_ONE = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}
_COMPARED = (*INTEGERS, *BIT_TYPES, *floats.SCALARS, "f16x2", "bf16x2")


def _compare(b: Builder, i: Instruction, type: str, with_opposite: bool = False) -> list[int]:
    """A predicate for each scalar in the operands, already combined with the instruction's own predicate."""
    is_float = type in floats.FLOATS
    tests = _FLOAT if is_float else _ORDERED if type[0] == "s" else _UNSIGNED
    test, swaps, negates = tests[i.need(*tests)]
    combine, flushes = i.take("and", "or", "xor"), is_float and bool(i.take("ftz"))
    operands = i.expect(4 if combine else 3)
    scalar = type.removesuffix("x2")
    name = f"{test}.{floats.working_type(scalar) if is_float else with_sign(type)}"
    results = []
    for pair in zip(*[floats.unpack(b, b.read(operand, type), type) for operand in operands[1:3]], strict=True):
        rows = [floats.widen(b, row, scalar, flushes) for row in pair]
        row = b.compute(name, 1, *(reversed(rows) if swaps else rows))
        results.append(b.negate(row) if negates else row)
    if with_opposite and len(results) == 1:
        results.append(b.negate(results[0]))
    return [b.compute(f"{combine}.pred", 1, row, b.read(operands[3], "pred")) if combine else row for row in results]


def _set_predicate(b: Builder, i: Instruction) -> None:
    first, _, second = i.expect(3, 4)[0].partition("|")
    results = _compare(b, i, i.need(*_COMPARED), with_opposite=bool(second))
    if second:
        b.assign(second, "pred", results[1])
    b.assign(first, "pred", results[0])


def _set(b: Builder, i: Instruction) -> None:
    result = i.need("u16", "s16", "u32", "s32", "f16", "bf16", "f32", "f16x2", "bf16x2")
    true = b.constant(_ONE.get(result.removesuffix("x2"), -1))
    parts = [b.compute("selp.u32", 32, true, b.zero, row) for row in _compare(b, i, i.need(*_COMPARED))]
    b.assign(i.operands[0], result, floats.pack(b, parts, "b32"))


def _select(b: Builder, i: Instruction) -> None:
    type = i.need(*INTEGERS, *BIT_TYPES, "f32", "f64")
    target, yes, no, condition = i.expect(4)
    rows = b.read(yes, type), b.read(no, type), b.read(condition, "pred")
    b.assign(target, type, b.compute(f"selp.{stored(type)}", BITS[type], *rows))


def _classify(b: Builder, i: Instruction) -> None:
    test, type = i.need("finite", "infinite", "number", "notanumber", "normal", "subnormal"), i.need("f32", "f64")
    target, value = i.expect(2)
    b.assign(target, "pred", b.compute(f"testp.{test}.{type}", 1, b.read(value, type)))


DECODERS: dict[str, Decoder] = {"setp": _set_predicate, "set": _set, "selp": _select, "testp": _classify}
