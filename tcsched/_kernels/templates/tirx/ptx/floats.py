"""float32 operations that are rounded one by one as written: neither TVM nor NVRTC regroups or fuses them."""

from collections.abc import Callable, Sequence

import numpy as np

from tcsched._kernels.templates.tirx.builder import KernelBuilder, intrinsic, typed
from tcsched._kernels.templates.tirx.ptx import threads
from tcsched._kernels.templates.tirx.ptx.inline import Written, instruction, result_of
from tcsched._tvm.aliases import PrimExpr

_ONE_BY_ONE = ".reg .b16 a, b; cvt.rn.f16.f32 a, {low}; cvt.rn.f16.f32 b, {high}; mov.b32 {word}, {{a, b}};"


def constant(value: float) -> PrimExpr:
    return intrinsic("float32", "__uint_as_float", typed(int(np.float32(value).view(np.uint32)), "uint32"))


def _operation(name: str) -> Callable[..., PrimExpr]:
    return lambda *operands: intrinsic("float32", name, *operands)


add, subtract, multiply = map(_operation, ("__fadd_rn", "__fsub_rn", "__fmul_rn"))
fma, minimum, maximum, absolute, tanh = map(_operation, ("__fmaf_rn", "fminf", "fmaxf", "fabsf", "tanhf"))


def approximate(kernel: KernelBuilder, function: str, value: PrimExpr) -> PrimExpr:
    """ex2 or rcp, in one instruction and to within two ulps."""
    text = f"{function}.approx.ftz.f32 {{result}}, {{value}};"
    return result_of(kernel, function, "float32", text, value=value, pure=True)


def to_halves(kernel: KernelBuilder, values: Sequence[PrimExpr]) -> list[PrimExpr]:
    """Words of two float16 values each."""
    text = _ONE_BY_ONE if kernel.for_turing else "cvt.rn.f16x2.f32 {word}, {high}, {low};"
    words = kernel.registers("halves", len(values) // 2, "uint32")
    for word, low, high in zip(words, values[::2], values[1::2], strict=True):
        instruction(kernel, text, word=Written(word), high=high, low=low, pure=True)
    return words


def from_halves(kernel: KernelBuilder, words: Sequence[PrimExpr], count: int) -> list[PrimExpr]:
    values = kernel.registers("widened", count, "float32")
    for index, value in enumerate(values):
        half = (words[index // 2] >> typed(index % 2 * 16, "uint32")).astype("uint16")
        instruction(kernel, "cvt.f32.f16 {value}, {half};", value=Written(value), half=half, pure=True)
    return values


def raise_magnitudes(kernel: KernelBuilder, greatest: PrimExpr, word: PrimExpr) -> None:
    """Each of the two float16 values in `greatest` becomes at least the magnitude of `word`'s. NaN stays."""
    text = ".reg .b32 magnitudes; abs.f16x2 magnitudes, {word}; max.NaN.f16x2 {greatest}, {greatest}, magnitudes;"
    instruction(kernel, text, greatest=Written(greatest, also_read=True), word=word, pure=True)


def across_quad(kernel: KernelBuilder, combine: Callable[..., PrimExpr], value: PrimExpr) -> PrimExpr:
    """The values of the four lanes that share a row, combined. Each lane gets the same bits."""
    for bit in (1, 2):
        value = kernel.let("own", value)
        value = combine(value, threads.shuffle(kernel, value, bit, "bfly"))
    return kernel.let("whole_row", value)
