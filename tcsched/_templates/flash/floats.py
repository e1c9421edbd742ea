"""float32 operations that are rounded one by one as written: neither TVM nor NVRTC regroups or fuses them."""

from collections.abc import Callable, Sequence

import numpy as np

from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, intrinsic, typed
from tcsched._tvm.aliases import PrimExpr


def constant(value: float) -> PrimExpr:
    return intrinsic("float32", "__uint_as_float", typed(int(np.float32(value).view(np.uint32)), "uint32"))


def _operation(name: str) -> Callable[..., PrimExpr]:
    return lambda *operands: intrinsic("float32", name, *operands)


add, subtract, multiply = map(_operation, ("__fadd_rn", "__fsub_rn", "__fmul_rn"))
fma, maximum, absolute = map(_operation, ("__fmaf_rn", "fmaxf", "fabsf"))


def approximate(kernel: KernelBuilder, function: str, value: PrimExpr) -> PrimExpr:
    """ex2 or rcp, in one instruction and to within two ulps."""
    (result,) = kernel.registers(function, 1, "float32")
    text = f"{function}.approx.ftz.f32 {{result}}, {{value}};"
    ptx.instruction(kernel, text, result=ptx.Written(result), value=value, pure=True)
    return result


def to_halves(kernel: KernelBuilder, values: Sequence[PrimExpr]) -> list[PrimExpr]:
    """Words of two float16 values each."""
    words = kernel.registers("halves", len(values) // 2, "uint32")
    for word, low, high in zip(words, values[::2], values[1::2], strict=True):
        text = "cvt.rn.f16x2.f32 {word}, {high}, {low};"
        ptx.instruction(kernel, text, word=ptx.Written(word), high=high, low=low, pure=True)
    return words


def from_halves(kernel: KernelBuilder, words: Sequence[PrimExpr], count: int) -> list[PrimExpr]:
    values = kernel.registers("widened", count, "float32")
    for index, value in enumerate(values):
        half = (words[index // 2] >> typed(index % 2 * 16, "uint32")).astype("uint16")
        ptx.instruction(kernel, "cvt.f32.f16 {value}, {half};", value=ptx.Written(value), half=half, pure=True)
    return values


def across_quad(kernel: KernelBuilder, combine: Callable[..., PrimExpr], value: PrimExpr) -> PrimExpr:
    """The values of the four lanes that share a row, combined. Each lane gets the same bits."""
    for bit in (1, 2):
        value, (other,) = kernel.let("own", value), kernel.registers("other", 1, "float32")
        text = "shfl.sync.bfly.b32 {other}, {value}, {bit}, 31, 0xffffffff;"
        ptx.instruction(kernel, text, other=ptx.Written(other), value=value, bit=bit)
        value = combine(value, other)
    return kernel.let("whole_row", value)
