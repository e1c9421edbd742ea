"""wmma, mma.sync and wgmma."""

from tcsched.emulator._ptx.async_copies import group_operation
from tcsched.emulator._ptx.builder import Builder
from tcsched.emulator._ptx.instruction import Decoder, Instruction, elements
from tcsched.emulator._ptx.memory import SHARED, take_space
from tcsched.emulator._ptx.program import ELEMENTS
from tcsched.emulator._ptx.syntax import BITS, Malformed, integer

Shapes = dict[str, tuple[int, int, int]]


def _shapes(*sizes: tuple[int, int, int]) -> Shapes:
    return {f"m{m}n{n}k{k}": (m, n, k) for m, n, k in sizes}


_BYTES = ("s8", "u8")
_OPERANDS_FOR = {"f16": ("f16",), "f32": ("f16", "bf16"), "s32": _BYTES}  # by accumulator
_WMMA = _shapes((16, 16, 16), (32, 8, 16), (8, 32, 16))
_MMA_HALF = _shapes((16, 8, 8), (16, 8, 16))
_MMA_BYTE = _shapes((8, 8, 16), (16, 8, 16), (16, 8, 32))
_WGMMA_HALF = _shapes(*((64, n, 16) for n in range(8, 257, 8)))
_WGMMA_BYTE = _shapes(*((64, n, 32) for n in (8, 24, *range(16, 257, 16))))


def _take_shape(i: Instruction, shapes: Shapes) -> tuple[int, int, int]:
    i.need_all("sync", "aligned")
    return shapes[i.need(*shapes)]


def _take_types(i: Instruction) -> tuple[str, str, str]:
    """Of D, A and B."""
    d = i.need(*_OPERANDS_FOR)
    a = i.need(*_OPERANDS_FOR[d])
    return d, a, i.need(*(_BYTES if d == "s32" else [a]))


def _registers(values: int, type: str) -> int:
    """How many registers of a warp this many values fill."""
    return values * BITS[type] // 1024


def _wmma_operand_registers(values: int, type: str) -> int:
    return 8 if type == "f16" else _registers(values, type)


def _read(b: Builder, operand: str, count: int) -> list[int]:
    return [b.read(register, "b32") for register in elements(operand, count)]


def _write(b: Builder, operand: str, count: int) -> list[int]:
    return [b.target(register, "b32").row for register in elements(operand, count)]


def _matmul(b: Builder, i: Instruction, name: str, shape: tuple[int, int, int], types: tuple[str, str, str]) -> None:
    (m, n, k), (d_type, a_type, b_type) = shape, types
    count = _registers if name == "mma" else _wmma_operand_registers
    d, x, y, c = i.expect(4)
    accumulators, a_rows = _registers(m * n, d_type), _read(b, x, count(m * k, a_type))
    inputs = a_rows + _read(b, y, count(k * n, b_type)) + _read(b, c, accumulators)
    saturates = d_type == "s32" and bool(i.take("satfinite"))
    by_columns = [i.need("row", "col") == "col" for _ in "ab"]
    if name == "mma" and by_columns != [False, True]:
        raise Malformed("mma is supported with .row.col")
    options = [m, n, k, *map(ELEMENTS.index, (a_type, b_type, d_type)), saturates, len(a_rows), *by_columns]
    b.emit(name, _write(b, d, accumulators), inputs, (), options)


def _mma(b: Builder, i: Instruction) -> None:
    types = _take_types(i)
    i.need(types[0])
    _matmul(b, i, "mma", _take_shape(i, _MMA_BYTE if types[0] == "s32" else _MMA_HALF), types)


def _wmma(b: Builder, i: Instruction) -> None:
    verb = i.need("load", "store", "mma")
    m, n, k = shape = _take_shape(i, _WMMA)
    if verb == "mma":
        only_accumulators = sum(modifier in ELEMENTS for modifier in i.modifiers) == 2  # float16 goes unsaid
        types = (i.need("f16", "f32"), "f16", "f16") if only_accumulators else _take_types(i)
        i.need(types[0])
        _matmul(b, i, "wmma.mma", shape, types)
        return
    matrix = i.need("a", "b", "c") if verb == "load" else i.need("d")
    is_operand = matrix in "ab"
    type = i.need("f16", "bf16", *_BYTES) if is_operand else i.need(*_OPERANDS_FOR)
    rows, columns = {"a": (m, k), "b": (k, n)}.get(matrix, (m, n))
    by_columns, space = i.need("row", "col") == "col", take_space(i, "global", *SHARED)
    lines, length = (columns, rows) if by_columns else (rows, columns)
    options = [lines, length, BITS[type] // 8, by_columns and not is_operand]
    count = (_wmma_operand_registers if is_operand else _registers)(rows * columns, type)
    first, second, stride = i.expect(2, 3)
    stride_row = b.read(stride or str(length), "u32")
    if verb == "load":
        b.emit("wmma.load", _write(b, first, count), [stride_row], [b.address(second, space)], options)
    else:
        b.emit("wmma.store", (), [*_read(b, second, count), stride_row], [b.address(first, space)], options)


def _choice(operand: str, *allowed: int) -> int:
    if integer(operand) not in allowed:
        raise Malformed(f"{operand} must be {' or '.join(map(str, allowed))}")
    return integer(operand)


def _wgmma_mma_async(b: Builder, i: Instruction) -> None:
    d_type, a_type, b_type = _take_types(i)
    whole = d_type == "s32"
    _, n, _ = _take_shape(i, _WGMMA_BYTE if whole else _WGMMA_HALF)
    a_registers = 4 if i.expect(4, 8)[1].startswith("{") else 0
    d, x, y, adds, *flags = i.expect(4 if whole else 7 if a_registers else 8)
    negates = not whole and _choice(flags[0], 1, -1) != _choice(flags[1], 1, -1)
    *_, a_transposed, b_transposed = 0, 0, *(_choice(flag, 0, 1) for flag in flags[2:])
    inputs = [*(_read(b, x, 4) if a_registers else [b.read(x, "b64")]), b.read(y, "b64"), b.read(adds, "pred")]
    saturates = whole and bool(i.take("satfinite"))
    types = map(ELEMENTS.index, (a_type, b_type, d_type))
    options = [a_registers, n, *types, saturates, negates, a_transposed, b_transposed]
    b.emit("wgmma", _write(b, d, _registers(16 * n, d_type)), inputs, (), options)


def _wgmma(b: Builder, i: Instruction) -> None:
    if i.take("mma_async"):
        _wgmma_mma_async(b, i)
        return
    i.need_all("sync", "aligned")
    if not group_operation(b, i, "wgmma"):
        i.need("fence")
        i.expect(0)
        b.emit("wgmma.fence")


DECODERS: dict[str, Decoder] = {"mma": _mma, "wmma": _wmma, "wgmma": _wgmma}
