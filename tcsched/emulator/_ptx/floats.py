"""Floating-point arithmetic.

Half precision is computed in float32 and rounded again. That gives the same bits as rounding once for every
operation but fma, which has a step of its own.
"""

import struct

from tcsched.emulator._ptx.builder import Builder
from tcsched.emulator._ptx.instruction import Instruction
from tcsched.emulator._ptx.program import ROUNDINGS
from tcsched.emulator._ptx.syntax import BITS, Malformed

HALVES = ("f16", "bf16")
SCALARS = (*HALVES, "f32", "f64")
FLOATS = (*SCALARS, "f16x2", "bf16x2", "f32x2")

_APPROXIMATE = ("ex2", "lg2", "sin", "cos", "tanh")
_ROUNDED = ("add", "sub", "mul", "fma", "div", "rcp", "sqrt")
_INPUTS = {
    **dict.fromkeys(("neg", "abs", "rcp", "sqrt", "rsqrt", *_APPROXIMATE), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "copysign"), 2),
    **dict.fromkeys(("fma", "mad"), 3),
}


def handles(i: Instruction) -> bool:
    return i.name in _INPUTS and (i.name == "fma" or any(modifier in FLOATS for modifier in i.modifiers))


def working_type(type: str) -> str:
    return "f64" if type == "f64" else "f32"


def unpack(b: Builder, row: int, type: str) -> list[int]:
    """The one or two scalars in a register, low half first."""
    if type == "f32x2":
        return [b.compute("cvt.u32.u64", 32, half) for half in (row, b.compute("shr.u64", 64, row, b.constant(32)))]
    return [row, b.compute("shr.u32", 32, row, b.constant(16))] if type.endswith("x2") else [row]


def pack(b: Builder, rows: list[int], type: str) -> int:
    return b.compute(f"pack.u{BITS[type]}", BITS[type], *rows) if len(rows) == 2 else rows[0]


def flush(b: Builder, row: int, scalar: str) -> int:
    """Turns what is subnormal in `scalar` to zero. The row has the working type."""
    if scalar == "f64":
        return b.compute("flush.f64", 64, row, b.constant(1 << 52, 64))
    (least_normal,) = struct.unpack("I", struct.pack("f", 2.0 ** (-14 if scalar == "f16" else -126)))
    return b.compute("flush.f32", 32, row, b.constant(least_normal))


def widen(b: Builder, row: int, scalar: str, flushes: bool = False) -> int:
    if scalar in HALVES:
        row = b.compute(f"cvt.f32.{scalar}", 32, row)
    return flush(b, row, scalar) if flushes else row


def narrow(b: Builder, row: int, scalar: str, rounding: int = 0) -> int:
    if scalar not in HALVES:
        return row
    if rounding:
        return b.compute(f"directed.{scalar}", 16, row, b.constant(rounding))
    return b.compute(f"cvt.{scalar}.f32", 16, row)


def _extreme(b: Builder, operation: str, work: str, inputs: list[int], keeps_nan: bool) -> int:
    row = inputs[0]
    for other in inputs[1:]:
        best = b.compute(operation, BITS[work], row, other)
        row = b.compute(f"keep_nan.{work}", BITS[work], best, row, other) if keeps_nan else best
    return row


def arithmetic(b: Builder, i: Instruction) -> None:
    name = "fma" if i.name == "mad" else i.name
    type = i.need(*FLOATS)
    scalar = type.removesuffix("x2")
    work = working_type(scalar)
    if name in _APPROXIMATE and work == "f64":
        raise Malformed(f"{name} has no .f64 form")
    if name in (*_APPROXIMATE, "div", "rcp", "sqrt", "rsqrt"):
        i.take("approx", "full")
    mode = i.take(*ROUNDINGS[: 1 if scalar in HALVES else 4]) if name in _ROUNDED else ""
    flushes, limit = bool(i.take("ftz")), i.take("sat", "relu")
    keeps_nan = name in ("min", "max") and bool(i.take("NaN"))
    # From sm_100 on, min and max may take three inputs, and all but the last input of a sum may be halves.
    half = i.take(*HALVES) if type == "f32" and name in ("add", "sub", "fma") else ""
    target, *operands = i.expect(4 if name in ("min", "max") and len(i.operands) == 4 else 1 + _INPUTS[name])
    rows = [widen(b, b.read(operand, half or type), half) for operand in operands[:-1]] + [b.read(operands[-1], type)]

    results = []
    for parts in zip(*[unpack(b, row, type) for row in rows], strict=True):
        inputs = [widen(b, part, scalar, flushes) for part in parts]
        operation = "fma_to_odd" if name == "fma" and scalar in HALVES else f"{name}.{work}"
        if name in ("min", "max"):
            row = _extreme(b, operation, work, inputs, keeps_nan)
        else:
            row = b.compute(operation, BITS[work], *inputs, rounding=ROUNDINGS.index(mode or "rn"))
        if limit:
            row = b.compute(f"{limit}.{work}", BITS[work], row)
        results.append(narrow(b, flush(b, row, scalar) if flushes else row, scalar))
    b.assign(target, type, pack(b, results, type))
