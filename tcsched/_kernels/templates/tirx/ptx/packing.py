"""Between values and the 32-bit words that hold them."""

from collections.abc import Sequence

from tcsched._base.dtypes import itemsize
from tcsched._kernels.templates.tirx.builder import KernelBuilder, intrinsic, total, typed, unsigned
from tcsched._kernels.templates.tirx.ptx.inline import Written, instruction, result_of
from tcsched._tvm.aliases import PrimExpr


def join_words(pieces: Sequence[PrimExpr], piece_bytes: int) -> list[PrimExpr]:
    """Little-endian words from zero-extended pieces. A last word may be partly filled."""
    each = max(1, 4 // piece_bytes)
    return [
        total([piece << typed(8 * piece_bytes * i, "uint32") for i, piece in enumerate(pieces[start : start + each])])
        for start in range(0, len(pieces), each)
    ]


def pack(kernel: KernelBuilder, values: Sequence[PrimExpr], dtype: str) -> list[PrimExpr]:
    """The words that hold these values. For int8 they may be int32, and are then saturated."""
    if dtype == "int8" and str(values[0].ty.dtype) == "int32":
        return [_saturated_bytes(kernel, values[start : start + 4]) for start in range(0, len(values), 4)]
    if dtype == "float16":
        bits = [intrinsic("uint16", "__half_as_ushort", value) for value in values]
        if len(bits) == 1:
            return [bits[0].astype("uint32")]
        words = kernel.registers("packed", len(bits) // 2, "uint32")
        for index, word in enumerate(words):
            # Written as a move, so that ptxas converts both halves in one instruction.
            instruction(kernel, "mov.b32 {to}, {pair};", to=Written(word), pair=bits[2 * index :][:2], pure=True)
        return words
    if dtype == "float32":
        return [intrinsic("uint32", "__float_as_uint", value) for value in values]
    ones = unsigned(2 ** (8 * itemsize(dtype)) - 1)
    return join_words([unsigned(value) & ones for value in values], itemsize(dtype))


def _saturated_bytes(kernel: KernelBuilder, values: Sequence[PrimExpr]) -> PrimExpr:
    """cvt.pack shifts a word up by two bytes and puts two values below, so the upper pair goes first."""
    word: PrimExpr = 0
    for start in reversed(range(0, len(values), 2)):
        low, high, *_ = *values[start : start + 2], 0
        text = "cvt.pack.sat.s8.s32.b32 {result}, {high}, {low}, {word};"
        word = result_of(kernel, "packed", "uint32", text, high=high, low=low, word=word, pure=True)
    return word


def unpack(words: Sequence[PrimExpr], dtype: str, count: int) -> list[PrimExpr]:
    each = 4 // itemsize(dtype)
    fields = [words[i // each] >> typed(8 * itemsize(dtype) * (i % each), "uint32") for i in range(count)]
    if dtype == "float16":
        return [intrinsic(dtype, "__ushort_as_half", field.astype("uint16")) for field in fields]
    if dtype == "float32":
        return [intrinsic(dtype, "__uint_as_float", field) for field in fields]
    return [field.astype(dtype) for field in fields]
