"""Words of two float16 values, and the bit operations that make them from packed integers."""

from collections.abc import Callable

from tcsched._kernels.templates.tirx.builder import KernelBuilder, intrinsic, typed
from tcsched._kernels.templates.tirx.ptx.inline import result_of
from tcsched._tvm.aliases import PrimExpr

_AND_THEN_XOR = (0xF0 & 0xCC) ^ 0xAA  # lop3's truth table


def _operation(name: str) -> Callable[[KernelBuilder, PrimExpr, PrimExpr], PrimExpr]:
    """With `.rn`, ptxas does not fuse it with the next one, so each is rounded as written."""
    text = f"{name}.rn.f16x2 {{result}}, {{a}}, {{b}};"
    return lambda kernel, a, b: result_of(kernel, "halves", "uint32", text, a=a, b=typed(b, "uint32"), pure=True)


add, subtract, multiply = map(_operation, ("add", "sub", "mul"))


def broadcast_low(kernel: KernelBuilder, word: PrimExpr) -> PrimExpr:
    """The low half in both. It costs nothing, since a float16 instruction can select the halves of its operands."""
    text = "mov.b32 {result}, {pair};"
    return result_of(kernel, "both_halves", "uint32", text, pair=[word.astype("uint16")] * 2, pure=True)


def mask_and_flip(kernel: KernelBuilder, word: PrimExpr, mask: int, flipped: int) -> PrimExpr:
    """(word & mask) ^ flipped, in one instruction. NVRTC would take two, with an immediate each."""
    text = f"lop3.b32 {{result}}, {{word}}, {mask}, {flipped}, {_AND_THEN_XOR};"
    return result_of(kernel, "fields", "uint32", text, word=word, pure=True)


def permute_bytes(low: PrimExpr, high: PrimExpr, selector: int) -> PrimExpr:
    """Each hexadecimal digit of `selector` picks one of the two words' eight bytes."""
    return intrinsic("uint32", "__byte_perm", low, typed(high, "uint32"), selector)
